"""What a solver is told of a horizon problem's structure, as arrays."""

from typing import NamedTuple

from idaes_estim.arrays import Indices, Mask, Vector


class Stages(NamedTuple):
    """The stage that each variable and each row lies inside, or -1 for those that join stages.

    A stage's inner equations determine its inner variables, and touch no other stage's. Nothing is said of
    the stages' order, so they may form a chain or a scenario tree.
    """

    of_variables: Indices
    of_rows: Indices


class Roles(NamedTuple):
    """Which variables the equations leave open, such as inputs, and the least that each can really be."""

    chosen: Mask
    floors: Vector
