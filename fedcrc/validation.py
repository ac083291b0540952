"""Turns loose values into typed, frozen dataclasses, or says which key is wrong."""

from contextvars import ContextVar
from dataclasses import fields
from functools import cache
from importlib import import_module
from typing import Any, cast

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from fedcrc.errors import SETTING_CLASSES, FedcrcError, public

_parsing: ContextVar[bool] = ContextVar("parsing", default=False)
# A dataclass may be given by its name alone: "margin" for {"name": "margin"}.
BY_NAME = BeforeValidator(lambda value: {"name": value} if isinstance(value, str) else value)
TRANSIENT = Field(exclude=True)  # a field that is never stored or sent


class Checked:
    """Base of the dataclasses that `parse` builds: no unknown keys, no NaN."""

    __pydantic_config__ = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        arbitrary_types_allowed=True,
    )

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        SETTING_CLASSES.append(cls)


class Options(Checked):
    """Base of the dataclasses that users make. They are checked however they were made."""

    @public
    def __post_init__(self: Any) -> None:
        given = {one.name: getattr(self, one.name) for one in fields(self) if one.init}
        if given and not _parsing.get():
            vars(self).update(vars(parse(type(self), given)))
        self._check_together()

    def _check_together(self) -> None:
        """Refuse fields that are valid, but not with each other."""


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def parse[T](kind: type[T], values: Any, prefix: str = "") -> T:
    """Build `kind` from plain values. `prefix` is where its keys stand in the config."""
    token = _parsing.set(True)
    try:
        return cast(T, _adapter(cast(type, kind)).validate_python(values))
    except ValidationError as error:
        first = error.errors()[0]
        if isinstance(cause := first.get("ctx", {}).get("error"), FedcrcError):
            raise cause from None
        # Members of a union appear in the location under their type's name.
        parts = [p for p in first["loc"] if isinstance(p, str) and p.isidentifier()]
        key = ".".join(filter(None, [prefix, *parts])) or kind.__name__
        if first["type"] == "missing":
            raise FedcrcError(f"{key} is required.") from None
        if first["type"] == "unexpected_keyword_argument":
            raise FedcrcError(f"{key} is not a known setting.") from None
        reason = first["msg"].replace("Input should", "it should")
        raise FedcrcError(f"{key}={str(first['input'])[:80]} is not valid: {reason}.") from None
    finally:
        _parsing.reset(token)


def plain(value: object) -> Any:
    """A dataclass as values that JSON can hold; `parse` reads them back."""
    return _adapter(cast(type, type(value))).dump_python(value, mode="json")


def imported(path: str, what: str) -> Any:
    """What a setting such as `my_rules.Worst` names."""
    module, _, name = path.rpartition(".")
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise FedcrcError(f"The {what} {path} cannot be imported: {error}.") from None
