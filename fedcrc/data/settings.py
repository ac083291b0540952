"""The `data` settings of every layout that is read from files."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from fedcrc.core.case import (
    ALL,
    ONLY_SYNTHETIC,
    UNNAMED,
    Activation,
    Inputs,
    PatientSource,
    Values,
    Word,
)
from fedcrc.data.masks import is_number, label_key
from fedcrc.data.models.network import Network
from fedcrc.errors import FedcrcError, listed, nearest
from fedcrc.validation import TRANSIENT, Checked, Options, parse


def _as_list(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else [value]


def _as_text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value  # a folder called 2024


def _not_a_fraction(value: Any) -> Any:
    if isinstance(value, float):
        raise FedcrcError(f"Put data.model_version in quotes: {value} could have lost a last 0.")
    return value


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError, ValueError:
        raise FedcrcError(
            f"data.encoding={name} is not a text encoding. Give a name such as cp1252 or utf-16."
        ) from None
    return name


Encoding = Annotated[Word, AfterValidator(_validate_encoding)] | None
Place = Annotated[Path | None, BeforeValidator(_as_text)]
Index = Annotated[int, Field(ge=0)]
Models = Annotated[tuple[Word, ...], Field(min_length=1, max_length=16)]
Labels = Annotated[tuple[Word, ...], Field(min_length=1, max_length=256)]
Channels = Annotated[tuple[Index, ...], Field(min_length=1, max_length=256)]

AnyLabels = Annotated[Labels | None, BeforeValidator(_as_list)]
AnyChannels = Annotated[Channels | None, BeforeValidator(_as_list)]
Names = Annotated[tuple[Word, ...] | None, BeforeValidator(_as_list)]
Version = Annotated[Word | None, BeforeValidator(_not_a_fraction)]

# What may be said anew of unlabelled cases.
NEW_READING = ("values", "activation", "model_version", "background", "reviewed")

_LAYOUTS_BY_SETTING = {
    "root": ("folders", "brats", "nnunet", "dicom"),
    "site": ("manifest", "brats", "nnunet", "dicom"),
    "masks": ("nnunet",),
    **dict.fromkeys(("manifest", "columns"), ("manifest",)),
    **dict.fromkeys(("predictions", "partition", "min_cases"), ("brats",)),
    **dict.fromkeys(("truth", "prediction", "sites_by_folder"), ("dicom",)),
    "union": ("dicom", "manifest"),
}

# BraTS labels up to 2022, and the sigmoid channel of MONAI's BraTS models.
REGIONS = {
    "core": (("1", "4"), (0,)),
    "whole_tumour": (("1", "2", "4"), (1,)),
    "enhancing": (("4",), (2,)),
}


@dataclass(frozen=True)
class Columns(Checked):
    """A manifest's heading for each of these roles, or `none`."""

    patient: Word | None = None
    site: Word | None = None
    group: Annotated[Word | None, TRANSIENT] = None  # set by fedcrc: what a partition goes by


@dataclass(frozen=True)
class Focus(Checked):
    """The one of a run's structures that is being read."""

    name: str = ""
    several: bool = False  # the run has others
    file_names: tuple[str, ...] = ()  # under which any of them may have files of its own
    other_labels: tuple[str, ...] = ()  # that those others have, in masks or predictions
    confined: bool = True  # by `within`, if that is given


@dataclass(frozen=True)
class Files(Options):
    """Where sites' files are, and how to read them. The fields are the commands' `data.*`.

    Attributes:
        root: The folder of sites, as ROOT/<site>/masks beside ROOT/<site>/<model>; or one site's.
        kind: The layout: "folders", "manifest", "brats", "nnunet" or "dicom".
        manifest: A table of cases, in place of `root`.
        masks, predictions, partition, min_cases, site, columns: As the layout needs them.
        truth, prediction: For "dicom": texts that tell a series' structure sets apart.
        sites_by_folder: For "dicom": whether each folder of `root` is a site.
        model, models: Which model to use, or which ones for an ensemble.
        model_version: Any text. Cases of another version are then refused.
        values: "probabilities", "logits", or "labels" for hard masks. By default probabilities,
            and for new cases whatever was calibrated on.
        activation: "sigmoid" or "softmax", for logits with several channels.
        labels: The tumour's numbers, names or colours, or "all". None where masks hold one label.
        channels: The tumour's channels, from 0, which are added up.
        background: Labels that are known to be something else, where fedcrc asks about them.
        slices: Whether an array's short third axis is slices, and not channels.
        region: "whole_tumour", "core" or "enhancing", or a list of them: structures with the
            labels and channels of BraTS.
        within: Where each case has a body or organ mask, which no outline then leaves: a folder
            beside `masks`, a manifest's column, or the suffix of a BraTS subject's file.
        within_labels: The labels that count in those masks. By default, all.
        reviewed: Cases that fedcrc stopped at and you have found right, or "all".
        skip_unpaired: Leave out, and count, the cases that lack a file.
        networks: Models to run on the images, by name, in place of saved predictions.
        own_models: Let sites hold different models.
        exclude: Cases to leave out, as "CASE" or "SITE/CASE". The result counts them.
        encoding: The encoding of a manifest or partition table that is not UTF-8.
        prediction_labels: The structure's names or numbers in the predictions, where they differ
            from `labels`.
        union: For DICOM: join all of a file's ROIs that match. By default, the names in `labels`
            are aliases, and a file may have only one of them.
        patients: "names" takes the patient from case names such as `patient3_scan2`. "cases"
            counts every case as a separate patient, whatever its name or PatientID.
        focus: Set by fedcrc: the one of a run's structures that is being read.

    Raises:
        FedcrcError: If a field is not valid, or two contradict each other.

    Example:
        >>> fedcrc.testing.write_examples("DATA", {"north": 40, "south": 30})
        >>> list(fedcrc.calibrate(fedcrc.Files("DATA", model="unet")).sites)
        ['north', 'south']
    """

    root: Place = None
    kind: Literal["folders", "manifest", "brats", "nnunet", "dicom"] = "folders"
    manifest: Place = None
    masks: Place = None
    predictions: Place = None
    partition: Place = None
    min_cases: Annotated[int, Field(ge=1)] = 1
    site: Word = "site"
    columns: Columns = field(default_factory=Columns)
    model: Word | None = None
    models: Annotated[Models | None, BeforeValidator(_as_list)] = None
    model_version: Version = None
    values: Values | None = None
    labels: AnyLabels = None
    channels: AnyChannels = None
    background: Names = None
    slices: bool = False
    region: Annotated[str | Labels | None, BeforeValidator(_as_text)] = None
    reviewed: Names = None
    skip_unpaired: bool = False
    networks: dict[str, Network] = field(default_factory=dict)
    own_models: bool = False
    activation: Activation | None = None
    within: Place = None
    within_labels: AnyLabels = None
    truth: Names = None
    prediction: Names = None
    sites_by_folder: bool = False
    focus: Annotated[Focus, TRANSIENT] = field(default_factory=Focus)
    exclude: Names = None
    encoding: Encoding = None
    prediction_labels: AnyLabels = None
    union: bool = False
    patients: PatientSource | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any], allowed: Collection[str]) -> Files:
        """For a function that takes only some of the settings."""
        for key in settings.keys() - set(allowed):
            raise FedcrcError(f"{key} is not a setting here. {nearest(key, allowed)}")
        return parse(cls, dict(settings), "data")

    def _check_together(self) -> None:
        if self.manifest and not self.root:
            object.__setattr__(self, "kind", "manifest")
        if self.model is not None and self.models is not None:
            raise FedcrcError("Give data.model or data.models, not both.")
        for region in set(self.regions) - set(REGIONS):
            raise FedcrcError(f"data.region={region} is unknown. {nearest(region, REGIONS)}")
        for key in ("models", "labels", "channels", "prediction_labels"):
            if (items := getattr(self, key)) and len(set(items)) < len(items):
                raise FedcrcError(f"data.{key}={list(items)} repeats an entry. Give each once.")
        labels = self.labels or ()
        if len(labels) > 1 and (alone := {"0", *ALL} & set(labels)):
            raise FedcrcError(
                f"data.labels holds {min(alone)} among others. List only the structure's labels: "
                "0 is the background, and `all` stands alone."
            )

    def validate_layout_settings(self) -> None:
        """Raise if a setting is given that the layout `kind` does not read."""
        defaults = {field.name: field.default for field in fields(self)}
        values = vars(self) | {"columns": self.columns.patient or self.columns.site}
        for key, kinds in _LAYOUTS_BY_SETTING.items():
            if self.kind not in kinds and values[key] not in (None, defaults[key]):
                raise FedcrcError(
                    f"data.{key} has no effect with data={self.kind}. Remove it, or use "
                    f"data={kinds[0]}."
                )
        if self.site != defaults["site"] and (self.sites_by_folder or self.partition):
            raise FedcrcError("data.site has no effect where the data name the sites. Remove it.")
        if self.encoding and not (self.manifest or self.partition):
            raise FedcrcError("data.encoding has no effect without a table to decode. Remove it.")

    def place(self, key: str) -> Path:
        """The path under `key`, which must exist; absolute, since workers may start elsewhere."""
        if (given := getattr(self, key)) is None:
            raise FedcrcError(f"data.{key} is required.")
        path = Path(os.path.normpath(Path(given).expanduser().absolute()))
        if not path.exists():
            beside = [p.name for p in path.parent.glob("[!.]*")]
            hint = nearest(path.name, beside) if beside else "Check the path."
            raise FedcrcError(f"data.{key}={given} does not exist. {hint}")
        return path

    @property
    def named_models(self) -> tuple[str, ...]:
        return self.models or (() if self.model is None else (self.model,))

    @property
    def names_in_files(self) -> set[str]:
        """What the structure may be called there."""
        return _get_name_keys(self.labels or [self.focus.name])

    @property
    def names_in_predictions(self) -> set[str]:
        """The keys of the structure's names in prediction files."""
        labels = self.prediction_labels
        return _get_name_keys(labels) if labels else self.names_in_files

    @property
    def regions(self) -> tuple[str, ...]:
        return (self.region,) if isinstance(self.region, str) else self.region or ()

    @property
    def region_channels(self) -> bool:
        """Whether the channels come from the region."""
        return self.region is not None and self.channels is None and self.values != "labels"

    def inputs(self, models: tuple[str, ...], fingerprints: dict[str, str]) -> Inputs:
        """How a site with these models is read."""
        if len(models) > 16:
            raise FedcrcError(f"{len(models)} models are above the limit of 16. Use data.models.")
        prints = tuple(fingerprints.get(model) for model in models)
        if self.values == "labels" and any(prints):
            raise FedcrcError("A network gives probabilities. Leave out data.values=labels.")
        if self.values == "logits" and all(prints):
            raise FedcrcError(
                "data.values=logits has no effect on a network. Remove it, and set activation "
                "under data.networks."
            )
        if self.prediction_labels and all(prints):
            raise FedcrcError(
                "data.prediction_labels has no effect on a network. Use data.channels."
            )
        if self.activation and self.values != "logits":
            raise FedcrcError("data.activation is for logits. Add data.values=logits, or drop it.")
        if self.within_labels and not self.within:
            raise FedcrcError("data.within_labels needs data.within, to say where those masks are.")
        labels, channels = REGIONS[self.regions[0]] if self.region else (None, None)
        confined = bool(self.within) and self.focus.confined
        return Inputs(
            models,
            prints,
            "probabilities" if all(prints) else self.values or "probabilities",
            channels if self.region_channels else self.channels,
            self.labels or labels,
            self.slices,
            activation=self.activation,
            within=confined,
            within_labels=self.within_labels if confined and self.within_labels != ALL else None,
            structure=self.focus.name,
            prediction_labels=self.prediction_labels,
            union=self.union,
            patients=self.patients,
        )

    def as_calibrated(self, then: Inputs) -> Files:
        """What the user left open is read as it was then. Another model is refused."""
        if then.synthetic:
            raise FedcrcError(ONLY_SYNTHETIC)
        known = () if then.models == (UNNAMED,) else then.models
        if known and self.named_models not in ((), known) and not self.own_models:
            raise FedcrcError(
                f"The calibration is for {listed(then.models)}, not {listed(self.named_models)}. "
                "If that is the same model under another name, add data.own_models=true."
            )
        if self.values and (self.values == "labels") != then.hard:
            raise FedcrcError(
                f"The calibration is for {then.values}, and does not hold for {self.values}. "
                "Calibrate on predictions of that kind."
            )
        if then.within and not self.within:
            raise FedcrcError(
                "The calibration is for outlines that stay within a body or organ mask. Give one "
                "for each case, with data.within."
            )
        if self.within and not then.within and self.focus.confined:
            raise FedcrcError(
                "The calibration was made without a body or organ mask, and a cut outline can "
                "miss more. Drop data.within, or calibrate with it."
            )
        keys = [
            "values",
            "slices",
            "within_labels",
            "prediction_labels",
            *(("union",) if self.kind in _LAYOUTS_BY_SETTING["union"] else ()),
            *(() if self.kind == "manifest" else ("patients",)),
            *(() if self.region else ("labels", "channels")),
        ]
        keys += ["activation"] if self.values in (None, "logits") else []
        inherited = {key: getattr(self, key) or getattr(then, key) for key in keys}
        return replace(self, model=None, models=self.named_models or known or None, **inherited)


def _get_name_keys(labels: Collection[str]) -> set[str]:
    return {label_key(name) for name in labels if not is_number(name)} - {"", *ALL}
