"""The fused step's loop over rows, compiled to machine code where there is a C compiler."""

import ctypes
import functools
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import casadi as ca

from idaes_estim.arrays import Matrix, Vector

# From the carried part of a frame and rows of data, it fills frames, and returns the number of usual steps.
Loop = Callable[[Vector, Matrix, Matrix], int]

# The C compiler takes about a second for every 8000.
_MOST_OPERATIONS = 50_000

_DRIVER = """
int run_rows(const double* carried, const double* rows, double* frames, int count) {{
  double a[{work}], b[{work}], w[{scratch}];
  for (int k = 0; k < count; k++, rows += {row}, carried = frames, frames += {frame}) {{
    double *now = a, *next = b, *swap;
    const double *in[3] = {{carried, rows, 0}}, **work = in + 2;
    begin(in, &now, 0, w, 0);
    *work = now;
    for (int tries = 0; tries < {tries} && now[0] > 0; tries++) {{
      attempt(work, &next, 0, w, 0);
      swap = now, *work = now = next, next = swap;
    }}
    finish(in, &frames, 0, w, 0);
    if (frames[{frame} - 1] != 1) return k;
  }}
  return count;
}}
"""


def compile_loop(functions: Sequence[ca.Function], tries: int) -> Loop | None:
    """From begin, attempt and finish. None if there is no compiler, or IDAES_ESTIM_NATIVE is 0."""
    compiler = shutil.which(os.environ.get("CC", "cc"))
    if compiler is None or os.environ.get("IDAES_ESTIM_NATIVE") == "0":
        return None
    unrolled = [*map(_unrolled, functions, ("begin", "attempt", "finish"))]
    if (
        any(f.find_functions() for f in unrolled)
        or sum(f.n_instructions() for f in unrolled) > _MOST_OPERATIONS
    ):
        return None
    generator, finish = ca.CodeGenerator("step"), functions[-1]
    for function in unrolled:
        generator.add(function)
    sizes = {"work": finish.size1_in(2), "row": finish.size1_in(1), "frame": finish.size1_out(0)}
    scratch = max(function.sz_w() for function in unrolled) + 1
    return _build(compiler, generator.dump() + _DRIVER.format(**sizes, scratch=scratch, tries=tries))


def _unrolled(function: ca.Function, name: str) -> ca.Function:
    """Without loops, which is three times as fast. Simplifying it too would change the last digits."""
    simplifies = ca.GlobalOptions.getSimplificationOnTheFly()
    ca.GlobalOptions.setSimplificationOnTheFly(False)
    try:
        return function.expand(name)
    finally:
        ca.GlobalOptions.setSimplificationOnTheFly(simplifies)


@functools.lru_cache(maxsize=16)
def _build(compiler: str, source: str) -> Loop | None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        code, library = Path(folder, "step.c"), Path(folder, "step.so")
        code.write_text(source)
        # Fused multiply-adds would change the last digits.
        flags = ["-O1", "-ffp-contract=off", "-fno-math-errno", "-shared", "-fPIC"]
        try:
            subprocess.run(
                [compiler, *flags, code, "-o", library, "-lm"], check=True, capture_output=True, timeout=120
            )
            run_rows = ctypes.CDLL(str(library)).run_rows
        except (subprocess.SubprocessError, OSError):
            return None
    run_rows.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int]
    return lambda carried, rows, frames: run_rows(
        carried.ctypes.data, rows.ctypes.data, frames.ctypes.data, len(rows)
    )
