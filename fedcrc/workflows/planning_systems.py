"""`apply` to and from DICOM: which cases have a series, and one new object for each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fedcrc.core.case import Inputs, Voxels
from fedcrc.core.kinds import get_effective_margin
from fedcrc.data.case import Case
from fedcrc.data.dicom import require_dicom_extra
from fedcrc.data.exclusion import CaseFilter
from fedcrc.data.formats import ending_of, holds_dicom
from fedcrc.data.masks import is_number
from fedcrc.data.names import files_under
from fedcrc.data.pairing import find_new_cases
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.calibration import Calibration, SiteCalibration, site_outline
from fedcrc.federation.drawing import Outline

Format = Literal["rtstruct", "seg"]
_VOLUMES = (".nii", ".nii.gz", ".nrrd", ".seg.nrrd", ".mha", ".npy", ".npz")
_AXIS_NAMES = ("left-right", "anterior-posterior", "superior-inferior")
_REFERRED = "Referred for review: a person must check this outline, and no promise covers it."


def new_cases(
    input: Path,
    images: Path | None,
    format: Format | None,
    inputs: Inputs,
    data: Files,
    case_filter: CaseFilter,
) -> list[Case]:
    """Each has its series, if its outlines are to be written as DICOM."""
    input = input.absolute()
    if images and not images.is_dir():
        raise FedcrcError(
            f"images={images} is no folder. Give the one that holds the DICOM series."
        )
    if not _is_export(input):
        if data.prediction:
            raise FedcrcError(f"data.prediction has no effect: {input} is no DICOM export.")
        cases = find_new_cases(input, inputs, data, case_filter)
        if not (format or images):
            return cases
        if not images:
            raise FedcrcError(
                f"format={format} needs images=FOLDER: the predictions' DICOM series."
            )
        require_dicom_extra()
        from fedcrc.data.dicom.new_cases import on_images

        return on_images(cases, images, case_filter)
    require_dicom_extra()
    from fedcrc.data.dicom.new_cases import in_export

    return in_export(input, images, inputs, data, case_filter)


def unserved(input: Path, cases: Sequence[Case], case_filter: CaseFilter) -> list[str]:
    """A warning, if an export has patients on whom the model may have failed."""
    if not (cases[0].series and input.is_dir()):
        return []
    from fedcrc.data.dicom.new_cases import without_outline

    names = without_outline(input.absolute(), cases, case_filter)
    return [f"No prediction, and so no outline, for: {listed(names, len(names))}."] if names else []


def _is_export(input: Path) -> bool:
    """It holds DICOM files, and nothing that a model would have saved."""
    if not input.is_dir():
        return holds_dicom(input)
    files = list(files_under(input))
    return not any(ending_of(p).lower() in _VOLUMES for p in files) and any(map(holds_dicom, files))


def _describe_margin(margin: float, voxels: Voxels) -> str:
    """State how far a margin in mm reaches along each axis, since it adds whole voxels only."""
    if not (margin and voxels.spacing):
        return ""
    axis_names = [_AXIS_NAMES[abs(axis) - 1] for axis in voxels.orientation or ()]
    axis_names = axis_names or [f"along axis {axis + 1}" for axis in range(len(voxels.spacing))]
    margins = (
        f"{get_effective_margin(margin, step):.3g} mm {name}"
        for step, name in zip(voxels.spacing, axis_names, strict=True)
    )
    return f"Effective margin per axis, in whole voxels: {', '.join(margins)}."


@dataclass(frozen=True)
class Objects:
    """Writes each case's structures into one file."""

    format: Format | None  # None: as the prediction is, or else a structure set
    calibrations: Mapping[str, Calibration]
    levels: Mapping[str, SiteCalibration]

    def outlined(self, structure: str, voxels: Voxels, outline: Outline) -> Any:
        from fedcrc.data.dicom.writing import Outlined

        assert voxels.on_series
        made, level = self.calibrations[structure], self.levels[structure]
        promise = _REFERRED if outline.review else f"{made.claim}: {made.guarantee}"
        parts = [
            promise,
            f"Outline: {site_outline(made, level)}.",
            _describe_margin(level.margin, voxels) if made.unit == "mm" else "",
            (f"Assumption: {made.assumption}" if not outline.review else ""),
        ]
        names = (label for label in level.inputs.listed or () if not is_number(label))
        name = structure or next(names, "outline")
        return Outlined.of(
            name,
            " ".join(filter(None, parts)).replace("α", "alpha"),
            outline.review,
            voxels.on_series(outline.mask),
        )

    def write(self, case: Case, outlined: list[Any], folder: Path) -> Path:
        from fedcrc.data.dicom.headers import header
        from fedcrc.data.dicom.writing import write

        first = case.sources[0].paths[0]
        like = getattr(header(first), "kind", None) if holds_dicom(first) else None
        folder.mkdir(parents=True, exist_ok=True)
        write(
            self.format or like or "rtstruct",
            case.series[0],
            outlined,
            path := folder / f"{case.name}.dcm",
        )
        return path
