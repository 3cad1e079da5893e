"""WaterTAP's wrapper of Ipopt scales constraints by their Jacobian, for which it wants a compiled library."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import casadi as ca
import numpy as np
from pyomo.core.base.block import BlockData
from scipy import sparse

from idaes_estim.model.kernel import jacobian
from idaes_estim.model.linear import to_scipy
from idaes_estim.properties.pyomo_functions import needs_builtin_functions
from idaes_estim.solvers.nlp import Program


class _Linearised:
    """As much of PyNumero's `PyomoNLP` as the wrapper uses."""

    def __init__(self, block: BlockData) -> None:
        self._program = Program(block)
        # A constraint with two bounds has two rows in the program.
        self._rows = list({id(row): i for i, row in enumerate(self._program.rows)}.values())

    def get_pyomo_constraints(self) -> list[Any]:
        return [self._program.rows[i] for i in self._rows]

    def get_pyomo_variables(self) -> list[Any]:
        return self._program.variables

    def evaluate_jacobian(self) -> sparse.csr_matrix:
        program = self._program
        x, p, _, g = program.symbolic
        function = ca.Function("jacobian", [x, p], [jacobian(g, x)])
        # The wrapper's scaling starts from the stored values, as Ipopt's own does.
        found = function(program.stored().x, program.data)
        entries = np.nan_to_num(found.nonzeros(), nan=0.0, posinf=0.0, neginf=0.0)
        return sparse.csr_matrix(to_scipy(found.sparsity(), entries))[self._rows]

    def nnz_hessian_lag(self) -> int:
        """The wrapper only asks whether it is zero."""
        x, _, f, g = self._program.symbolic
        return int(not ca.is_linear(ca.vertcat(f, g), x))


@contextmanager
def watertap_without_pynumero() -> Iterator[None]:
    if find_spec("watertap_solvers") is None:
        yield
        return
    from watertap_solvers import _base

    installed, original = _base.AmplInterface.available(), _base.PyomoNLP

    def linearised(block: BlockData) -> Any:
        return original(block) if installed and not needs_builtin_functions(block) else _Linearised(block)

    with patch.multiple(_base, AmplInterface=SimpleNamespace(available=lambda: True), PyomoNLP=linearised):
        yield
