"""Works out from a bundle's config which checkpoint MONAI would load, and under which key."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from fedcrc.data.models import explained, require_models_extra
from fedcrc.errors import FedcrcError, listed
from fedcrc.storage import file_digest

_CHECKPOINT_PATH = re.compile(r"[\w./-]+\.(?:pt|pth|ckpt)(?=['\"]|$)")
_PATH_IN_BUNDLE = re.compile(r"\$@bundle_root \+ '/([^']+)'")
_NETWORK_REFERENCE = re.compile(r"@network(_def)?\b")
_KEY_IN_EXPRESSION = re.compile(r"@network(?:_def)?\.load_state_dict\(.*\[['\"](\w+)['\"]\]")
_KEY_IN_DICT_EXPRESSION = re.compile(
    r"[{(,]\s*(?:['\"](\w+)['\"]\s*:|(\w+)\s*=)\s*@network(?:_def)?\b"
)
_MAX_REFERENCE_DEPTH = 16


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    key: str | None = None  # of the network's state dict, where the file holds several


def find_checkpoint(config_file: Path, config: dict[str, Any], weights: Path | None) -> Checkpoint:
    """Return the checkpoint that `config` loads, or the user's `weights` in its place.

    A config that chooses among several checkpoints may tie its other settings to that choice, so
    `weights` must not be one of the others.
    """
    paths, loaded = _inspect_config(json.dumps(config, default=str), config_file)
    named_paths = {_locate(path, config_file) for path in paths}
    loaded_paths = {_locate(path, config_file) for path, _ in loaded if path}
    candidates = loaded_paths or named_paths or {_locate("models/model.pt", config_file)}
    if len(keys := {key for _, key in loaded if key}) > 1:
        raise FedcrcError(
            f"{config_file} loads the network from several keys ({listed(sorted(keys))}). Keep one "
            "CheckpointLoader in a copy of the bundle."
        )
    if len(candidates) > 1 and weights is None:
        raise FedcrcError(
            f"{config_file} names several checkpoints "
            f"({listed(sorted(path.name for path in candidates))}). Choose one with weights=FILE "
            "under data.networks."
        )
    default = min(candidates)
    for other in named_paths - candidates:
        if weights and _is_copy(weights, other) and not _is_copy(weights, default):
            raise FedcrcError(
                f"{weights} is the bundle's {other.name}, but {config_file} is set up for "
                f"{default.name}, and may resample for that. Leave weights out; or, for "
                f"{other.name}, change the config's switch (such as highres) in a copy."
            )
    return Checkpoint(weights or default, next(iter(keys), None))


def _locate(path: str, config_file: Path) -> Path:
    """Resolve a path of the config. One from its author's machine falls back on models/."""
    root = config_file.parents[1]
    candidates = (root / path, root / path.lstrip("/"))
    return next(filter(Path.is_file, candidates), root / "models" / Path(path).name)


def _is_copy(weights: Path, checkpoint: Path) -> bool:
    if weights.is_file() and checkpoint.is_file():
        return file_digest(weights) == file_digest(checkpoint)
    return weights.name == checkpoint.name


@lru_cache(maxsize=32)
def _inspect_config(text: str, config_file: Path) -> tuple[set[str], list[tuple[str, str]]]:
    """Return every checkpoint path in a config, and the (path, key) pairs that it loads.

    Either member of a pair is "" where it is unknown.
    """
    config = json.loads(text) | {"bundle_root": str(config_file.parents[1])}
    entries = dict(_walk_entries(config))
    strings = {id: item for id, item in entries.items() if isinstance(item, str)}
    paths_by_id = {id: set(_CHECKPOINT_PATH.findall(item)) for id, item in strings.items()}

    def evaluate(id: str) -> Any:
        item = entries[id]
        if isinstance(item, str) and (match := _PATH_IN_BUNDLE.fullmatch(item)):
            return match[1]  # the usual form needs no MONAI, which is slow to import
        if not (isinstance(item, str) and item.startswith(("$", "@", "%"))):
            return item
        require_models_extra()
        from monai.bundle import ConfigParser

        with explained(f"{config_file} does not show which checkpoint it loads"):
            return ConfigParser(config).get_parsed_content(id)

    loaded = []
    for id, item in entries.items():
        if not (isinstance(item, dict) and "load_path" in item):
            continue
        if "_disabled_" in item and str(evaluate(f"{id}::_disabled_")).strip().lower() == "true":
            continue
        keys = _find_network_keys(item.get("load_dict"), entries, config_file)
        loaded += [(str(evaluate(f"{id}::load_path")), key) for key in keys]
    if not loaded:  # an expression may choose the file, and another may load it
        loaded = [(str(evaluate(id)), "") for id, paths in paths_by_id.items() if len(paths) > 1]
        loaded += [("", key) for s in strings.values() for key in _KEY_IN_EXPRESSION.findall(s)]
    return set().union(*paths_by_id.values()), loaded


def _find_network_keys(load_dict: Any, entries: dict[str, Any], config_file: Path) -> list[str]:
    """Return the keys under which a loader's `load_dict` has the network, or "" without one."""
    for _ in range(_MAX_REFERENCE_DEPTH):
        if isinstance(load_dict, str) and load_dict.startswith(("@", "%")):
            load_dict = entries.get(load_dict[1:].replace("#", "::"), load_dict)
    if isinstance(load_dict, dict):
        return [key for key, target in load_dict.items() if _NETWORK_REFERENCE.search(str(target))]
    if load_dict is None:
        return [""]
    if keys := _KEY_IN_DICT_EXPRESSION.findall(str(load_dict)):
        return [quoted_key or keyword for quoted_key, keyword in keys]
    raise FedcrcError(
        f"{config_file} does not show under which key its load_dict has the network. In a copy of "
        'the bundle, write it as {"KEY": "@network"}.'
    )


def _walk_entries(item: Any, id: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every value in a config, under MONAI's id for it."""
    yield id, item
    if isinstance(item, dict | list):
        for key, child in item.items() if isinstance(item, dict) else enumerate(item):
            yield from _walk_entries(child, f"{id}::{key}".removeprefix("::"))
