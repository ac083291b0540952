"""`data.exclude`: drops cases before they are paired or decoded, so their faults stop nothing."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fedcrc.core.case import ALL
from fedcrc.data.dicom import remove_dicom_suffix
from fedcrc.data.formats import ending_of
from fedcrc.data.names import Named, case_key
from fedcrc.errors import complain, nearest


class CaseFilter:
    """Applies the entries of `data.exclude` to one site.

    Attributes:
        excluded: The keys of the cases that were dropped so far.
    """

    def __init__(self, entries: Sequence[str] | None, site: str = "") -> None:
        self._keys = {_get_entry_key(entry, site) for entry in entries or ()}
        self.excluded: set[str] = set()

    def keep_case(self, name: str) -> bool:
        """Return whether the case is used, and record it if it is not."""
        if is_excluded := bool(self._keys) and (key := case_key(name)) in self._keys:
            self.excluded.add(key)
        return not is_excluded

    def filter_names(self, names: Iterable[str]) -> set[str]:
        return set(filter(self.keep_case, names))

    def filter_files(self, files: Named) -> Named:
        return [(name, path) for name, path in files if self.keep_case(name)]


def _get_entry_key(entry: str, site: str) -> str:
    """Return the case key of `CASE`, of `SITE/CASE` at that site, or of a file's name or path."""
    name = remove_dicom_suffix(entry.removeprefix(f"{site}/")).replace("/", "-")
    return case_key(name.removesuffix(ending_of(Path(name))))


def validate_case_names(
    exclude: Sequence[str] | None,
    reviewed: Sequence[str] | None,
    case_names: Iterable[str],
    excluded_keys: Mapping[str, Iterable[str]],
) -> None:
    """Report each entry of `data.exclude` and `data.reviewed` that matches no case.

    Args:
        exclude, reviewed: The values of those settings.
        case_names: The names of all cases that are used.
        excluded_keys: By site, the keys of the cases that were dropped.
    """
    excluded = {site: set(keys) for site, keys in excluded_keys.items()}
    names = set(case_names).union(*excluded.values())
    unmatched_entries = {
        "exclude": [
            entry
            for entry in exclude or ()
            if not any(_get_entry_key(entry, site) in keys for site, keys in excluded.items())
        ],
        "reviewed": [entry for entry in reviewed or () if entry not in names and reviewed != ALL],
    }
    for setting, entries in unmatched_entries.items():
        for entry in entries:
            complain(f"{entry!r} in data.{setting} matches no case. {nearest(entry, names)}")
