"""Knows a site's patients whichever structure is asked about. Their cases' digests differ by it."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedcrc.data import formats
from fedcrc.data.case import Case
from fedcrc.data.rows import recall, remember
from fedcrc.data.site_cases import SiteCases
from fedcrc.parallel import threaded
from fedcrc.storage import digest, file_digest

Keyed = list[tuple[str, tuple[str, ...]]]  # each patient's key, and the names of their cases


def keyed_patients(structures: Iterable[SiteCases]) -> Keyed:
    """All who are behind any structure's means, in the keys' order. Ledgers keep those for good."""
    cases = {case.name: case for site in structures for case in site.originals}
    keys = dict(zip(cases, threaded(_case_key, [*cases.values()]), strict=True))
    patients = defaultdict(list)
    for name, case in cases.items():
        patients[case.patient or (name,)].append(name)
    return sorted((digest(sorted(keys[n] for n in own)), tuple(own)) for own in patients.values())


def _case_key(case: Case) -> str:
    """The sizes of all that its mask holds. Where each structure has a file: its place and name.

    In DICOM, the patient and the series say who it is.
    """
    assert isinstance(case.mask, Path)
    if formats.holds_dicom(case.mask):
        return digest(case.patient, [one.uid for one in case.series])
    if case.own_mask:
        return digest(str(case.mask.parents[1]), case.name)
    if not (about := recall(entry := f"whole mask {file_digest(case.mask)}")[0]):
        array = formats.read(case.mask).volume.array
        sizes = np.unique(array[array != 0], return_counts=True)[1]
        remember(entry, about := {"key": digest(array.size, sorted(sizes.tolist()))}, {})
    return str(about["key"])
