"""Hydra composes the settings: the defaults, then the user's file, then the command line."""

import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, cast

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from fedcrc.cli.arguments import Arguments, escaped, read_arguments
from fedcrc.cli.hydra_node import FOLDERS, take_hydra, unsupported
from fedcrc.errors import FedcrcError, nearest

Config = dict[str, Any]

_PACKAGE = Path(__file__).resolve().parents[1]
CONF = next(path for path in (_PACKAGE / "conf", _PACKAGE.parent / "conf") if path.is_dir())
_MAX_FILE_BYTES = 2**20
_NO_SUCH_PATH = "provider=hydra.searchpath"  # Hydra only warns
_MAX_NODES = 100_000
_CALIBRATION_KEYS = ("alpha", "review", "privacy", "loss", "strategy", "empty")


def settings(command: str, words: list[str]) -> Config:
    """The resolved settings of a command that runs once."""
    arguments = read_arguments(command, words)
    config = composed(command, arguments.overrides, arguments)
    if arguments.show:
        show_and_exit(config, arguments)
    deployed = OmegaConf.select(config, "engine.name") == "deployed"
    if deployed and OmegaConf.is_missing(config.data, "root"):
        config.data.root = None  # hospitals know their own files
    return resolved(config)


def show_and_exit(config: DictConfig, arguments: Arguments) -> NoReturn:
    """Saved to a file, this is for `--config`."""
    shown = OmegaConf.create(escaped(resolved(config))) if arguments.resolve else config
    print(OmegaConf.to_yaml(shown), end="")
    sys.exit(0)


@cache
def choices(group: str, folders: tuple[str, ...] = ()) -> list[str]:
    """The options of a config group, the user's own among them. Other keys have none."""
    if not group.isidentifier() or group == "hydra":
        return []
    if not folders:
        return sorted(p.stem for p in (CONF / group).glob("*.yaml"))
    with hydra_started():
        loader = GlobalHydra.instance().config_loader()
        return loader.get_group_options(group, overrides=[*_WITHOUT_LOGGING, *search_path(folders)])


def hydra_started() -> Any:
    return initialize_config_dir(str(CONF), version_base="1.3")


def search_path(folders: Sequence[str]) -> list[str]:
    quoted = (QuotedString(folder, Quote.single).with_quotes() for folder in folders)
    return [f"hydra.searchpath=[{','.join(quoted)}]"] if folders else []


def composed(name: str, overrides: Sequence[Override], arguments: Arguments) -> DictConfig:
    file, folders = arguments.file, arguments.folders
    groups, values = read_file(file, folders) if file else ({}, {})
    lines, added, targets = [], set(), {}
    structures = [("structures", values.pop("structures"))] if "structures" in values else []
    for override in sorted(overrides, key=lambda one: one.key_or_group != "structures"):
        key = override.key_or_group
        if re.match(r"hydra\b", key) and key not in FOLDERS:
            raise unsupported(str(override.input_line))
        if is_structure(key):
            structures.append((key, override.value()))
        elif not choices(key, folders):
            lines.append(str(override.input_line))
        else:
            option = override.get_value_element_as_str()
            if option != groups.get(key, option):
                values.pop(key, None)  # the file's options were for another choice
            groups[key] = option
        if key.endswith("._target_") and "custom" in choices(group := key.partition(".")[0]):
            groups.setdefault(group, "custom")
    for group, option in groups.items():
        known = choices(group, folders)
        if option not in known and "." in option and "custom" in known:
            groups[group], targets[group] = "custom", option
        elif option not in known:
            raise FedcrcError(f"{group}={option} is unknown. {nearest(option, known)}")
        if not choices(group):
            added.add(group)  # the user's own, which no defaults list has
    chosen = [
        f"{'+' if group in added else ''}{group}={option}" for group, option in groups.items()
    ]
    chosen += [f"{group}._target_={target}" for group, target in targets.items()]
    if values:
        ConfigStore.instance().store("file", values, group="user", package="_global_")
        chosen.append("+user=file")
    try:
        with hydra_started(), warnings.catch_warnings():
            warnings.filterwarnings("error", _NO_SUCH_PATH)
            words = [*_WITHOUT_LOGGING, *search_path(folders), *chosen, *lines]
            config = compose(name, words, return_hydra_config=True)
            untouched = None
            if folders or "hydra" in values:
                untouched = compose(None, _WITHOUT_LOGGING, return_hydra_config=True)
            take_hydra(config, untouched)
    except (
        HydraException,
        OmegaConfBaseException,
        ValueError,
        UserWarning,
        yaml.YAMLError,
    ) as error:
        if isinstance(error, FedcrcError):
            raise
        if found := re.match(r"Could not override '([\w.-]+)'", str(error)):
            valid = [f"{g}={o}" for g, o in groups.items() if g != found[1]]
            known_keys = composed(
                name, read_arguments(name, valid).overrides, replace(arguments, file=None)
            )
            raise unknown_key(found[1], known_keys) from None
        source = f" with {file}" if file else ""
        said = str(error.__cause__ or error)
        if of_hydra := re.search(r"full_key: (hydra\S*)", said):
            raise unsupported(of_hydra[1]) from None
        two_lines = isinstance(error, yaml.YAMLError) or said.startswith("In '")
        cause = " ".join(said.splitlines()[: 1 + two_lines])
        raise FedcrcError(f"The settings cannot be put together{source}: {cause}") from None
    for key, value in structures:
        set_structure(config, key, value)
    return config


def is_structure(key: str) -> bool:
    return key.partition(".")[0] == "structures"


def set_structure(config: DictConfig, key: str, value: Any) -> None:
    """Its keys are the user's own. A loss may go by its name, and a list of names selects."""
    if "structures" not in config:
        raise unknown_key("structures", config)
    known: Any = OmegaConf.to_container(config.structures)
    tree: Any = {"structures": known}
    *parents, last = key.split(".")
    node = tree
    for parent in parents:
        if not isinstance(held := node.get(parent), dict):
            node[parent] = {"name": held} if parent == "loss" and held else {}
        node = node[parent]
    if last == "loss" and isinstance(value, str) and isinstance(node.get(last), dict):
        node[last] = {k: v for k, v in node[last].items() if k != "_target_"} | {"name": value}
    else:
        node[last] = value
    given = tree.get("structures") or {}
    if not isinstance(given, dict):
        given = {
            name: known.get(name, {})
            for name in map(str, given if isinstance(given, list) else [given])
        }
    config.structures = {str(name): own for name, own in given.items()}


# Hydra would load and merge these for every call, and we use none of them.
_WITHOUT_LOGGING = [f"~hydra/{g}" for g in ("help", "hydra_help", "hydra_logging", "job_logging")]


def resolved(config: DictConfig) -> Config:
    try:
        return cast(Config, OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except MissingMandatoryValue as error:
        raise FedcrcError(f"{error.full_key} is required: add {error.full_key}=...") from None
    except (OmegaConfBaseException, RecursionError) as error:
        raise FedcrcError(f"A setting cannot be resolved: {str(error).splitlines()[0]}") from None


def unknown_key(key: str, config: DictConfig) -> FedcrcError:
    group, _, rest = key.partition(".")
    homes = [
        f"{group}={option}"
        for option in (
            choices(group) if group in config and (group != "data" or "kind" in config.data) else []
        )
        if rest in yaml.safe_load((CONF / group / f"{option}.yaml").read_bytes())
    ]
    if homes:
        return FedcrcError(f"{key} is a setting of {' or '.join(homes)}. Add that, or drop {key}.")
    is_custom = (
        group in config and choices(group) and OmegaConf.is_missing(config[group], "_target_")
    )
    if key.startswith("data.networks.") or is_custom:
        return FedcrcError(f"{key} is a new key, so write it as +{key}=...")
    if "calibration" in config and group in _CALIBRATION_KEYS:
        return FedcrcError(f"{key} is set when calibrating, and the calibration keeps it. Drop it.")
    known = [*_keys(OmegaConf.to_container(config))]
    return FedcrcError(f"{key} is not a setting of this command. {nearest(key, known)}")


def _keys(tree: Any, prefix: str = "") -> Iterator[str]:
    for key, value in tree.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def read_file(path: Path, folders: tuple[str, ...]) -> tuple[dict[str, str], Config]:
    """A user's YAML, as its choices of groups and its other values.

    A group is chosen by `strategy: local`, or by `name` (for data, `kind`) among its settings.
    """
    values = _load(path)
    groups = {}
    for key, value in list(values.items()):
        if not choices(key, folders) or (isinstance(value, dict) and not choices(key)):
            continue
        if not isinstance(value, dict):
            groups[key] = str(values.pop(key))
        elif "_target_" in value:
            groups[key] = "custom"
        elif option := value.pop("kind" if key == "data" else "name", None):
            groups[key] = str(option)
    return groups, values


def _load(path: Path) -> Config:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise FedcrcError(f"{path} is over 1 MB, too large for a file of settings.")
        with path.open("rb") as file:
            root, *more = [*yaml.compose_all(file, yaml.SafeLoader)] or [None]
            if more:
                raise FedcrcError(
                    f"{path} holds {len(more) + 1} configurations. Save the one that you want, "
                    "from between the --- lines, as a file of its own."
                )
            _check_nodes(root, path)
            file.seek(0)
            loaded = OmegaConf.to_container(OmegaConf.load(file))
        assert isinstance(loaded, dict)
        # Keys may be dotted, as on the command line.
        tree = OmegaConf.create()
        for key, value in sorted(loaded.items(), key=lambda item: "." in str(item[0])):
            group, dot, _ = str(key).partition(".")
            if dot and isinstance(option := tree.get(group), str):
                tree[group] = {"kind" if group == "data" else "name": option}
            loss = str(key).rpartition(".")[0]
            if loss.endswith(".loss") and isinstance(name := OmegaConf.select(tree, loss), str):
                OmegaConf.update(tree, loss, {"name": name})
            OmegaConf.update(tree, str(key), value)
    except OSError as error:
        raise FedcrcError(f"{path} cannot be read: {error.strerror or error}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise FedcrcError(
            f"{path} is not valid YAML: {cause}. Save it as UTF-8, indented with spaces."
        ) from None
    return cast(Config, OmegaConf.to_container(tree))


def _check_nodes(root: yaml.Node | None, path: Path) -> None:
    """Refuse what YAML would silently misread, or blow up through aliases."""
    if not isinstance(root, yaml.MappingNode):
        raise FedcrcError(f"{path} must hold settings as `key: value`, one to a line.")
    pending: list[yaml.Node] = [root]
    for _ in range(_MAX_NODES):
        if not pending:
            return
        node = pending.pop()
        if isinstance(node, yaml.MappingNode):
            pending += [value for _, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif node.tag.endswith(":int") and re.match(r"0\d|.*:", node.value):
            raise FedcrcError(
                f"{path}, line {node.start_mark.line + 1}: YAML would read {node.value} as another "
                "number. Put it in quotes if it is a name, or write the number plainly."
            )
    raise FedcrcError(f"{path} holds more than {_MAX_NODES:,} values, too many for settings.")
