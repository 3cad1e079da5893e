"""The check that there are as many equations as unknowns, with the names of those at fault."""

from collections import Counter

import numpy as np
from scipy import sparse

from idaes_estim.compiler.addresses import name_of
from idaes_estim.compiler.elements import is_variable
from idaes_estim.compiler.slicing import Slice
from idaes_estim.compiler.structure import Imbalance, imbalance
from idaes_estim.compiler.system import System
from idaes_estim.errors import FlowsheetError, listing


def check_balance(sliced: Slice, system: System) -> None:
    """Each equation must pair with one unknown, where a state and its rate count as one at any index."""
    unknowns, states = system.unknowns, system.states
    rates = np.searchsorted(unknowns, [system.rate_of[state] for state in states])
    merge = sparse.csr_array(
        (np.ones(len(states)), (range(len(states)), rates)), (len(states), len(unknowns))
    )
    parts = imbalance(system.pattern[:, unknowns] + system.pattern[:, states] @ merge)
    surplus = int(parts.spare_rows.sum())
    shortfall = len(unknowns) - len(system.equations) + surplus
    faults = []
    if shortfall:
        faults.append(
            f"too few variables are fixed, by {shortfall}: the equations do not determine "
            f"{listing(_loose(sliced, system, parts), 10)}. List one in `inputs` if it is manipulated, "
            "or fix it if it is a constant."
        )
    if surplus:
        equations = dict.fromkeys(
            system.equations[i] for i in np.flatnonzero(parts.overdetermined_rows)[::-1]
        )
        fixed = _fixed(sliced, parts)
        faults.append(
            f"too many variables are fixed or listed as inputs, by {surplus}: {listing(equations, 4)} cannot "
            f"all hold. Unfix one of {listing(fixed)}, or deactivate one of those equations."
            if fixed
            else f"there are too many equations, by {surplus}. Deactivate one of {listing(equations, 4)}."
        )
    if faults:
        raise FlowsheetError(" Also, ".join(faults))


def _loose(sliced: Slice, system: System, parts: Imbalance) -> list[str]:
    """The undetermined variables, the likeliest to have been forgotten first."""
    reading = sliced.reading
    loose = set(system.unknowns[parts.underdetermined_columns])
    loose |= {state for state, rate in system.rate_of.items() if rate in loose}
    rates = {derivative.rate for derivative in sliced.derivatives}

    by_column = system.pattern.tocsc()

    def unlikeliness(item: tuple) -> tuple[bool, bool, bool, float]:
        address, place = item
        rows = by_column.indices[by_column.indptr[place] : by_column.indptr[place + 1]]
        # IDAES names an equation after what it calculates, as in `ratioP_calculation`.
        calculated = any(
            system.equations[i].rsplit(".", 1)[-1].startswith(address[-1][0] + "_") for i in rows
        )
        differential = address in rates or place in system.rate_of
        return differential, None not in reading.elements[address], calculated, len(rows)

    found = [item for item in sliced.places.items() if item[1] in loose]
    return [name_of(address) for address, _ in sorted(found, key=unlikeliness)]


def _fixed(sliced: Slice, parts: Imbalance) -> list[str]:
    """The fixed variables in the surplus equations, the likeliest to have been fixed by mistake first."""
    reading = sliced.reading
    surplus = [
        sides for sides, over in zip(sliced.equations, parts.overdetermined_rows, strict=False) if over
    ]
    uses = Counter(address for sides in surplus for address in reading.graph.leaves(sides))
    uses.update({derivative.state: len(surplus) for derivative in sliced.derivatives})
    given = [
        address
        for address in uses
        if is_variable(reading.element(address)) and (address in sliced.known or address not in sliced.places)
    ]
    given.sort(key=lambda address: (None in reading.elements[address], -uses[address]))
    return [name_of(a) + (f" (the tag {sliced.known[a]})" if a in sliced.known else "") for a in given]
