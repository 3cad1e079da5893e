"""What collocation and shooting are both built from."""

from dataclasses import dataclass

from idaes_estim.control.intervals import Stagger
from idaes_estim.control.limits import Limits
from idaes_estim.control.request import Goals, Scales
from idaes_estim.control.soft_bounds import SoftBounds
from idaes_estim.horizon.tree import Tree
from idaes_estim.model.compiled import CompiledModel


@dataclass(frozen=True)
class Formulation:
    model: CompiledModel
    goals: Goals
    scales: Scales
    limits: Limits
    soft: SoftBounds
    tree: Tree
    moves: int
    stagger: Stagger
