"""`ie.PlantModel`: the plant block with its `report`, which studies the estimators that are built on it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TextIO

from idaes_estim.blocks.base import OptionError, declare_block
from idaes_estim.blocks.plant import PlantModelData
from idaes_estim.studies.report.result import Report


@declare_block("PlantModel")
class ReportingPlantData(PlantModelData):
    __doc__ = PlantModelData.__doc__
    USER_METHODS = ("report", "refresh")

    def report(
        self,
        time_point: float = 0,
        dof: bool = False,
        ostream: TextIO | None = None,
        prefix: str = "",
        *,
        narrow: object = None,
        candidates: Any = None,
        measurement_noise: Mapping[Any, Any] | None = None,
        input_ranges: Mapping[str, tuple[float, float]] | None = None,
    ) -> Report:
        """The states, degrees of freedom and time scales, and what the sensors can determine.

        Print the result, or give an `ostream`. The first four arguments are those of any IDAES `report`.

        Args:
            narrow: A tag or component. New sensors are ranked by how much they would narrow it.
            candidates: The tags or components to rank, by default the inferred tags.
            measurement_noise: Of sensors and candidates, by default that of the plant's first estimator.
            input_ranges: (low, high) by input, for the trial run. By default 5% either side.

        Example::

            print(m.fs.plant.report(narrow="ester"))
        """
        from idaes_estim.studies.report.build import make_report

        if isinstance(time_point, str) and time_point in self.tags:
            raise OptionError(f"to rank sensors, name the argument: report(narrow={time_point!r}).")
        report = make_report(self, narrow, candidates, measurement_noise, input_ranges)
        if ostream is not None:
            ostream.writelines(f"{prefix}{line}\n" for line in str(report).splitlines())
        return report


if TYPE_CHECKING:  # The decorator creates this name at import, where type checkers cannot see it.

    class PlantModel(ReportingPlantData):
        def __init__(self, **config: Any) -> None: ...
