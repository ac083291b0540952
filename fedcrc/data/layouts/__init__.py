"""One file per way of arranging cases on disk. Each lists files; `finding` pairs them."""

from dataclasses import dataclass, field
from pathlib import Path

from fedcrc.data.dicom.series import Series
from fedcrc.data.names import Named

MASKS = "masks"


@dataclass(frozen=True)
class Listing:
    """A site's files, not yet paired."""

    name: str
    masks: Named
    maps: dict[str, Named]  # by model
    images: Named = field(default_factory=list)
    expected: tuple[str, ...] = ()  # cases that a table lists, whether or not they have files
    patients: dict[str, str] = field(default_factory=dict)  # by case
    groups: dict[str, str] = field(default_factory=dict)  # by case, for a partition
    notes: tuple[str, ...] = ()
    unread: dict[str, Named] = field(default_factory=dict)  # beside each model's, and MASKS
    within: Named = field(default_factory=list)  # body or organ masks
    undrawn: tuple[str, ...] = ()  # cases where a table says that the structure was not drawn
    series: dict[Path, Series] = field(default_factory=dict)  # of `images`, where already known
    excluded: frozenset[str] = frozenset()  # case keys that the layout dropped for `data.exclude`
