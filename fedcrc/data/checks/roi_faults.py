"""Finds DICOM references that take in a prediction or lack slices, and mixed model versions."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from fedcrc.core.case import ALL, Held, Labels
from fedcrc.data.checks.census import Census, Fault, format_list_setting
from fedcrc.data.masks import is_number, label_key
from fedcrc.errors import listed

_MAX_LISTED_CASE_COUNT = 20
_COPY_DICE = 0.98  # a planning system may resample contours on import


def find_roi_faults(census: Census, is_calibrated: bool) -> list[Fault]:
    """Return the faults of a site's DICOM files. `is_calibrated` is true for new cases."""
    checker = _RoiChecker(census)
    faults = [*checker.find_ambiguous_aliases()] or [*checker.find_imported_predictions()]
    faults += checker.find_skipped_slices()
    return faults if is_calibrated else [*faults, *checker.find_mixed_origins()]


def _format_cases(key: str, cases: Collection[str]) -> str:
    return format_list_setting(key, cases if len(cases) <= _MAX_LISTED_CASE_COUNT else ["..."])


def _count_distinct(names: Collection[str]) -> int:
    return len(set(map(label_key, names)))


class _RoiChecker:
    def __init__(self, census: Census) -> None:
        self._census, inputs = census, census.inputs
        self._prefix = f"structures.{inputs.structure}" if inputs.structure else "data"
        self._references = {
            name: metadata for name, metadata in census.masks.items() if metadata.selected_rois
        }
        self._predictions = [
            {name: facts.held for name, facts in census.maps(model).items() if facts.held.dicom}
            for model in range(len(inputs.models))
        ]

    def find_ambiguous_aliases(self) -> Iterator[Fault]:
        """Two aliases in one file may be two parts, or a reference beside a prediction."""
        inputs = self._census.inputs
        # Without a reference a union only enlarges the prediction set, which is safe.
        labelled = {name for name, facts in self._census.cases.items() if facts.share}
        roles: list[tuple[str, Mapping[str, Held], Labels]] = [
            ("reference", self._references, inputs.listed),
            *(("prediction", files, inputs.predicted) for files in self._predictions),
        ]
        for role, files, labels in roles:
            if inputs.union or not labels or all(map(is_number, labels)):
                continue
            cases = [
                n for n in files if n in labelled and _count_distinct(files[n].selected_rois) > 1
            ]
            if cases:
                yield self._create_fault(
                    cases,
                    f"the {role} file has several of the listed ROIs "
                    f"({listed(files[cases[0]].selected_rois)})",
                    f"List the clinician's names in {self._prefix}.labels and the model's in "
                    f"{self._prefix}.prediction_labels. If they are parts of one structure, add "
                    f"{self._prefix}.union=true.",
                )

    def find_imported_predictions(self) -> Iterator[Fault]:
        if cases := self._drop_reviewed([*filter(self._joins_automatic_roi, self._references)]):
            automatic_rois = listed(self._references[cases[0]].automatic_rois)
            problem = f"the reference joins manual ROIs with the automatic {automatic_rois}"
            yield self._create_import_fault(cases, problem)
            return
        for is_faulty, problem in (
            (
                self._has_swapped_names,
                "the reference is marked as automatic, and the prediction not",
            ),
            (self._joins_prediction, "one of the reference's ROIs equals the prediction"),
        ):
            if cases := self._drop_reviewed([*filter(is_faulty, self._references)]):
                yield self._create_import_fault(cases, problem)
                return
        cases_by_roi = defaultdict(list)
        for name, metadata in self._references.items():
            for roi in metadata.selected_rois:
                cases_by_roi[label_key(roi)].append(name)
        model_rois = {
            label_key(roi): roi
            for files in self._predictions
            for metadata in files.values()
            for roi in metadata.selected_rois
        }
        # An alias that references use only for the model's own contour is the model's name.
        for key in sorted(model_rois.keys() & cases_by_roi.keys()):
            others = self._references.keys() - set(cases_by_roi[key])
            is_imported = all(map(self._is_model_contour, cases_by_roi[key]))
            has_manual_alias = not all(map(self._is_model_contour, others))
            if (
                is_imported
                and has_manual_alias
                and (cases := self._drop_reviewed(cases_by_roi[key]))
            ):
                problem = f"the reference is the model's ROI {model_rois[key]}"
                yield self._create_import_fault(cases, problem)

    def find_skipped_slices(self) -> Iterator[Fault]:
        sparse_cases = [
            name for name, metadata in self._references.items() if metadata.skips_slices
        ]
        if cases := self._drop_reviewed(sparse_cases):
            yield self._create_fault(
                cases,
                "the reference has empty slices between contours that lie above each other",
                "Interpolate the contours, and export them again. If those are separate lesions, "
                f"add {_format_cases('data.reviewed', cases)}.",
            )

    def find_mixed_origins(self) -> Iterator[Fault]:
        """`apply` accepts every origin that was calibrated, so a rare one must not slip in."""
        for files in self._predictions:
            is_declared = bool(self._census.inputs.versions)
            cases_by_origin = defaultdict(list)
            for name, metadata in files.items():
                is_hidden = is_declared or metadata.is_imported
                cases_by_origin[metadata.modality if is_hidden else metadata.origin].append(name)
            if len(cases_by_origin) < 2:
                continue
            groups = sorted(cases_by_origin.items(), key=lambda item: -len(item[1]))
            cases = [name for _, names in groups[1:] for name in names]
            if is_declared and not self._drop_reviewed(cases):
                continue
            counts = "; ".join(f"{origin}: {len(names)} case(s)" for origin, names in groups)
            remedy = (
                f"to calibrate on that mix, add {_format_cases('data.reviewed', cases)}"
                if is_declared
                else "if one model version made them all, declare it with data.model_version"
            )
            text = (
                f"The predictions at {self._census.place} differ in software version or kind "
                f"({counts}), and a calibration holds for one. Add "
                f"{_format_cases('data.exclude', cases)}; or, {remedy}."
            )
            yield Fault(self._census.place, text, text)

    def _joins_automatic_roi(self, case: str) -> bool:
        reference = self._references[case]
        return 0 < len(reference.automatic_rois) < len(reference.selected_rois)

    def _has_swapped_names(self, case: str) -> bool:
        predictions = (facts.held for facts in self._census.cases[case].maps)
        is_manual = any(
            metadata.is_imported and metadata.selected_rois and not metadata.automatic_rois
            for metadata in predictions
        )
        return is_manual and bool(self._references[case].automatic_rois)

    def _joins_prediction(self, case: str) -> bool:
        """Return whether the reference contains the prediction, and has an ROI of its size."""
        facts = self._census.cases[case]
        for prediction in facts.maps:
            intersection = (prediction.dice or 0) * (prediction.covered + facts.share) / 2
            if intersection > _COPY_DICE * prediction.covered and any(
                math.isclose(fraction, prediction.covered, rel_tol=1 - _COPY_DICE)
                for fraction in facts.held.roi_fractions
            ):
                return True
        return False

    def _is_model_contour(self, case: str) -> bool:
        dices = (facts.dice or 0 for facts in self._census.cases[case].maps)
        return bool(self._references[case].automatic_rois) or max(dices) >= _COPY_DICE

    def _drop_reviewed(self, cases: Collection[str]) -> list[str]:
        reviewed = self._census.data.reviewed or ()
        return [] if reviewed == ALL else [name for name in cases if name not in reviewed]

    def _create_import_fault(self, cases: list[str], problem: str) -> Fault:
        return self._create_fault(
            cases,
            problem,
            f"List the model's names in {self._prefix}.prediction_labels, and not in "
            f"{self._prefix}.labels. If a person has corrected those contours, add "
            f"{_format_cases('data.reviewed', cases)}.",
        )

    def _create_fault(self, cases: list[str], problem: str, remedy: str) -> Fault:
        place = self._census.place
        text = f"In {len(cases)} case(s) at {place}, {problem}: {listed(cases, 10)}. {remedy}"
        return Fault(place, text, text)
