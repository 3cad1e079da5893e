"""Copies of the user's blocks, driven through the calls that a live plant would make."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar, cast

from idaes_estim.blocks.estimator import EstimatorBlockData
from idaes_estim.blocks.nmpc import NMPCData
from idaes_estim.estimators.mhe import MovingHorizonEstimator
from idaes_estim.results.estimate import Estimate

Block = TypeVar("Block", EstimatorBlockData, NMPCData)


def copy_of(block: Block) -> Block:
    """A block with the same options and no past. It is not attached to the model."""
    twin = type(block)(name=block.name, **dict(block.config.items()))
    twin.construct()
    return twin


class LoopUnderTest:
    def __init__(self, estimator: EstimatorBlockData | None, controller: NMPCData | None) -> None:
        self._originals = estimator, controller
        self._first_copies = self.estimator, self.controller = self._copies()

    def _copies(self) -> tuple[EstimatorBlockData | None, NMPCData | None]:
        estimator, controller = self._originals
        return (
            None if estimator is None else _estimator_like(estimator),
            None if controller is None else _controller_like(controller),
        )

    def reset(self) -> None:
        self.estimator, self.controller = self._first_copies
        if self.estimator is not None:
            # Unlike the block's own `reset`, this keeps what has been built for the method.
            self.estimator.session().runner.reset(0.0)
        if self.controller is not None:
            self.controller.reset()

    def first_estimate(self, time: Any, row: Mapping[str, float]) -> Estimate:
        """As at the first row of a log, the prior is only corrected."""
        assert self.estimator is not None
        return next(self.estimator.follow([(time, row)]))

    def restart(self) -> None:
        """Go on with new blocks, which know only what the checkpoints of the old ones hold."""
        old, new = (self.estimator, self.controller), self._copies()
        with TemporaryDirectory() as folder:
            path = Path(folder) / "checkpoint.npz"
            for stopped, started in zip(old, new, strict=True):
                if stopped is not None and started is not None:
                    stopped.save(path)
                    started.load(path)
        self.estimator, self.controller = new


def _estimator_like(block: EstimatorBlockData) -> EstimatorBlockData:
    twin = copy_of(block)
    # As for a controller, below.
    running = getattr(block._cache.items.get("session"), "estimator", None)
    if isinstance(running, MovingHorizonEstimator) and any(
        p.problem.exposed for p in running._parts.values()
    ):
        own, shared = (cast(MovingHorizonEstimator, one.session().estimator) for one in (twin, block))
        own._parts = shared._parts
    return twin


def _controller_like(block: NMPCData) -> NMPCData:
    twin = copy_of(block)
    # What the user has added to `problem()` cannot be built again, so that problem is shared.
    running = block._cache.items.get("controller")
    if running is not None and any(planner.control.problem.exposed for planner in running._planners.values()):
        twin.controller()._planners = block.controller()._planners
    return twin
