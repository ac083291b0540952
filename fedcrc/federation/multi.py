"""Several structures' calibrations, as one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from numpy.typing import ArrayLike

from fedcrc import storage
from fedcrc.core.structure import SEPARATELY, Name, check_names, merged
from fedcrc.data.case import Arrays
from fedcrc.errors import FedcrcError, nearest, public
from fedcrc.federation.calibration import Calibration
from fedcrc.federation.drawing import Outline, predict
from fedcrc.frames import Rows, Tabular
from fedcrc.validation import Checked, parse


@dataclass(frozen=True, repr=False)
class MultiCalibration(Checked, Tabular):
    """What `calibrate` gives for several structures. `to_frame()` has a row per structure and site.

    Each structure's promise holds alone, and not all at once.

    Attributes:
        structures: Each one's `Calibration`, by name.

    Raises:
        Nothing of its own. `calibrate` and `load` make it.

    Example:
        >>> site = fedcrc.Site("north", structures=["left", "right"])
        >>> for values, mask in fedcrc.testing.example_cases(40):
        ...     maps = {"left": values, "right": values[::-1]}
        ...     site.add(maps, {"left": mask, "right": mask[::-1]})
        >>> calibration = fedcrc.calibrate([site], structures={"left": {}, "right": {"alpha": 0.2}})
        >>> calibration.structures["right"].alpha, list(calibration.predict(maps))
        (0.2, ['left', 'right'])
    """

    structures: dict[Name, Calibration]

    def __post_init__(self) -> None:
        check_names(self.structures)
        if any(name != own.structure for name, own in self.structures.items()):
            raise FedcrcError("A structure holds another one's calibration.")

    @public
    def predict(
        self,
        probabilities: ArrayLike | Mapping[str, Any],
        site: str | None = None,
        spacing: ArrayLike | None = None,
        *,
        new_site: bool = False,
        within: ArrayLike | None = None,
        **reading: Any,
    ) -> dict[str, Outline]:
        """`Calibration.predict` for each structure. One that is uncertified there is left out.

        Raises:
            FedcrcError: If all are uncertified, or the case is unlike the calibrated ones.
        """
        case = Arrays(probabilities, None, spacing, within)
        return predict(self.structures, site, new_site, case, reading)

    @public
    def save(self, path: str | Path) -> None:
        """As `Calibration.save`."""
        storage.save(self, path, *CALIBRATIONS)

    def _rows(self) -> Rows:
        each = self.structures.items()
        return [{"structure": name} | row for name, own in each for row in own._rows()]

    def _caption(self) -> list[str]:
        return [
            *merged({name: own._caption() for name, own in self.structures.items()}),
            SEPARATELY,
        ]


AnyCalibration = Calibration | MultiCalibration
CALIBRATIONS: tuple[type[AnyCalibration], ...] = (Calibration, MultiCalibration)


def combined(calibrations: Iterable[Calibration]) -> AnyCalibration:
    first, *rest = calibrations
    return MultiCalibration({own.structure: own for own in (first, *rest)}) if rest else first


def selected(calibration: AnyCalibration, structure: object) -> dict[str, Calibration]:
    """The one that is named, those that are listed, or else all."""
    every = calibration.structures
    if structure is None:
        return every
    given = [structure] if isinstance(structure, str | int) else structure
    names = parse(cast(Any, list[str | int]), given, "structure")
    for name in [name for name in map(str, names or [""]) if name not in every]:
        hint = "It has one, without a name." if "" in every else nearest(name, every)
        raise FedcrcError(f"The calibration has no structure {name}. {hint}")
    return {str(name): every[str(name)] for name in names}
