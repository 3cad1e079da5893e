"""Running independent jobs here, on a `concurrent.futures` executor, or on a dask.distributed cluster."""

import copy
import pickle
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, CancelledError, Future, ThreadPoolExecutor, as_completed
from typing import Any, TypeVar

from idaes_estim.errors import EstimationError
from idaes_estim.progress import Bar

Result = TypeVar("Result")


def check_executor(executor: object) -> None:
    if executor is not None and (isinstance(executor, type) or not hasattr(executor, "submit")):
        raise EstimationError(
            "executor: give a concurrent.futures executor, such as ProcessPoolExecutor(4), "
            f"or a dask.distributed Client, not {executor!r}."
        )


def run_jobs(
    work: Callable[[Any, Any], Result], shared: Any, jobs: Sequence[Any], executor: Any, progress: bool | None
) -> list[Result]:
    """`work(shared, job)` for each job, in their order. The executor is left open.

    Each job gets a fresh copy of `shared`, so that no result depends on what its worker did before.
    """
    results: dict[int, Result] = {}
    bar = Bar(len(jobs), progress)
    try:
        if executor is not None:
            _run_elsewhere(work, shared, jobs, executor, results, bar)
        for i, job in enumerate(jobs):
            if i not in results:
                results[i] = _on_a_copy(work, shared, job)
                bar.advance()
    finally:
        bar.close()
    return [results[i] for i in range(len(jobs))]


def _run_elsewhere(
    work: Callable[[Any, Any], Any],
    shared: object,
    jobs: Sequence[Any],
    executor: Any,
    results: dict[int, Any],
    bar: Bar,
) -> None:
    """Dask gives a lost worker's jobs to another. A process pool breaks, and leaves the rest undone."""
    if isinstance(executor, ThreadPoolExecutor):
        call: Callable[..., Any] = _on_a_copy
    else:
        # Sent with each job: data placed on a worker beforehand would be lost with that worker.
        call, shared = _on_a_pickle, _pickled(shared)
        if hasattr(executor, "get_executor"):
            executor = executor.get_executor(pure=False)
    places: dict[Future[Any], int] = {}
    try:
        try:
            for i, job in enumerate(jobs):
                places[executor.submit(call, work, shared, job)] = i
        except BrokenExecutor:
            pass
        except RuntimeError as error:
            raise EstimationError(f"executor: it takes no jobs ({error}). Give one that is open.") from None
        for future in as_completed(places):
            if not isinstance(future.exception(), BrokenExecutor):
                results[places[future]] = future.result()
                bar.advance()
    except CancelledError:
        raise EstimationError("executor: the jobs were cancelled, or the cluster was closed.") from None
    finally:
        for future in places:
            future.cancel()
    if left := len(jobs) - len(results):
        warnings.warn(f"The executor lost a worker, so {left} job(s) will run in this process.", stacklevel=4)


def _pickled(shared: object) -> bytes:
    try:
        payload = pickle.dumps(shared)
        pickle.loads(payload)
    except (RuntimeError, TypeError, AttributeError, pickle.PickleError):
        raise EstimationError(
            "executor: this flowsheet cannot be sent to another process, as happens with an "
            "ExternalFunction, or with an estimator class that is defined inside a function. "
            "Leave `executor` out."
        ) from None
    return payload


def _on_a_copy(work: Callable[[Any, Any], Result], shared: Any, job: Any) -> Result:
    return work(copy.deepcopy(shared), job)


def _on_a_pickle(work: Callable[[Any, Any], Result], payload: bytes, job: Any) -> Result:
    return work(pickle.loads(payload), job)
