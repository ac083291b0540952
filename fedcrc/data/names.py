"""Lists a folder's files and works out which case each belongs to."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from fedcrc.data.formats import ending_of, stem_of
from fedcrc.data.masks import label_key
from fedcrc.errors import FedcrcError, complain, likewise, listed
from fedcrc.storage import digest

Named = list[tuple[str, Path]]  # files, each under a name that starts with its case

MOST_FILES = 1_000_000
_ROLES = "seg|segmentation|masks?|labels?|gt|preds?|predictions?|probs?|probabilities|logits|trans"
_ROLE = re.compile(rf"(?<=.)[-_. ]({_ROLES})$", re.IGNORECASE)
_ROLES_AND_CHANNEL = re.compile(rf"(?<=.)([-_. ]({_ROLES})|_0000)+$", re.IGNORECASE)
_PAPERWORK = re.compile(
    r"(readme|license).*|.*\.(txt|md|json|csv|tsv|ya?ml|xlsx?|pdf|docx?|db|ini|log)", re.IGNORECASE
)
_OTHER_FORMATS = re.compile(
    r".*\.(mhd|nhdr|hdr|img|mgz|mgh|mnc|vtk|vti|gipl|dcm|mat|h5|hdf5|pth?|zarr|webp|jp2|p[bgp]m|exr)"
    r"(\.gz)?",
    re.IGNORECASE,
)


def case_name(stem: str) -> str:
    """A file's stem without a suffix such as `_seg`."""
    return _ROLE.sub("", stem)


def case_key(stem: str) -> str:
    """What the files of one case have in common. macOS spells accents in its own way."""
    return _ROLES_AND_CHANNEL.sub("", unicodedata.normalize("NFC", stem))


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, by name, without hidden and system entries."""
    try:
        with os.scandir(folder) as found:
            shown = [e for e in found if not e.name.startswith((".", "__MACOSX", "@eaDir"))]
    except OSError as error:
        raise FedcrcError(f"The folder {folder} cannot be read: {error.strerror}.") from None
    return sorted(shown, key=lambda entry: entry.name)


def files_under(root: Path) -> Iterator[Path]:
    pending, seen, count = [root], set(), 0
    while pending:
        if not (path := pending.pop()).is_dir():
            yield path
        elif (real := os.path.realpath(path)) not in seen:  # links may lead in a circle
            seen.add(real)
            pending += [path / entry.name for entry in reversed(entries(path))]
        if (count := count + 1) > MOST_FILES:
            raise FedcrcError(f"{root} holds over {MOST_FILES:,} files. Give a smaller folder.")


def folders_in(folder: Path) -> list[Path]:
    return [folder / entry.name for entry in entries(folder) if entry.is_dir()]


def named_in(folder: Path) -> Named:
    """The files in a format that fedcrc reads."""
    paths = (folder / entry.name for entry in entries(folder) if not entry.is_dir())
    return [(stem_of(path), path) for path in paths if ending_of(path)]


def holds_structures(folder: Path, structures: Collection[str]) -> bool:
    """Whether it is one case's, with a file for any of these."""
    return bool(structures) and any(label_key(stem) in structures for stem, _ in named_in(folder))


def cases_in(folder: Path, structures: Collection[str] = ()) -> tuple[Named, Named]:
    """The cases' files; and what else lies there but paperwork, each under its `case_key`.

    A subfolder with one file that is named for it is a case, as MONAI writes them. Folders
    that are for `structures`, or that have a file for each, are listed as they are.
    """
    files, unread = named_in(folder), []
    stems = {stem for stem, _ in files}
    apart = bool(structures) and any(holds_structures(f, structures) for f in folders_in(folder))
    for entry in entries(folder):
        path = folder / entry.name
        if entry.is_dir() and (apart or label_key(entry.name) in structures):
            files.append((entry.name, path))
        elif entry.is_dir():
            inside = [file for _, file in named_in(path)]
            if len(inside) == 1 and inside[0].name.startswith(entry.name):
                files.append((entry.name, inside[0]))
            else:
                unread.append((case_key(entry.name), path))
        elif not (ending_of(path) or is_paperwork(entry.name)):
            is_nnunets = path.suffix == ".pkl" and path.stem in stems
            if not is_nnunets:
                unread.append((case_key(Path(entry.name.removesuffix(".gz")).stem), path))
    return files, unread


def holding_only(unread: Named) -> str:
    """Ends a sentence that says that a folder holds nothing to read."""
    return f", only {listed((path.name for _, path in unread), 3)}" if unread else ""


def is_paperwork(name: str) -> bool:
    """A numbered table may be a case, as `np.savetxt` writes one."""
    return bool(_PAPERWORK.fullmatch(name)) and not re.fullmatch(r".*\d.*\.(csv|tsv|txt)", name)


def is_other_format(path: Path) -> bool:
    """Whether its ending is that of images or arrays, in a format that is not read."""
    return bool(_OTHER_FORMATS.fullmatch(path.name))


def by_case(files: Iterable[tuple[str, Path]]) -> dict[str, Path | None]:
    """Each case's file, or None where there are several, which is a problem."""
    candidates = defaultdict(list)
    for stem, path in files:
        candidates[case_key(stem)].append(path)
    if doubled := [case for case, paths in candidates.items() if len(paths) > 1]:
        paths = candidates[doubled[0]]
        nnunets = any(path.suffix == ".npz" for path in paths)
        remedy = "Keep one; or, if nnU-Net wrote both, put its .pkl back" if nnunets else "Keep one"
        complain(
            f"Case {doubled[0]} has {len(paths)} candidates: {listed(map(str, paths))}. {remedy}."
            + likewise(doubled[1:])
        )
    return {case: paths[0] if len(paths) == 1 else None for case, paths in candidates.items()}


def of_modality(images: Named, modality: str) -> Named:
    """The images whose names end in `modality`, with that suffix taken off."""
    suffix = re.compile(rf"(.+)[-_. ]{re.escape(modality)}", re.IGNORECASE)
    return [(match[1], path) for stem, path in images if (match := suffix.fullmatch(stem))]


def spelling_key(name: str) -> tuple[str, ...]:
    """What is left of a name without case, width, accents, punctuation or a number's padding."""
    plain = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name)).casefold()
    plain = re.sub(r"^0*(\d+)(\.0+)?$", r"\1", plain.strip())
    # Punctuation between digits stays a gap, so that 1-11 is not 11-1.
    spaced = "".join(" " if unicodedata.category(c)[0] in "PZ" else c for c in plain)
    return tuple(re.sub(r"(?<!\d) +| +(?![ \d])", "", spaced).split())


def get_patient_key(patient: str) -> str:
    """Return an 18-bit hash, by which `evaluate` recognises a calibration patient's later scans.

    It is short so that it does not determine the ID: about 38 seven-digit IDs share each value.
    A collision only leaves out one more new patient, independently of that patient's loss.
    """
    return f"{int(digest(spelling_key(patient))[:5], 16) >> 2:05x}"


def check_spelling(place: object, what: str, names: Iterable[str]) -> None:
    """Report names that differ only as a slip or a spreadsheet makes them: 7, 007 and 7.0."""
    seen: dict[tuple[str, ...], str] = {}
    pairs = []
    for name in sorted(names):
        if re.search(r"[\x00-\x1f\u200b\ufeff]", name):
            complain(f"{place} has a hidden character in the {what} {name!r}. Retype it.")
        if (other := seen.setdefault(spelling_key(name), name)) != name:
            pairs.append(f"{other!r} and {name!r}")
    if pairs:
        complain(
            f"{place} has the {what}s {listed(pairs, 10)}. "
            "Spell them alike if they are one, or clearly apart if not."
        )
