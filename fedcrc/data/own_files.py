"""A file for each structure: <case>/<structure>.*, <structure>/<case>.*, or a path with a gap."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fedcrc.core.case import Labels
from fedcrc.data.masks import label_key
from fedcrc.data.names import Named, case_key, cases_in, named_in
from fedcrc.data.settings import Focus
from fedcrc.data.structures import file_names

GAP = "{structure}"


@dataclass(frozen=True)
class OfStructure:
    files: Named
    own: dict[Path, str] = field(default_factory=dict)  # those that hold it alone, and their cases
    absent: set[str] = field(default_factory=set)  # cases that have only other structures' files
    strays: Sequence[Path] = ()  # of those files, any that may be it under another name


def of_structure(found: Named, focus: Focus, labels: Labels) -> OfStructure:
    """From what a layout found, folders included. A file of its own comes before a shared one."""
    if not focus.name:
        return OfStructure(found)
    names = file_names(focus.name, labels)
    shared: Named = []
    own: Named = []
    apart: list[str] = []
    folders: list[dict[str, Path]] = []  # each case's files, by name
    for stem, path in found:
        if GAP in str(path):
            apart.append(stem)
            own += [(stem, p) for p in [Path(str(path).replace(GAP, focus.name))] if p.is_file()]
        elif not path.is_dir():
            shared.append((stem, path))
        elif stem == path.name and label_key(stem) in focus.file_names:
            inside = cases_in(path)[0]
            apart += [case for case, _ in inside]
            own += inside if label_key(stem) in names else []
        else:
            apart.append(stem)
            inside = [(label_key(name), file) for name, file in named_in(path)]
            own += [(stem, file) for name, file in inside if name in names]
            folders.append(dict(inside))
    taken = {case_key(stem) for stem, _ in own}
    files = own + [(stem, path) for stem, path in shared if case_key(stem) not in taken]
    absent = set(map(case_key, apart)) - {case_key(stem) for stem, _ in files}
    return OfStructure(
        files, {path: stem for stem, path in own}, absent, _strays(folders, names, focus)
    )


def _strays(folders: list[dict[str, Path]], names: tuple[str, ...], focus: Focus) -> list[Path]:
    """Those of a name that never occurs beside the structure's, at a site that draws that."""
    beside = {name for files in folders if files.keys() & set(names) for name in files}
    others = beside.union(focus.file_names)
    return [
        path for files in folders for name, path in files.items() if beside and name not in others
    ]
