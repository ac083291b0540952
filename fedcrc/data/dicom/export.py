"""A folder of DICOM files as they were exported: its series, and what is drawn on each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from fedcrc.data.dicom import remove_dicom_suffix
from fedcrc.data.dicom.headers import Drawn, Slice, header, headers_under
from fedcrc.data.dicom.series import Series
from fedcrc.data.exclusion import CaseFilter
from fedcrc.data.masks import label_key
from fedcrc.data.names import case_key
from fedcrc.data.settings import Files
from fedcrc.errors import FedcrcError, complain, likewise, listed

_LONGEST_NAME = 120
_TEXT = "a part of its path, label, description or maker"


@dataclass(frozen=True)
class Scan:
    """One series, which may yet turn out to be no even grid."""

    name: str  # from its files' path, and never from a header
    slices: Sequence[Slice]
    objects: list[Drawn]

    def series(self, path: Path | None = None) -> Series:
        return Series.of(self.slices, path or self.slices[0].path)


def scans_under(
    *roots: Path, case_filter: CaseFilter | None = None
) -> tuple[list[Scan], list[Drawn]]:
    """Each series with its objects, and the objects whose series is not there.

    `case_filter` drops series by their case name, and unusable files by their path.
    """
    keep_case = (case_filter or CaseFilter(None)).keep_case

    def keep_file(path: Path) -> bool:
        parts = _get_name_parts(path, roots)
        return all(keep_case("-".join(parts[: depth + 1])) for depth in range(len(parts)))

    found = {one.path: one for root in roots for one in headers_under(root, keep_file)}.values()
    by_uid: dict[str, dict[object, Slice]] = defaultdict(dict)
    for one in found:
        if isinstance(one, Slice):
            by_uid[one.series].setdefault((one.instance, one.plane), one)
    slices = [list(own.values()) for own in by_uid.values()]
    names = _names([own[0].path for own in slices], roots)
    scans = {own[0].series: Scan(name, own, []) for name, own in zip(names, slices, strict=True)}
    by_frame = defaultdict(list)
    strays: list[Drawn] = []
    for scan in scans.values():
        by_frame[scan.slices[0].frame].append(scan)
    for one in found:
        if isinstance(one, Drawn):
            # A frame of reference may hold other series too, so it counts only for want of a UID.
            own = (
                [scans[uid] for uid in one.series & scans.keys()]
                if one.series
                else by_frame[one.frame]
            )
            if len(one.series) > 1 and one.source_instances:
                own = [s for s in own if one.source_instances & {i.instance for i in s.slices}]
            own = [scan for scan in own if scan.slices[0].frame == one.frame] or own
            (own[0].objects if len(own) == 1 else strays).append(one)
    kept_scans = [scan for scan in scans.values() if keep_case(scan.name)]
    return kept_scans, [one for one in strays if keep_file(one.path)]


def _get_name_parts(path: Path, roots: Sequence[Path]) -> tuple[str, ...]:
    """Return the components of `path` below its root, without a DICOM suffix."""
    root = next(root for root in roots if path.is_relative_to(root))
    return (*path.relative_to(root).parts[:-1], remove_dicom_suffix(path.name))


def _names(firsts: Sequence[Path], roots: Sequence[Path]) -> list[str]:
    """For each series, as much of the path to its first file as tells it from the others."""

    def parts(path: Path) -> tuple[str, ...]:
        name_parts = _get_name_parts(path, roots)
        return name_parts if name_parts[1:] or firsts[1:] else (path.parent.name,)

    every = list(map(parts, firsts))
    shared = Counter(own[:depth] for own in every for depth in range(1, len(own) + 1))
    unique = (
        next((own[:d] for d in range(1, len(own)) if shared[own[:d]] == 1), own) for own in every
    )
    names = ["-".join(own)[:_LONGEST_NAME] for own in unique]
    keys = Counter(case_key(name).casefold() for name in names)
    return [n if keys[case_key(n).casefold()] == 1 else f"{n}-{i}" for i, n in enumerate(names, 1)]


def series_at(path: Path, objects: Iterable[Drawn] = ()) -> Series:
    """The series in this folder, or that of this slice. Of several, that of the `objects`."""
    scans = scans_under(path if path.is_dir() else path.parent)[0]
    own = None if path.is_dir() else header(path)
    wanted = (
        {own.series} if isinstance(own, Slice) else {uid for one in objects for uid in one.series}
    )
    if len(scans) > 1 or not path.is_dir():
        scans = [scan for scan in scans if scan.slices[0].series in wanted] or (
            scans if path.is_dir() else []
        )
    if len(scans) != 1:
        raise FedcrcError(
            f"{path} holds {len(scans)} series of CT, MR or PET slices. Give a folder with one, or "
            "one of its slices."
        )
    return scans[0].series(path)


@dataclass(frozen=True)
class Roles:
    """Tells which of a series' objects is the truth, and which the prediction."""

    root: Path
    names: Collection[str]  # of the structure, as keys
    truth: Sequence[str] = ()  # texts that the user has given for each
    prediction: Sequence[str] = ()
    prediction_names: Collection[str] = ()  # of the structure in predictions, as keys

    @classmethod
    def from_settings(cls, root: Path, data: Files) -> Roles:
        texts = data.truth or (), data.prediction or ()
        return cls(root, data.names_in_files, *texts, data.names_in_predictions)

    @property
    def has_separate_names(self) -> bool:
        """Whether one file can hold both the reference and the prediction."""
        names = set(self.names)
        return bool(names and self.prediction_names) and names.isdisjoint(self.prediction_names)

    def predictions(self, scan: Scan) -> list[Drawn]:
        if self.prediction:
            candidates = [item for item in scan.objects if self._has(item, self.prediction)]
            return _select_by_names(candidates, self.prediction_names)
        objects = [item for item in scan.objects if not item.is_ours]
        marked = [
            item for item in objects if item.is_prediction and not self._has(item, self.truth)
        ]
        if self.has_separate_names and not _filter_by_names(marked, self.prediction_names):
            marked = _prefer_approved(_filter_by_names(objects, self.prediction_names)) or marked
        return _select_by_names(marked, self.prediction_names)

    def find_predictions(self, scans: Sequence[Scan]) -> dict[str, list[Drawn]]:
        """Return each scan's candidates.

        Where the model's ROIs are in the clinicians' files, a file without one is still the
        prediction's file: the model may have found nothing, and that miss must count.
        """
        candidates = {scan.name: self.predictions(scan) for scan in scans}
        if self.prediction or not self.has_separate_names:
            return candidates
        references = {scan.name: self.truths(scan) for scan in scans}
        if all(set(objects) <= set(references[name]) for name, objects in candidates.items()):
            return {name: objects or references[name][:1] for name, objects in candidates.items()}
        return candidates

    def truths(self, scan: Scan) -> list[Drawn]:
        objects = [item for item in scan.objects if not item.is_ours]
        others = [item for item in objects if not self._has(item, self.prediction)]
        if self.has_separate_names and not _filter_by_names(others, self.names):
            others = _filter_by_names(objects, self.names) or others
        named = [item for item in others if self._has(item, self.truth)]
        unmarked = [
            item for item in others if not item.is_prediction and item.approval != "REJECTED"
        ]
        return _prefer_approved(_select_by_names(named or unmarked, self.names))

    def find_matched_texts(self, scans: Sequence[Scan]) -> set[str]:
        """Return the entries of `truth` and `prediction` that some object has."""
        objects = [item for scan in scans for item in scan.objects]
        texts = (*self.truth, *self.prediction)
        return {text for text in texts if any(self._has(item, [text]) for item in objects)}

    def require_clear(self, scans: Sequence[Scan], truths: Collection[Drawn]) -> None:
        """A corrected copy can still be marked as automatic, and a model's file may not be."""
        objects = [one for scan in scans for one in scan.objects if not one.is_ours]
        others = [one for one in objects if self.prediction and not self._has(one, self.prediction)]
        if others and not truths:
            complain(
                f"{_shown(others[0])} is marked as automatic or rejected. If it is the truth, say "
                f"so with data.truth=TEXT: {_TEXT}."
            )
        elif unsure := [
            one
            for one in truths
            if not (one.by_a_person or self.prediction or self._has(one, self.truth))
        ]:
            complain(
                f"{_shown(unsure[0])} does not say that a person made or approved it. Say which is "
                f"the truth with data.truth=TEXT, or the model's with data.prediction=TEXT: "
                f"{_TEXT}." + likewise([str(one.path) for one in unsure[1:]])
            )

    def _has(self, one: Drawn, texts: Sequence[str]) -> bool:
        path = (
            one.path.relative_to(self.root)
            if self.root in one.path.parents
            else Path(one.path.name)
        )
        known = [title.casefold() for title in (path.as_posix(), *one.titles)]
        return any(text.casefold() in title for text in texts for title in known)


def validate_texts(root: Path, data: Files, matched_texts: Collection[str]) -> None:
    """Report each entry of `data.truth` and `data.prediction` that matched no file."""
    for key, texts in (("truth", data.truth), ("prediction", data.prediction)):
        if unmatched := [text for text in texts or () if text not in matched_texts]:
            complain(f"No file in {root} has {listed(unmatched)}. In data.{key}, give {_TEXT}.")


def _filter_by_names(objects: list[Drawn], names: Collection[str]) -> list[Drawn]:
    return [item for item in objects if not set(map(label_key, item.names)).isdisjoint(names)]


def _select_by_names(objects: list[Drawn], names: Collection[str]) -> list[Drawn]:
    """Return the objects with one of `names`. If none has it, any one shows that it is missing."""
    return _filter_by_names(objects, names) or objects[:1] if names else objects


def _prefer_approved(objects: list[Drawn]) -> list[Drawn]:
    """Drop drafts beside an approved object, unless that may be the model's unedited output."""
    approved = [item for item in objects if item.approval == "APPROVED"]
    return (
        approved if approved and all(item.ways != {"AUTOMATIC"} for item in approved) else objects
    )


def _shown(one: Drawn) -> str:
    return f"{one.path} ({listed(dict.fromkeys(one.titles))})"


def chosen_words(
    scans: Sequence[Scan], truths: Mapping[str, Drawn], predictions: Mapping[str, Drawn]
) -> Iterator[str]:
    """For `check`: which files were taken, and what is drawn in the others."""
    for role, own in (("truth", truths), ("prediction", predictions)):
        if own:
            yield f"A {role} there is {_shown(own[min(own)])}."
    used = {*truths.values(), *predictions.values()}
    rest = [one for scan in scans for one in scan.objects if not (one in used or one.is_ours)]
    if names := sorted({name for one in rest for name in one.names}):
        yield f"{len(rest)} other file(s) there are not used, and hold {listed(names, 30)}."


def one_each(candidates: dict[str, list[Drawn]], role: str) -> dict[str, Drawn]:
    """Each case's object. Where there are several, that is a question for the user."""
    if doubled := [case for case, own in candidates.items() if len(own) > 1]:
        shown = listed(map(_shown, candidates[doubled[0]]))
        other = (
            " If one is the model's, add data.prediction=TEXT for that." if role == "truth" else ""
        )
        complain(
            f"Case {doubled[0]} has {len(candidates[doubled[0]])} candidates for the {role}: "
            f"{shown}. Say which, with data.{role}=TEXT: a part of its path, label, description or "
            f"maker.{other}" + likewise(doubled[1:])
        )
    return {case: own[0] for case, own in candidates.items() if own}


def require_one_maker(predictions: Iterable[Drawn]) -> None:
    if len(makers := sorted({one.maker.strip() or "nobody named" for one in predictions})) > 1:
        complain(
            f"The predictions were made by {listed(makers)}, and a calibration is for one model. "
            f"Choose it, as {quote(f'data.prediction={makers[0]}')}."
        )


def usable(scans: Iterable[Scan], refuse: Callable[[str], None] = complain) -> dict[str, Series]:
    """By case, without those that are no even grid."""
    found = {}
    for scan in scans:
        try:
            found[scan.name] = scan.series()
        except FedcrcError as error:
            refuse(str(error))
    return found


def stray_words(strays: Sequence[Drawn]) -> str:
    if len(strays[0].series) > 1:
        return (
            f"{strays[0].path} refers to several series, and its contours do not lie on exactly "
            "one that was exported. Export it with one series."
            + likewise([str(one.path) for one in strays[1:]])
        )
    return (
        f"{strays[0].path} was drawn on a series that is not there, or does not say on which. "
        f"Export that series too.{likewise([str(one.path) for one in strays[1:]])}"
    )
