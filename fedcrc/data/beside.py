"""What files beside the cases say of them: nnU-Net's label names, and a model's version."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fedcrc.core.case import ALL, Inputs, Labels
from fedcrc.data.formats import companion_of
from fedcrc.data.masks import label_key
from fedcrc.data.names import Named
from fedcrc.errors import FedcrcError, listed, nearest
from fedcrc.storage import read_text

VERSION_FILE = "model_version.txt"


@dataclass(frozen=True)
class LabelNames:
    """From a `dataset.json`. A name that stands for several labels is one of nnU-Net's regions."""

    path: Path | None = None
    numbers: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by name
    ignored: int | None = None
    region_order: tuple[str, ...] = ()  # regions_class_order: each region's label in hard masks

    @classmethod
    def find(cls, folders: Iterable[Path]) -> LabelNames:
        """Other programs use that file name too, so one without nnU-Net's labels is passed over."""
        for path in (folder / "dataset.json" for folder in folders):
            if not (path.is_file() and '"labels"' in (text := read_text(path))):
                continue
            try:
                if isinstance(labels := (dataset := json.loads(text)).get("labels"), dict):
                    order = tuple(str(int(n)) for n in dataset.get("regions_class_order") or ())
                    return replace(cls._of(path, labels), region_order=order)
            except Exception as error:  # any JSON can stand there
                raise FedcrcError(
                    f"The labels in {path} cannot be read: {error}. Mend it, or move it away."
                ) from None
        return cls()

    @classmethod
    def _of(cls, path: Path, labels: dict[str, object]) -> LabelNames:
        if all(key.isdecimal() for key in labels):  # version 1 has them the other way round
            labels = {str(name): number for number, name in labels.items()}
        numbers = {
            label_key(name): tuple(
                str(round(float(str(n)))) for n in (v if isinstance(v, list) else [v])
            )
            for name, v in labels.items()
        }
        ignore = numbers.pop("ignore", None)
        return cls(path, numbers, int(ignore[0]) if ignore else None)

    def numbered(self, labels: Labels) -> Labels:
        """`labels` with each name replaced by its numbers."""
        if labels in (None, ALL) or not self.numbers:
            return labels
        found: list[str] = []
        for label in labels or ():
            if label.isdecimal() and int(label) == self.ignored:
                raise FedcrcError(f"{self.path} says to ignore label {label}. Leave it out.")
            if not label.isdecimal() and label_key(label) not in self.numbers:
                hint = nearest(label, self.numbers)
                raise FedcrcError(f"{self.path} has no label called {label}. {hint}")
            found += [label] if label.isdecimal() else self.numbers[label_key(label)]
        return tuple(dict.fromkeys(found))

    def channels(self, labels: Labels) -> tuple[int, ...] | None:
        """In nnU-Net's probabilities: each label's own or, where it has regions, the region's."""
        outputs = [set(own) for own in self.numbers.values() if own != ("0",)]
        if not labels or not set(labels) <= set().union(*outputs):
            return None
        if all(len(own) == 1 for own in outputs):
            return tuple(map(int, labels))
        return (outputs.index(set(labels)),) if set(labels) in outputs else None

    def outputs(self, structure: str, hard: bool) -> tuple[int, ...] | None:
        """The channels, or the labels of hard masks, in which nnU-Net gives this name."""
        numbers = self.numbers.get(label_key(structure))
        if numbers and hard:
            return tuple(map(int, self.get_hard_labels(numbers) or ()))
        return self.channels(numbers)

    def get_hard_labels(self, labels: Labels) -> Labels:
        """Return the values in nnU-Net's hard masks that stand for these ground-truth `labels`.

        With regions, nnU-Net paints each in turn with its entry of `regions_class_order`.
        """
        regions = [set(numbers) for numbers in self.numbers.values() if set(numbers) != {"0"}]
        if not (labels and self.region_order) or all(len(region) == 1 for region in regions):
            return labels
        target = set(labels)
        if len(regions) == len(self.region_order):
            # Each value stands for its region, less the regions that are painted over it.
            meanings = [region.difference(*regions[i + 1 :]) for i, region in enumerate(regions)]
            painted = list(zip(self.region_order, meanings, strict=True))
            values = {value for value, meaning in painted if meaning and meaning <= target}
            if set().union(*(meaning for value, meaning in painted if value in values)) == target:
                return labels if values == target else tuple(sorted(values, key=int))
        raise FedcrcError(
            f"With regions_class_order={list(map(int, self.region_order))} in {self.path}, no "
            f"values of the hard masks stand for exactly the labels {listed(labels)}. Use the "
            "probabilities, or list the predicted values in data.channels."
        )

    @property
    def titles(self) -> dict[str, str]:
        """Each label's name."""
        return {own[0]: name for name, own in self.numbers.items() if len(own) == 1}


def output_names(inputs: Inputs, maps: Mapping[str, Named]) -> list[LabelNames]:
    """nnU-Net copies its dataset.json to its output, where it says how that is numbered."""
    saved = (files for model in inputs.models if (files := maps.get(model)))
    usable = (files for files in saved if inputs.hard or any(companion_of(p) for _, p in files))
    return [LabelNames.find([files[0][1].parent]) for files in usable]


def require_numbering(inputs: Inputs, maps: Mapping[str, Named]) -> None:
    """A model that was trained anew may have its structures in another order."""
    read = inputs.predicted if inputs.hard else tuple(map(str, inputs.channels or ()))
    for names in output_names(inputs, maps) if inputs.structure else ():
        theirs = names.outputs(inputs.structure, inputs.hard) or ()
        if read and not set(map(str, theirs)) <= set(read):
            raise FedcrcError(
                f"{names.path} has {inputs.structure} as {list(theirs)}, and it is read from "
                f"[{listed(read)}]. Use the model that was calibrated, or calibrate this one with "
                "the right data.channels."
            )


def with_versions(inputs: Inputs, maps: Mapping[str, Named], setting: str | None) -> Inputs:
    """`inputs` with the version that is declared for each model's files."""
    versions = tuple(
        _version([path for _, path in maps.get(model, [])], setting) for model in inputs.models
    )
    return replace(inputs, versions=versions if any(versions) else ())


def _version(predictions: Sequence[Path], setting: str | None) -> str | None:
    """The version that the setting, or a file in the predictions' folder, declares."""
    declared = {setting: "data.model_version"} if setting else {}
    folders = {
        p.parent.parent if p.name.startswith(p.parent.name) else p.parent for p in predictions
    }
    folders |= {p.parent for p in predictions}
    for path in sorted(folder / VERSION_FILE for folder in folders):
        if path.is_file():
            text = " ".join(read_text(path).split())
            if not 0 < len(text) <= 200:
                raise FedcrcError(f"{path} must hold a version of 1 to 200 characters.")
            declared.setdefault(text, str(path))
    if len(declared) > 1:
        found = listed(f"{version} in {place}" for version, place in declared.items())
        raise FedcrcError(f"One model has several versions: {found}. Use one version's files.")
    return next(iter(declared), None)
