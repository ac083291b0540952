"""Recognises a case that occurs twice, also where its prediction was quantized in between."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

import numpy as np

from fedcrc.core.table import mask_mark
from fedcrc.data.checks.census import MapFacts
from fedcrc.data.rows import Row

# Of the voxels with intermediate probabilities, the most that quantization moves across 0.5.
_MAX_CROSSING_FRACTION = 0.1


def find_copies[Key: Hashable](rows: Mapping[Key, Row]) -> dict[Key, Key]:
    """Map each copy's key to the key of the first case that it repeats."""
    first_by_mark: dict[str, Key] = {}
    originals_by_mask: dict[str, list[Key]] = defaultdict(list)
    copies = {}
    for key, row in rows.items():
        if (mark := row.identity.mark) not in first_by_mark:
            originals = originals_by_mask[mask_mark(mark)] if row.facts.share else []
            matches = (other for other in originals if _is_quantized_copy(row, rows[other]))
            first_by_mark[mark] = next(matches, key)
            if first_by_mark[mark] == key:
                originals.append(key)
        if first_by_mark[mark] != key:
            copies[key] = first_by_mark[mark]
    return copies


def _is_quantized_copy(row: Row, other: Row) -> bool:
    """Compare two cases with identical masks."""
    maps, other_maps = row.facts.maps, other.facts.maps
    return len(maps) == len(other_maps) and all(map(_is_same_map, maps, other_maps, strict=True))


def _is_same_map(facts: MapFacts, other: MapFacts) -> bool:
    """Return whether two maps of different precision agree to one 8-bit step, where sampled."""
    if (facts.storage, facts.is_quantized) == (other.storage, other.is_quantized):
        return False
    if not facts.grading == other.grading == "probabilities":
        return False
    if abs(facts.covered - other.covered) > _MAX_CROSSING_FRACTION * facts.unsure:
        return False
    samples = [np.frombuffer(bytes.fromhex(f.sample), np.uint8).astype(int) for f in (facts, other)]
    return bool(np.abs(samples[0] - samples[1]).max() <= 1)
