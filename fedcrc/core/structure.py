"""A structure's name, in folders and in words. A run that names none has one, called ""."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated

from pydantic import AfterValidator

from fedcrc.errors import FedcrcError, listed

MAX_STRUCTURES = 256
SEPARATELY = "Structures are calibrated separately: each promise holds alone, and not all at once."
_OWN_KEYS = re.compile(r"\bdata\.(labels|channels|within_labels|prediction_labels|union)\b")


def _usable(name: str) -> str:
    """It becomes a folder's name, and may have come from another machine."""
    if name and not re.fullmatch(r"\w([\w +-]{0,62}[\w+-])?", name):
        raise FedcrcError(
            f"{name!r:.80} cannot be a structure's name. Use up to 64 letters, digits, spaces, "
            "_, + or -."
        )
    return name


Name = Annotated[str, AfterValidator(_usable)]


def check_names(names: Collection[str]) -> None:
    """Of a run's structures."""
    if len(names) > MAX_STRUCTURES:
        raise FedcrcError(f"{len(names)} structures are past the limit of {MAX_STRUCTURES}.")
    distinct = {_usable(name).casefold().replace(" ", "_") for name in names}
    if "" in names or len(distinct) < len(names):
        raise FedcrcError(f"Give each structure a name of its own, not {listed(map(repr, names))}.")


def noun(structure: str) -> str:
    return f"the {structure.replace('_', ' ') or 'structure'}"


def about(structure: str, message: str) -> str:
    """A message of one structure among several. It names that structure's own settings."""
    return f"{structure}: " + _OWN_KEYS.sub(rf"structures.{structure}.\1", message)


def merged(messages: Mapping[str, Iterable[str]]) -> list[str]:
    """Each structure's messages. One that all of them share is said once, as it is, and last."""
    each = {name: list(own) for name, own in messages.items()}
    shared = set.intersection(*map(set, each.values())) if each else set()
    if len(each) > 1:
        shared = {text for text in shared if not _OWN_KEYS.search(text)}
    said = (text if text in shared else about(name, text) for name in each for text in each[name])
    return sorted(dict.fromkeys(said), key=lambda text: text in shared)


@contextmanager
def concerning(structure: str, every: Collection[str]) -> Iterator[None]:
    """Errors say which of several structures they are about."""
    try:
        yield
    except FedcrcError as error:
        if len(every) > 1:
            error.args = tuple(about(structure, text) for text in error.args)
        raise
