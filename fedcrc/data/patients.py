"""Finds out whether cases that are counted separately belong to one patient, or the reverse."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fedcrc.data.case import Case
from fedcrc.data.settings import Files
from fedcrc.errors import complain, listed

_SCAN_WORDS = (
    "scan|ses|session|visit|timepoint|tp|frame|slice|study|series|exam|fu|fraction|fx|phase|view"
    "|week|day"
)
_NAME_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"((?:.*[-_. ])?(?:patient|pat|pt|p|subject|subj|sub|video|vid)[-_ ]?\d+)[-_. ].+",
        rf"(.*?\d)[-_. ]?(?:{_SCAN_WORDS})[-_ ]?\d.*",
        r"(.*?\d)[-_. ](?:baseline|follow[-_]?up|(?:pre|mid|post)(?:[-_]?(?:op|rt))?)(?![a-z]).*",
        r"(BraTS-[a-z]+-\d{5})-\d{3}",  # from 2023 on, the last number is the time point
    )
]
_MIN_ANONYMIZED_CASE_COUNT = 5
# Trials number subjects as SITE-SUBJECT, so a few such prefixes are not patients.
_TRIAL_SUBJECT_ID = re.compile(r"(?i).*(?:patient|subject)-(\d+)-\d+")
_MAX_TRIAL_SITE_COUNT = 2


def parse_patient(case_name: str) -> str | None:
    """Return "patient3" for "patient3_scan2", and None for a name without such a prefix."""
    matches = (pattern.fullmatch(case_name) for pattern in _NAME_PATTERNS)
    return next((match[1].casefold() for match in matches if match), None)


def assign_patients(cases: Sequence[Case], site: str, data: Files, has_column: bool) -> list[Case]:
    """Return the cases with the patients that `data.patients` implies, and report doubts.

    Args:
        cases: One site's cases, with any patient from a manifest or a DICOM header.
        site: The site's name.
        data: The data settings.
        has_column: Whether a manifest's column names the patients.
    """
    if has_column:
        if data.patients:
            complain(f"data.patients has no effect at {site}, which has a patient column. Drop it.")
    elif data.patients:
        by_name = data.patients == "names"
        return [replace(c, patient=parse_patient(c.name) if by_name else None) for c in cases]
    elif any(case.patient for case in cases):
        _validate_patient_ids(cases, site)
    elif data.columns.patient is None:
        _validate_case_names(cases, site)
    return list(cases)


def _validate_patient_ids(cases: Sequence[Case], site: str) -> None:
    if len(cases) >= _MIN_ANONYMIZED_CASE_COUNT and len({case.patient for case in cases}) == 1:
        complain(
            f"All {len(cases)} cases at {site} have the same PatientID, as after some anonymisers, "
            "so they would count as one patient. If each is a different patient, add "
            "data.patients=cases. Otherwise name the patients in a manifest."
        )


def _validate_case_names(cases: Sequence[Case], site: str) -> None:
    names_by_patient = defaultdict(list)
    for case in cases:
        if patient := parse_patient(case.name):
            names_by_patient[patient].append(case.name)
    groups = [names for names in names_by_patient.values() if len(names) > 1]
    matches = (_TRIAL_SUBJECT_ID.fullmatch(names[0]) for names in groups)
    if len({match[1] for match in matches if match}) <= _MAX_TRIAL_SITE_COUNT:
        groups = [names for names in groups if not all(map(_TRIAL_SUBJECT_ID.fullmatch, names))]
    if groups:
        complain(
            f"At {site}, {listed(groups[0], 3)} look like cases of one patient. Counting them as "
            "several patients would overstate the guarantee. To group cases by that prefix, add "
            "data.patients=names. If each case is a different patient, add data.patients=cases."
        )
