"""Hydra's own settings. fedcrc runs its sweeps itself, so it takes a few and refuses the rest."""

import re
import shlex
from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from fedcrc.errors import FedcrcError

_NOW = "${now:%Y-%m-%d}/${now:%H-%M-%S}"
FOLDERS = {"hydra.run.dir": f"outputs/{_NOW}", "hydra.sweep.dir": f"multirun/{_NOW}"}  # by default
_CHOICE = re.compile(r"\$\{hydra:(runtime\.choices\.\w+)\}")
_TAKEN = (*FOLDERS, "hydra.sweeper.params", "hydra.mode", "hydra.searchpath")
_SET_BY_HYDRA = (
    "hydra.runtime",
    "hydra.overrides",
    "hydra.job.config_name",
    "hydra.job.override_dirname",
)


def unsupported(setting: str) -> FedcrcError:
    return FedcrcError(
        f"{setting} is not supported: fedcrc runs a whole sweep itself, as a grid in one process. "
        "Of Hydra's own settings it takes hydra.run.dir, hydra.sweep.dir and hydra.searchpath, and "
        "in a file hydra.sweeper.params."
    )


def take_hydra(config: DictConfig, untouched: DictConfig | None) -> None:
    """Turn the `hydra` node into our own settings. Where files may have set it, it is checked."""
    own = dict(_flat(OmegaConf.to_container(config.hydra), "hydra"))
    usual = dict(_flat(OmegaConf.to_container(untouched.hydra), "hydra")) if untouched else own
    for key, value in own.items():
        if value != usual.get(key) and not key.startswith((*_TAKEN, *_SET_BY_HYDRA)):
            raise unsupported(key)
    folders = {own[key] for key, default in FOLDERS.items() if own[key] != default}
    grid = {
        key.removeprefix("hydra.sweeper.params."): own[key]
        for key in own
        if key.startswith("hydra.sweeper.params.")
    }
    with open_dict(config):
        del config["hydra"]
    if (folders and "out" not in config) or (grid and "sweeps" not in config):
        raise FedcrcError("This command has no folder or sweep for Hydra's settings to go to.")
    if len(folders) > 1:
        raise FedcrcError(
            "A sweep writes one folder. Give hydra.run.dir or hydra.sweep.dir, not both."
        )
    if folders and OmegaConf.to_container(config)["out"] is None:  # type: ignore[index,call-overload]
        config.out = folders.pop()
    if isinstance(out := OmegaConf.to_container(config).get("out"), str):  # type: ignore[union-attr]
        config.out = _CHOICE.sub(lambda found: own.get(f"hydra.{found[1]}") or found[0], out)
    if grid:
        config.sweeps = [
            *config.sweeps,
            shlex.join(f"{key}={value}" for key, value in grid.items()),
        ]


def _flat(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict) and tree:
        for key, value in tree.items():
            yield from _flat(value, f"{prefix}.{key}")
    else:
        yield prefix, tree
