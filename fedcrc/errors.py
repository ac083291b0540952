"""Errors that are written for the user, and name settings as that user gives them."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from functools import wraps
from importlib.util import find_spec

_noted: ContextVar[list[str]] = ContextVar("noted")


class FedcrcError(ValueError):
    """Something that the user can fix. The message gives the cause and the remedy.

    Attributes:
        args: One message for each problem that was found.

    Raises:
        Nothing of its own.

    Example:
        >>> try:
        ...     fedcrc.LttEnsemble(delta=10)
        ... except fedcrc.FedcrcError as error:
        ...     print(error)
        delta=10 is not valid: it should be less than 1.
    """

    def __str__(self) -> str:
        more = [f"... and {len(self.args) - 10} more. `fedcrc check` lists them all."]
        return "\n".join([*self.args[:10], *(more if self.args[10:] else [])])


def complain(*problems: str) -> None:
    """Within `gathering`, note problems and go on, so that the user hears of all in one go."""
    with gathering() as noted:
        noted += problems


@contextmanager
def gathering() -> Iterator[list[str]]:
    """Yields the problems so far. The outermost block raises those that are left at its end."""
    if (problems := _noted.get(None)) is not None:
        yield problems
        return
    token = _noted.set(problems := [])
    try:
        yield problems
    except FedcrcError as error:
        problems += error.args
    finally:
        _noted.reset(token)
    if problems:
        raise FedcrcError(*dict.fromkeys(problems))


@contextmanager
def naming(subject: object) -> Iterator[None]:
    """Puts the subject before the message of an error that does not know it."""
    try:
        yield
    except FedcrcError as error:
        raise FedcrcError(f"{subject}: {error}") from None


@contextmanager
def reading_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FedcrcError(f"{error.filename} cannot be read: {error.strerror}.") from None


def require_extra(extra: str, what: str, *modules: str, otherwise: str = "") -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise FedcrcError(
            f"{what} needs {' and '.join(missing)}. In the fedcrc checkout, run: "
            f'pip install ".[{extra}]"{otherwise}'
        )


def stop_at_problems() -> None:
    """Within `gathering`: what follows would only report the same mistakes in other words."""
    if problems := _noted.get():
        raise FedcrcError(*problems)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known name, or else lists them."""
    names = sorted(known)
    if close := get_close_matches(name, names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {listed(names)}."


def likewise(names: Sequence[str]) -> str:
    """The sentence that lets one message stand for others with the same cause, if there are any."""
    return f" The same goes for {len(names)} more: {listed(names, 20)}." if names else ""


def listed(names: Iterable[str], most: int = 30) -> str:
    """Names with commas between them, cut short where there are very many."""
    every = list(names)
    more = f" and {len(every) - most} more" if len(every) > most else ""
    return ", ".join(every[:most]) + more


_SETTING = re.compile(
    r"(?<![^\s(])(?P<quote>')?"
    r"(?P<key>(?:data|strategy|engine|sets|grid|loss|structures|partition)(?:\.\w+)+"
    r"|(?:data|strategy|engine|sets|new_site|saved_maps|format|images|site|loss|structures?)(?==))"
    r"(?:=(?P<value>(?(quote)[^']*|(?:\[[^\]]*\]|'[^']*'|\S*[^\s.,;:)]))))?(?(quote)')"
)
SETTING_CLASSES: list[type] = []  # dataclasses whose fields a message may name
_LITERALS = {"true": "True", "false": "False", "null": "None", "...": "..."}
_entered: ContextVar[bool] = ContextVar("entered", default=False)


@contextmanager
def door(spelling: Callable[[str], str] = str) -> Iterator[Callable[[str], str]]:
    """Spells errors for the user, who came in by the outermost door, and yields that spelling."""
    spell = str if _entered.get() else spelling
    token = _entered.set(True)
    try:
        yield spell
    except FedcrcError as error:
        error.args = tuple(map(spell, error.args))
        raise
    finally:
        _entered.reset(token)


def public[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Marks what Python's users call."""

    @wraps(function)  # `door` as a decorator could not be pickled, as Flower does with a ClientApp
    def called(*arguments: P.args, **keywords: P.kwargs) -> T:
        with door(in_python):
            return function(*arguments, **keywords)

    return called


def in_python(text: str) -> str:
    """Turn `data.labels=all` into `labels="all"`, `sets.unit=mm` into `sets=Sets(unit="mm")`."""
    text = text.replace("data=folders data.root=", "data.root=")
    text = re.sub(r"`fedcrc (check|calibrate|evaluate|simulate|sweep|plan)`", r"`fedcrc.\1`", text)
    return _SETTING.sub(_argument, text)


def _argument(found: re.Match[str]) -> str:
    group, *keys = ("data.kind" if found["key"] == "data" else found["key"]).split(".")
    if group in ("loss", "structures"):  # in Python, these are dicts
        keys = [group, *keys]
    if found["value"] is None:
        is_unknown_key = found.string.startswith(" is not a known setting", found.end())
        # Otherwise it may be a file's name, such as data.json.
        is_setting = is_unknown_key or any(keys[0] in _get_fields(cls) for cls in SETTING_CLASSES)
        return ".".join(keys) if is_setting else found[0]
    name, *inner = keys or [group]
    value = _literal(found["value"].strip("'"))
    for key in reversed(inner):
        value = f'{{"{key}": {value}}}'
    is_class = keys and group in ("engine", "sets", "grid", "partition")
    return f"{group}={group.title()}({name}={value})" if is_class else f"{name}={value}"


def _get_fields(cls: type) -> Collection[str]:
    return getattr(cls, "__dataclass_fields__", ())


def _literal(text: str) -> str:
    if text.startswith("["):
        items = (item.strip(" '") for item in text[1:-1].split(","))
        return f"[{', '.join(map(_literal, items))}]"
    is_number = re.fullmatch(r"-?(0|[1-9]\d*)(\.\d*[1-9])?|", text)
    return _LITERALS.get(text) or (text if is_number else json.dumps(text, ensure_ascii=False))
