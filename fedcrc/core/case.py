"""What the rest of fedcrc knows of a case, wherever it comes from.

A *map* is one model's probabilities for one case: a 2-D or 3-D array in native byte order, either
float16, float32 or float64 within [0, 1], or uint8 or uint16 read as value over the type's
maximum. A case's maps and its mask have one shape, and `spacing` follows their axes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedcrc.core.structure import Name
from fedcrc.validation import Checked

Map = NDArray[Any]
Mask = NDArray[np.bool_]
Spacing = tuple[float, ...] | None  # millimetres
Values = Literal["probabilities", "logits", "labels"]
Activation = Literal["sigmoid", "softmax"]
PatientSource = Literal["names", "cases"]
Word = Annotated[str, Field(max_length=200)]

Labels = tuple[str, ...] | None

MAX_SITES = 10_000
UNNAMED = "the model"  # of arrays
ALL = ("all",)  # as labels: every one above 0. As cases: every one
SYNTHETIC = "synthetic"  # the fingerprint of every synthetic model
ONLY_SYNTHETIC = (
    "This calibration was made on synthetic data, and says nothing of your model. "
    "Calibrate on your own cases, with data=folders data.root=DIR."
)


@dataclass(frozen=True)
class Held(Checked):
    """The labels in one file, whether or not they were asked for."""

    labels: tuple[str, ...] = ()  # numbers, colours or segments that have voxels
    segments: tuple[str, ...] = ()  # all that its header names
    meanings: tuple[str, ...] = ()  # each label's colour in a palette, or its segment's name
    shaded: bool = False  # it had soft edges, or was no mask at all, and was cut at half
    undrawn: bool = False  # it names its segments, and none that was asked for
    channels: int = 0  # of a prediction that has several
    origin: str = ""  # of a DICOM object: who made it, how, and on what kind of image
    modality: str = ""  # of the series that a DICOM object refers to
    selected_rois: tuple[str, ...] = ()  # names of the non-empty DICOM ROIs that were read
    automatic_rois: tuple[str, ...] = ()  # those among them that are marked AUTOMATIC
    roi_fractions: tuple[float, ...] = ()  # of the image, for each ROI that a reference joins
    is_imported: bool = False  # a prediction in a clinician's file, which hides its producer
    skips_slices: bool = False  # a DICOM reference seems to be contoured on only some slices

    @property
    def dicom(self) -> bool:
        """So names that are listed are aliases, of which one is enough."""
        return bool(self.origin)


@dataclass(frozen=True)
class Voxels:
    """A case in memory: one map per model, and the true mask if it has one."""

    maps: tuple[Map, ...]
    mask: Mask | None = None
    spacing: Spacing = None
    held: Held = field(default_factory=Held)  # by the mask's file
    orientation: tuple[int, ...] | None = None  # per axis: 1 right, 2 forward, 3 up; or negated
    predicted: tuple[Held, ...] = ()  # by each model's file, where those are hard masks
    save: Callable[[Mask, Path], Path] | None = None  # an outline into a folder, like its input
    on_series: Callable[[Mask], Mask] | None = None  # an outline, on the grid of its DICOM series
    within: Mask | None = None  # the body or organ that every outline stays in


@dataclass(frozen=True)
class Inputs(Checked):
    """How a site's predictions are read. It leaves the site, so it holds no path or case name."""

    models: Annotated[tuple[Word, ...], Field(min_length=1, max_length=16)] = ("model",)
    fingerprints: Annotated[tuple[Word | None, ...], Field(max_length=16)] = (None,)  # per model
    values: Values = "probabilities"
    channels: Annotated[tuple[int, ...], Field(max_length=256)] | None = None
    labels: Annotated[tuple[Word, ...], Field(max_length=256)] | None = None  # None: the only one
    slices: bool = False  # a short third axis is slices, and not channels
    versions: Annotated[tuple[Word | None, ...], Field(max_length=16)] = ()  # if any is declared
    activation: Activation | None = None  # of logits with several channels
    within: bool = False  # outlines stay in a body or organ mask
    within_labels: Annotated[tuple[Word, ...], Field(max_length=256)] | None = None  # None: any
    structure: Name = ""
    tabled: bool = False  # its losses come from a table, and not from voxels
    aliased: bool = False  # `labels` are a site's own names for that structure, in DICOM files
    prediction_labels: Annotated[tuple[Word, ...], Field(max_length=256)] | None = None
    union: bool = False  # several ROIs of one DICOM file may be joined
    patients: PatientSource | None = None  # None: from a manifest, or from DICOM headers

    @property
    def listed(self) -> Labels:
        """The labels that count, or None where every one above 0 does."""
        return None if self.labels == ALL else self.labels

    @property
    def predicted(self) -> Labels:
        """The same for hard predictions."""
        if self.prediction_labels:
            return None if self.prediction_labels == ALL else self.prediction_labels
        return tuple(map(str, self.channels)) if self.channels else self.listed

    @property
    def prediction_file_labels(self) -> Labels:
        """The labels after which a prediction file of this structure alone may be named."""
        return self.prediction_labels or self.labels

    @property
    def synthetic(self) -> bool:
        return SYNTHETIC in self.fingerprints

    @property
    def hard(self) -> bool:
        """Whether the predictions are read as masks, with no probabilities."""
        return self.values == "labels"
