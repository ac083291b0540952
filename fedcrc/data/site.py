"""A site whose cases are given as arrays."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from fedcrc.core.case import UNNAMED
from fedcrc.core.levels import Grid, Scoring, Sets, usual_trajectories
from fedcrc.core.structure import concerning
from fedcrc.data.beside import with_versions
from fedcrc.data.case import Arrays, Case, as_array, together
from fedcrc.data.formats.stored import Known
from fedcrc.data.rows import Row, scored_row
from fedcrc.data.settings import Files
from fedcrc.data.site_cases import SiteCases
from fedcrc.data.structures import readings, structures_of
from fedcrc.errors import FedcrcError, listed, public
from fedcrc.validation import parse

if TYPE_CHECKING:
    from fedcrc.strategies.base import RiskStrategy

_READING = (
    "values",
    "labels",
    "channels",
    "slices",
    "region",
    "background",
    "reviewed",
    "activation",
    "within_labels",
    "prediction_labels",
)


class Site:
    """One hospital's labelled cases. Each is scored as it is added, and its voxels are not kept.

    An array is read exactly as a file that holds it would be, so both give one calibration.

    Args:
        name: Its name in every result.
        sets: The outlines to score: "margin", "threshold" or a `Sets`.
        grid: Their levels: "logit", "uniform" or a `Grid`.
        strategy: An `LttEnsemble` whose own blends or votes are to be scored. Others need none.
        structures: What to outline, by name; see `Structure`. By default there is one thing.
        **reading: How to read the arrays, as in `Files`: `values`, `activation`, `labels`,
            `channels`, `slices`, `region`, `within_labels`, `prediction_labels`, `background`,
            `reviewed`, `model`, `models` and `model_version`.

    Raises:
        FedcrcError: If a setting is unknown or not valid.

    Example:
        >>> site = fedcrc.Site("north")
        >>> for i, (probabilities, mask) in enumerate(fedcrc.testing.example_cases(40)):
        ...     site.add(probabilities, mask, spacing=(2, 2, 2), patient=f"P{i // 2}")
        >>> site
        <Site north: 40 cases>
    """

    @public
    def __init__(
        self,
        name: str,
        *,
        sets: Sets | str = "margin",
        grid: Grid | str = "logit",
        strategy: "RiskStrategy | None" = None,  # noqa: UP037
        structures: Any = None,
        **reading: Any,
    ) -> None:
        self.name = _text(name, "name")
        data = Files.of(reading, (*_READING, "model", "models", "model_version"))
        self.structures = structures_of(structures, data)
        self.scoring = parse(Scoring, {"sets": sets, "grid": grid})
        self._trajectories = strategy.trajectories if strategy else usual_trajectories
        self._readings = readings(data, self.structures)
        self._patients: dict[str, str | None] = {}  # by case
        self.parts = {
            name: self._empty(replace(own, within_labels=None), own.named_models or (UNNAMED,))
            for name, own in self._readings.items()
        }

    def __repr__(self) -> str:
        return f"<Site {self.name}: {len(self._patients)} cases>"

    @public
    def add(
        self,
        probabilities: ArrayLike | Mapping[str, ArrayLike],
        mask: ArrayLike | Mapping[str, ArrayLike | None],
        spacing: ArrayLike | None = None,
        patient: str | int | None = None,
        name: str | int | None = None,
        within: ArrayLike | None = None,
    ) -> None:
        """Score one case. Arrays may be torch tensors, on any device.

        Args:
            probabilities: The model's map, of shape (H, W) or (H, W, D), with any channels first
                or last, and at most a batch of one. For an ensemble, a dict of them by model.
                Structures that have a map each come as a dict by structure.
            mask: The truth, on the same voxels: booleans, labels, or one channel per label.
                Or a dict by structure, with None for one that was not drawn.
            spacing: Millimetres between voxels, one for each spatial axis that is longer than 1.
                Without it, margins are shares of the image's diagonal.
            patient: Cases of one patient count once. Give it for all of a site's cases or none.
            name: What messages call the case. By default, its number from 0.
            within: A body or organ mask that outlines stay within. For all cases or none.

        Raises:
            FedcrcError: If the arrays are no map and mask of one case. The site stays as it was.
        """
        name = _text(len(self._patients) if name is None else name, "name")
        if name in self._patients:
            raise FedcrcError(f"Site {self.name} has a case called {name}. Give another name.")
        who = None if patient is None else _text(patient, "patient")
        given = Arrays(
            probabilities, mask if isinstance(mask, Mapping) else as_array(mask), spacing, within
        )
        parts = self.parts if self._patients else self._fresh(given)
        first = next(iter(parts.values()))
        for argument, now, before in (
            ("patient", who, next(iter(self._patients.values()), who)),
            ("within", within, first.data.within),
        ):
            if (now is None) != (before is None):
                raise FedcrcError(
                    f"Give `{argument}` for all of the cases at {self.name}, or for none."
                )

        scoring = replace(self.scoring, trajectories=self._trajectories(len(first.inputs.models)))
        rows = _scored(name, given, parts, scoring)
        self.parts, self.scoring, self._patients[name] = parts, scoring, who
        for structure, part in parts.items():
            if structure in rows:
                part.cases[name] = Case(name, (), part.inputs, patient=who)
                part.keep(name, rows[structure])
            else:
                part.maskless += (name,)

    def part(self, structure: str = "") -> SiteCases:
        """One structure's cases. Its name may be left out where there is one."""
        if not structure and len(self.parts) == 1:
            (structure,) = self.parts
        if structure not in self.parts:
            raise FedcrcError(
                f"Site {self.name} has {listed(self.structures) or 'no named structure'}, and not "
                f"{structure or 'one alone'}. Give each Site the same `structures`."
            )
        return self.parts[structure]

    def _empty(self, data: Files, models: tuple[str, ...], own: bool = False) -> SiteCases:
        inputs = with_versions(data.inputs(models, {}), {}, data.model_version)
        if not inputs.labels and (own or data.focus.several):
            inputs = replace(inputs, labels=(data.focus.name,) if data.focus.name else None)
        return SiteCases(self.name, inputs, data)

    def _fresh(self, given: Arrays) -> dict[str, SiteCases]:
        """The first case shows what the models are, and whether there are masks to stay within."""
        parts = {}
        for name, data in self._readings.items():
            own = given.of(name, self._readings)
            models = (
                tuple(own.probabilities) if isinstance(own.probabilities, Mapping) else (UNNAMED,)
            )
            data = replace(data, within=None if given.within is None else Path("within"))
            parts[name] = self._empty(data, data.named_models or models, own.own_mask)
        return parts


def _scored(
    name: str, given: Arrays, parts: Mapping[str, SiteCases], scoring: Scoring
) -> dict[str, Row]:
    """For each structure that was drawn."""
    shared: Known = {}
    cases, rows = {}, {}
    for structure, part in parts.items():
        if (own := given.of(structure, parts)).mask is not None:
            case = Case.of_arrays(name, own, part.inputs, shared)
            cases[structure] = [replace(case, region=part.data.region_channels)]
    for group in together(cases):
        for structure, case in group.items():
            with concerning(structure, parts):
                rows[structure] = scored_row(case, [scoring], {})
    return rows


def _text(value: object, argument: str) -> str:
    """A name may come as a number, or from a loader as a batch of one."""
    given = as_array(value)
    if given.size != 1 or given.dtype.kind not in "Uiu" or not 0 < len(str(given.item())) <= 200:
        raise FedcrcError(
            f"{argument} must be a whole number, or 1 to 200 characters: {value!r:.80}."
        )
    return str(given.item())
