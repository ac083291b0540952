"""A run's structures, and how each is read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedcrc.core.case import ALL, Inputs, Labels
from fedcrc.core.levels import Alpha
from fedcrc.core.loss import loss_of
from fedcrc.core.structure import check_names, concerning
from fedcrc.data.masks import is_number, label_key
from fedcrc.data.settings import AnyChannels, AnyLabels, Files, Focus
from fedcrc.errors import FedcrcError, listed
from fedcrc.validation import Options, parse

READ_BY = ("labels", "channels", "within_labels", "prediction_labels", "union")


@dataclass(frozen=True)
class Structure(Options):
    """One thing to outline, as a value of `structures`. What is left open is as in the whole run.

    `structures` maps each name to a `Structure` or a dict of its fields. A list of names will do
    where the files name the structures.

    Attributes:
        labels: Its numbers, names or colours in the masks. By default, its own name.
        channels: Its channels in the predictions, from 0, which are added up.
        alpha: The mean loss that is allowed.
        loss: What `alpha` bounds: a `Loss`, its name, a dict of its fields, or a function.
        within: False lets its outline leave the run's body or organ masks.
        within_labels: The labels of those masks that its outline stays within.
        prediction_labels: Its names or numbers in the predictions, where they differ from `labels`.
        union: For DICOM: whether all of a file's ROIs that match are joined.

    Raises:
        FedcrcError: If a field is not valid.

    Example:
        >>> parts = {"head": fedcrc.Structure(labels=1, channels=1), "tail": {"labels": 2}}
        >>> fedcrc.Site("north", structures=parts)
        <Site north: 0 cases>
    """

    labels: AnyLabels = None
    channels: AnyChannels = None
    alpha: Alpha | None = None
    loss: Any = None
    within: bool = True
    within_labels: AnyLabels = None
    prediction_labels: AnyLabels = None
    union: bool | None = None

    def _check_together(self) -> None:
        loss_of(self.loss)

    @property
    def reading(self) -> dict[str, Any]:
        """The `data` settings that it gives."""
        return {key: value for key in READ_BY if (value := getattr(self, key)) is not None}


def structures_of(given: Any, data: object = None) -> dict[str, Structure]:
    """`structures` as the user gave it, after any regions of `data`. It may be empty."""
    given = [given] if isinstance(given, str) else given or {}
    if not isinstance(given, Mapping | list | tuple) or not all(isinstance(n, str) for n in given):
        raise FedcrcError("structures must list names, or map each name to its settings.")
    regions = [n for n in data.regions if n not in given] if isinstance(data, Files) else []
    check_names(names := [*regions, *given])
    each = given if isinstance(given, Mapping) else {}
    return {name: parse(Structure, each.get(name) or {}, f"structures.{name}") for name in names}


def readings(data: Files, structures: Mapping[str, Structure]) -> dict[str, Files]:
    """Each structure's `data`. A run that names none has one, called ""."""
    if len(data.regions) > 1 and (data.labels or data.channels):
        raise FedcrcError(
            "With several regions, give labels and channels for each, as in "
            f"structures.{data.regions[0]}.labels=[1,3]."
        )
    if data.labels and len(alike := [n for n, own in structures.items() if not own.labels]) > 1:
        raise FedcrcError(
            f"data.labels would make {listed(alike)} one and the same. Give each its own, as in "
            f"structures.{alike[0]}.labels=[1]."
        )
    each = {}
    for name, own in (structures or {"": Structure()}).items():
        with concerning(name, structures):
            each[name] = replace(data, region=_region(data, name), **own.reading)
    confined = {name: structures.get(name, Structure()).within for name in each}
    return _focused(each, each, confined)


def readings_as(data: Files, then: Mapping[str, Inputs]) -> dict[str, Files]:
    """The same for new cases of structures that were calibrated with these inputs."""
    if len(then) > 1 and (data.labels or data.channels):
        raise FedcrcError(
            f"Each of {listed(then)} is read as it was calibrated. Drop data.labels and "
            "data.channels."
        )
    alone = len(then) == len(data.regions) == 1
    each = {name: data if alone else replace(data, region=_region(data, name)) for name in then}
    none = not any(inputs.within for inputs in then.values())  # then `within` is refused
    confined = {name: inputs.within or none for name, inputs in then.items()}
    return _focused(each, then, confined)


def _region(data: Files, name: str) -> str | None:
    return name if name in data.regions else None


def _focused(
    each: Mapping[str, Files], sources: Mapping[str, Files | Inputs], confined: Mapping[str, bool]
) -> dict[str, Files]:
    """`sources` gives each structure's labels in the masks and in the predictions."""
    label_lists = {name: (s.labels, s.prediction_labels) for name, s in sources.items()}
    files = tuple(
        dict.fromkeys(
            key for name in each for labels in label_lists[name] for key in file_names(name, labels)
        )
    )
    focused = {}
    for name, data in each.items():
        others = tuple(
            label
            for other, (labels, prediction_labels) in label_lists.items()
            if other != name
            for label in (*(labels or (other,)), *(prediction_labels or ()))
        )
        focused[name] = replace(
            data, focus=Focus(name, len(each) > 1, files, others, confined[name])
        )
    return focused


def file_names(structure: str, labels: Labels) -> tuple[str, ...]:
    """What a structure's own file or folder is called: as it is, or as its one named label is."""
    names = labels if labels and labels != ALL and len(labels) == 1 else ()
    keys = (label_key(name) for name in (structure, *names) if not is_number(name))
    return tuple(dict.fromkeys(keys)) if structure else ()
