"""Gives cases what their DICOM files know: their series, their patient and their kind of values."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedcrc.core.case import Inputs
from fedcrc.data.case import Case
from fedcrc.data.dicom import require_dicom_extra
from fedcrc.data.dicom.series import Series
from fedcrc.data.formats import holds_dicom
from fedcrc.errors import FedcrcError, complain


def with_values(inputs: Inputs, predictions: Sequence[Path]) -> Inputs:
    """Contours and binary segments can only be hard masks, so nobody need say so."""
    if not predictions or not all(path.is_file() and holds_dicom(path) for path in predictions):
        return inputs
    require_dicom_extra()
    from fedcrc.data.dicom.headers import header

    with suppress(FedcrcError):  # it is reported when the case is scored
        if not any(getattr(header(path), "fractional", False) for path in predictions):
            return replace(inputs, values="labels")
    return inputs


def with_series(case: Case, known: Mapping[Path, Series]) -> Case | None:
    """None if its series is of no use, which is complained of."""
    saved = [case.mask, *(one.paths[0] for one in case.sources if not one.network), case.within]
    objects = [path for path in saved if isinstance(path, Path) and holds_dicom(path)]
    images = [path for one in case.sources if one.network for path in one.paths]
    images += [case.image] if objects and case.image else []
    if (
        not (images := [path for path in dict.fromkeys(images) if holds_dicom(path)])
        and not objects
    ):
        return case
    require_dicom_extra()
    from fedcrc.data.dicom.export import series_at
    from fedcrc.data.dicom.headers import Drawn, header

    try:
        drawn = [own for path in objects if isinstance(own := header(path), Drawn)]
        if len(drawn) < len(objects):
            other = min(set(objects) - {one.path for one in drawn})
            raise FedcrcError(f"{other} is DICOM, but neither an RTSTRUCT nor a SEG.")
        series = tuple(known.get(path) or series_at(path, drawn) for path in images)
    except FedcrcError as error:
        complain(*error.args)
        return None
    patients = [*(one.patient for one in series), *(one.patient for one in drawn)]
    if case.mask and not (case.patient or patients[0] or case.inputs.patients):
        complain(
            f"{case} names no patient, so one patient's scans could count as several. List the "
            "files with data=manifest and a patient column; or, if each case is a different "
            "patient, add data.patients=cases."
        )
    sources = tuple(replace(source, series=series) for source in case.sources)
    return replace(case, sources=sources, patient=case.patient or patients[0])
