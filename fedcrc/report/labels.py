"""Users' names as labels: visible whatever they hold, and no wider than their room."""

import unicodedata
from collections.abc import Sequence

FONT_SIZE = 8.0  # points
MOST_WIDTH = 1.9  # inches


def printable(text: str) -> str:
    """Control characters are spelled out: XML forbids some, and others reorder the line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def width(text: str) -> float:
    """Inches, on the safe side. It is an estimate, since the viewer chooses the font."""
    return sum(map(_ems, text)) * FONT_SIZE / 72


def shortened(text: str, room: float = MOST_WIDTH) -> str:
    """The middle goes, since names that are alike mostly differ at an end."""
    text = short = printable(text)
    keep = min(len(text) // 2, 80)
    while width(short) > room and keep:
        short, keep = f"{text[:keep]}…{text[-keep:]}", keep - 1
    return short


def fitted(names: Sequence[str], room: float = MOST_WIDTH) -> list[str]:
    """Short labels. If two would look the same, all are numbered in the order given."""
    short = [shortened(name, room) for name in names]
    if len(set(short)) < len(set(names)):
        return [f"{i}. {shortened(name, room - 0.25)}" for i, name in enumerate(names, 1)]
    return short


def _ems(character: str) -> float:
    if character in "fijlrt .,:;'()-":
        return 0.4
    if character in "MWmw@%&…":
        return 1.0
    if character.isascii():
        return 0.64 if character.islower() or character.isdigit() else 0.8
    if unicodedata.east_asian_width(character) in "WF":
        return 1.05
    return 0.7 if character.islower() else 0.95
