"""What a site's files hold, case by case, and its faults. It names cases, so it stays there."""

import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import NamedTuple

from fedcrc.core.case import ALL, Held, Inputs, Labels, Spacing
from fedcrc.core.doubt import hard_doubt
from fedcrc.core.kinds import Grading, Kind, Storage, spacing_ranges
from fedcrc.core.levels import FLOOR, Unit
from fedcrc.data.masks import is_number, label_key
from fedcrc.data.settings import Files
from fedcrc.errors import likewise
from fedcrc.storage import digest
from fedcrc.validation import Checked

_SATURATION = 0.9  # a map with a lower peak is faint
_CLEAR_BORDER = 0.35
_TYPICAL_FRACTION = 0.8


class Identity(NamedTuple):
    """Two digests of a case's voxels. Each is the same under any name, format or orientation."""

    digest: str  # exact; ledgers know a case by it
    mark: str  # "<mask>-<maps>", with the maps at float16's precision, so that copies have one


@dataclass(frozen=True)
class MapFacts(Checked):
    storage: Storage
    grading: Grading
    low: float
    high: float
    marked: float  # the share of the image at 0.05 or above
    unsure: float  # the share between 0.05 and 0.95
    covered: float  # the share at 0.5 or above
    like_labels: bool
    held: Held
    dice: float | None = None  # at 0.5; None without the structure
    fit: float | None = None  # the correlation with the mask; None where either is constant
    turned: float | None = None  # the best correlation if it may be mirrored or transposed
    sample: str = ""  # hexadecimal: 8-bit values at true voxels that the mask alone determines
    is_quantized: bool = False  # those values were multiples of 1/255 already
    border: float = 0  # the fraction of the image's border voxels at 0.5 or above
    # Where the peak is faint: of the voxels above half of it, the fraction within 5% of it.
    plateau: float = 0

    @property
    def origin(self) -> str:
        """No text of a header leaves a site."""
        return (
            digest(self.held.origin)[:12] if self.held.dicom and not self.held.is_imported else ""
        )


@dataclass(frozen=True)
class Facts(Checked):
    """One case."""

    axes: int
    spacing: Spacing
    maps: tuple[MapFacts, ...]
    share: float = 0  # of the image that is the structure
    held: Held = field(default_factory=Held)  # by the mask's file
    outside: float = 0  # the share of the true voxels beyond the body or organ mask
    soft_doubt: float | None = None  # None for hard masks
    size: tuple[int, int] = (0, 1)  # the voxels that the models mark together, and the image's

    def doubt(self, unit: Unit | None) -> float:
        """`unit` is that of the margins, on which all sites agree."""
        if self.soft_doubt is not None:
            return self.soft_doubt
        return hard_doubt(*self.size, self.axes, self.spacing if unit == "mm" else None)

    @property
    def voxel_ml(self) -> float | None:
        return math.prod(self.spacing) / 1000 if self.spacing and self.axes == 3 else None


@dataclass(frozen=True, eq=False)
class Census:
    place: str  # as in "the masks at ..."
    inputs: Inputs
    data: Files  # for what the user has settled of things that it would ask about
    cases: dict[str, Facts]  # by name: those that could be read
    copies: dict[str, str] = field(default_factory=dict)  # the case that each is a copy of
    titles: Mapping[str, str] = field(default_factory=dict)  # the labels' names

    def maps(self, model: int) -> dict[str, MapFacts]:
        return {name: facts.maps[model] for name, facts in self.cases.items()}

    @property
    def masks(self) -> dict[str, Held]:
        return {name: facts.held for name, facts in self.cases.items()}

    @cached_property
    def kind(self) -> Kind:
        every = list(map(self.kind_of, self.cases.values()))
        axes = map(sorted, zip(*(own.spacings for own in every if own.spacings), strict=False))
        usual = tuple((own[len(own) // 10][0], own[-1 - len(own) // 10][1]) for own in axes)
        shares = [max(own.marked for own in facts.maps) for facts in self.cases.values()]
        marked = math.ceil(50 * median(shares or [0])) / 50
        maps = [m for facts in self.cases.values() for m in facts.maps if m.high >= FLOOR]
        return replace(
            Kind.of_all(every),
            marked=marked,
            usual_spacings=usual,
            clear_border=_is_typical([m.border < _CLEAR_BORDER for m in maps]),
            saturated=_is_typical([m.high >= _SATURATION for m in maps]),
        )

    def kind_of(self, facts: Facts) -> Kind:
        predicted = (name for m in facts.maps if not m.held.segments for name in m.held.labels)
        return Kind(
            (2 if facts.axes == 2 else 3,),
            tuple(own.grading for own in facts.maps),
            tuple(own.storage for own in facts.maps if own.high),
            max(own.marked for own in facts.maps),
            spacing_ranges(facts.spacing),
            (),
            () if facts.held.segments else _unlisted(facts.held.labels, self.inputs.labels),
            _unlisted(predicted, self.inputs.predicted or self.inputs.labels),
            tuple(own.held.channels for own in facts.maps if own.held.channels),
            tuple(own.origin for own in facts.maps if own.origin),
        )

    def label_words(self, files: Iterable[Held]) -> list[str]:
        """Each label, with its name if it has one and the number of files that hold it."""
        found = Counter(label for held in files for label in held.labels)
        titles = {label: f' "{title}"' for label, title in self.titles.items()}
        return [f"{label}{titles.get(label, '')} (in {found[label]})" for label in in_order(found)]


def format_list_setting(key: str, values: Iterable[str]) -> str:
    """Return `key=[values]`, quoted for a shell."""
    return shlex.quote(f"{key}=[{','.join(values)}]")


def _is_typical(flags: Sequence[bool]) -> bool:
    return bool(flags) and sum(flags) >= _TYPICAL_FRACTION * len(flags)


def in_order(labels: Iterable[str]) -> list[str]:
    """Numbers by their value, then the rest."""
    return sorted(labels, key=lambda label: (int(label) if is_number(label) else math.inf, label))


def _unlisted(found: Iterable[str], listed: Labels) -> tuple[str, ...]:
    """Numbers and colours only: a segment's name is free text, which could name a patient."""
    if listed == ALL:
        return ()
    others = set(found) - set(map(label_key, listed or ()))
    return tuple(label for label in others if len(label) < 13 and _is_plain(label))


def _is_plain(label: str) -> bool:
    return is_number(label) or (len(label) == 7 and label.startswith("#"))


@dataclass(frozen=True)
class Fault:
    """A problem of one file or site. Those of one `kind` come from the same mistake."""

    subject: str
    text: str
    kind: Hashable

    @classmethod
    def of_files(cls, text: str, files: Sequence[Path]) -> Fault:
        """Messages are of one kind if they differ only in these files' names, and in numbers."""
        named = min(files, key=lambda file: (str(file) not in text, text.find(str(file))))
        kind = text
        for name in (*map(str, files), *(file.name for file in files)):
            kind = kind.replace(name, "")
        return cls(str(named), text, re.sub(r"\(.*?\)+|[-+]?\d[\d.,e+-]*", "", kind))


def one_each(faults: Iterable[Fault]) -> list[str]:
    """One message for each mistake, which names all that it applies to."""
    kinds: dict[Hashable, list[Fault]] = {}
    for fault in faults:
        kinds.setdefault(fault.kind, []).append(fault)
    messages = []
    for first, *rest in kinds.values():
        others = [fault.subject for fault in rest if fault.text != first.text]
        if all(Path(name).is_absolute() for name in (first.subject, *others)):
            folder = os.path.commonpath([Path(first.subject).parent, *others])
            others = [str(Path(name).relative_to(folder)) for name in others]
        messages.append(first.text + likewise(others))
    return messages
