"""The command line, as Hydra overrides."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from fedcrc.errors import FedcrcError, nearest
from fedcrc.validation import parse

# Hydra's grammar would trip over spaces and brackets in these, or read 1e3 as a number.
_TEXT = re.compile(
    r"\+*(out|input|images|calibration|site|name|hydra\.(run|sweep)\.dir|new\.\w+|engine\.(folder|address)"
    r"|data\.(root|manifest|table|masks|predictions|partition|site|model|model_version|within)"
    r"|data\.columns\.(patient|site)|partition\.by"
    r"|data\.networks\.[^=]*\.(bundle|weights|exported|checksum))"
)
_NAMES = re.compile(r"\+*data\.(reviewed|exclude|background|truth|prediction)")
_COLOURS = re.compile(
    r"\+*(data|structures\.[^=.]+)\.(prediction_)?labels=[\[\]\w, ]*#[\[\]\w, #]*"
)
_SITE_NAMES = ("name", "site", "data.site")
_SWEEPABLE_TEXT = ("data.root", "data.manifest", "data.table", "data.model")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FedcrcError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


@dataclass(frozen=True)
class Arguments:
    overrides: list[Override]
    file: Path | None  # the user's own settings
    show: bool  # only print the settings
    folders: tuple[str, ...] = ()  # of the user's own groups, as Hydra's search path
    resolve: bool = False  # print them with their interpolations filled in


def split(words: list[str], *keys: str) -> tuple[dict[str, str], list[str]]:
    """These keys' values, which are plain text and no stored settings; and the other words."""
    pairs = [word.partition("=") for word in words]
    taken = {key: value for key, _, value in pairs if key in keys and value}
    return taken, ["".join(pair) for pair in pairs if not (pair[0] in keys and pair[2])]


def only_keys(words: list[str], *keys: str) -> dict[str, str]:
    taken, rest = split(words, *keys)
    if rest:
        hint = nearest(rest[0].partition("=")[0], keys)
        raise FedcrcError(f"{rest[0]} is not a KEY=VALUE setting of this command. {hint}")
    return taken


def read_arguments(command: str, words: list[str]) -> Arguments:
    parser = Parser(f"fedcrc {command}", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config", type=Path, action="append", default=[])
    parser.add_argument("--cfg", "-c", action="store_true")
    parser.add_argument("--resolve", action="store_true")
    parser.add_argument("--config-dir", "-cd", type=Path, action="append", default=[])
    if command == "sweep":
        parser.add_argument("-m", "--multirun", action="store_true")
    given = parser.parse_intermixed_args(_without_job(words))
    overrides = [parse_override(word, command == "sweep") for word in given.overrides]
    folders = []
    for folder in given.config_dir:
        if not (folder := folder.expanduser().absolute()).is_dir():
            raise FedcrcError(f"--config-dir {folder} is no folder.")
        folders.append(f"file://{folder}")
    for override in [one for one in overrides if one.key_or_group == "hydra.searchpath"]:
        folders += parse(list[str], override.value(), "hydra.searchpath")
        overrides.remove(override)
    for override in overrides:
        if command != "sweep" and override.is_sweep_override():
            raise FedcrcError(
                f"{override.input_line} gives several values. Write decimals with a point and "
                "lists as [a,b]; `fedcrc sweep` tries several values."
            )
    if len(given.config) > 1:
        raise FedcrcError("--config takes one file. Put all the settings in it.")
    return Arguments(
        overrides, next(iter(given.config), None), given.cfg, tuple(folders), given.resolve
    )


def _without_job(words: list[str]) -> list[str]:
    """`--cfg` may be written as Hydra's `--cfg job`."""
    words = ["--cfg" if word == "--cfg=job" else word for word in words]
    after = [i + 1 for i, word in enumerate(words[:-1]) if word in ("--cfg", "-c")]
    if other := [words[i] for i in after if words[i] in ("hydra", "all")]:
        raise FedcrcError(
            f"--cfg {other[0]} is not supported, since Hydra runs no job here. Use --cfg job."
        )
    return [word for i, word in enumerate(words) if not (i in after and word == "job")]


def parse_override(word: str, sweep: bool = True) -> Override:
    key, equals, value = word.partition("=")
    if not equals:
        raise FedcrcError(f"{word} is not a setting. Write KEY=VALUE, with no spaces around =.")
    if _TEXT.fullmatch(key) and value not in ("", "null") and value[0] not in "'\"":
        several = (
            sweep and key in _SWEEPABLE_TEXT and not Path(value).exists() and "${" not in value
        )
        parts = value.split(",") if several else [value]
        # What is there under that very name is no interpolation.
        literal = (key in _SITE_NAMES or "${" not in part or Path(part).exists() for part in parts)
        texts = map(_quoted, parts, literal, strict=True)
        word = f"{key}={','.join(texts)}"
    elif _COLOURS.fullmatch(word):
        word = re.sub(r"#\w+", lambda colour: _quoted(colour[0]), word)
    elif _NAMES.fullmatch(key) and value not in ("", "null") and not {"'", '"'} & set(value):
        names = value.removeprefix("[").removesuffix("]").split(",")
        word = f"{key}=[{','.join(_quoted(name.strip()) for name in names)}]"
    try:
        return OverridesParser.create().parse_overrides([word])[0]
    except HydraException, RecursionError:
        raise FedcrcError(
            f"{word} cannot be read. Write a number as 0.1, a list as [a,b], and other text "
            f"""in quotes: "{key}='some text'"."""
        ) from None


def _quoted(text: str, literal: bool = True) -> str:
    return QuotedString(escaped(text) if literal else text, Quote.single).with_quotes()


def escaped(value: Any) -> Any:
    """So that OmegaConf reads no interpolation into a user's text."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
