"""`Declaration`: the compiler's view of a `PlantModel`'s options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from idaes_estim.compiler.addresses import Address

# The endings of the two tags that a sensor with a bias gains.
BIAS, UNBIASED = "_bias", "_unbiased"


@dataclass(frozen=True)
class Declaration:
    """What the user has said of the flowsheet: the tags, by role, and the sample time."""

    inputs: dict[str, Address]
    measured: dict[str, Address]
    inferred: dict[str, Address]
    parameters: dict[str, Address]
    sample_time: float
    units: Mapping[str, Any] = field(default_factory=dict)
    biases: Sequence[str] = ()  # Measured tags whose sensors read off by an amount to estimate.
    ramped: Sequence[str] = ()  # Inputs that move in a straight line between samples.
    integration: str = "adaptive"  # Or "flowsheet", for steps on its own finite elements.
    delays: Mapping[str, float] = field(default_factory=dict)  # The dead time of inputs and sensors.

    @property
    def outputs(self) -> dict[str, Address]:
        return self.measured | self.inferred | self.parameters
