"""From the command line to typed settings: one, a comparison, or every combination of a sweep."""

import copy
import itertools
import math
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, cast

from hydra.core.override_parser.types import Override, ValueType
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from fedcrc.cli import compose
from fedcrc.cli.arguments import Arguments, parse_override
from fedcrc.cli.hydra_node import unsupported
from fedcrc.data.settings import Files
from fedcrc.data.synthetic import Synthetic
from fedcrc.data.tabled import Losses
from fedcrc.errors import FedcrcError, listed
from fedcrc.strategies.registry import build_strategy
from fedcrc.validation import parse
from fedcrc.workflows.effective import validate_explicit_keys
from fedcrc.workflows.settings import Settings
from fedcrc.workflows.sweeping import MAX_CONFIGURATIONS

_OF_THE_WHOLE = ("experiment", "sweeps", "compare")
_OF_THE_COMMAND = ("out", "compare", "sweeps")


def find_own_code() -> None:
    """A user's strategy or loss may lie in the working folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def data_of(data: compose.Config) -> Files | Synthetic | Losses:
    if data.get("kind") == "synthetic":
        given = {key: value for key, value in data.items() if value is not None}
        return parse(Synthetic, given, "data")
    if data.get("kind") == "losses":
        return parse(Losses, data, "data")
    return parse(Files, data, "data")


def settings_of(config: compose.Config, swept: dict[str, Any] | None = None) -> Settings:
    typed = {key: value for key, value in config.items() if key not in _OF_THE_COMMAND}
    given = {key: value for key, value in typed.items() if key != "data"}
    if swept and swept.get("privacy.epsilon", 0) is None:  # the other keys are for the other values
        given["privacy"] = None
    rule = dict(config["strategy"])
    target = str(rule.pop("_target_"))
    if not target.startswith("fedcrc.") or "_target_" in repr([given | {"strategy": None}]):
        find_own_code()
    given |= {"sites": data_of(config["data"]), "strategy": build_strategy(target, rule)}
    if config.get("engine", {}).get("name") == "deployed" and config["data"]["kind"] == "synthetic":
        # The default data stand for none. Only these two of their keys are about hospitals.
        typed["data"] = {key: config["data"][key] for key in ("models", "own_models")}
        given |= {"sites": None, **typed["data"]}
        del typed["min_cases"]
    return parse(Settings, given | {"swept": swept or {}, "typed": typed})


def validate_overrides(settings: Settings, arguments: Arguments) -> Settings:
    """Return `settings`, or raise if a setting on the command line has no effect in them."""
    validate_explicit_keys(settings, {override.key_or_group for override in arguments.overrides})
    return settings


def expand(arguments: Arguments) -> tuple[list[Settings], compose.Config]:
    """Every configuration, and the first as it was typed. With no strategy, each in `compare`."""
    whole = [o for o in arguments.overrides if o.key_or_group in _OF_THE_WHOLE]
    if any(override.is_sweep_override() for override in whole):
        raise FedcrcError("experiment, sweeps and compare take one value. Write a list as [a,b].")
    base = compose.composed("simulate", whole, arguments)
    if "experiment" in base:
        raise FedcrcError("An experiment's file must start with the line # @package _global_")
    for key in ("sweeps", "compare"):
        if not OmegaConf.is_list(base[key]):
            raise FedcrcError(f"{key} must be a list, as [a,b].")
    lines = [
        shlex.split(str(line))
        for line in cast(list[Any], OmegaConf.to_container(base.sweeps)) or [""]
    ]
    grids = [
        {o.key_or_group: o for o in (*map(parse_override, line), *arguments.overrides)}
        for line in lines
    ]
    in_files = _names_a_strategy(base, arguments)
    chosen = any(_chooses_a_strategy(grid, base) for grid in grids)
    if (in_files or chosen) and any(override.key_or_group == "compare" for override in whole):
        raise FedcrcError(
            "compare is for runs that name no strategy and no option of one. To compare with "
            "options, give lines of `sweeps`."
        )
    if arguments.show:
        _show(base, grids, in_files, arguments)
    setups, configs = [], []
    for grid in grids:
        if not in_files and not _chooses_a_strategy(grid, base):
            names = ",".join(map(str, base.compare))
            grid = {"strategy": parse_override(f"strategy={names}"), **grid}
        for config, swept in _combinations(list(grid.values()), arguments):
            try:
                setups.append(validate_overrides(settings_of(config, swept), arguments))
            except FedcrcError as error:
                raise _in_combination(error, swept, arguments) from None
            configs.append(config)
    if len(outs := {str(config["out"]) for config in configs}) > 1:
        raise FedcrcError(
            f"A sweep writes one folder, and out would be {listed(sorted(outs), 3)}. Leave "
            "what is swept out of it."
        )
    return setups, configs[0]


def _names_a_strategy(base: DictConfig, arguments: Arguments) -> bool:
    """Whether the user's file, or an experiment, does."""
    if arguments.file and "strategy" in compose.read_file(arguments.file, arguments.folders)[0]:
        return True
    default = OmegaConf.load(compose.CONF / "strategy/hierarchical.yaml")
    return bool(OmegaConf.to_container(base.strategy) != OmegaConf.to_container(default))


def _chooses_a_strategy(grid: Mapping[str, Override], base: DictConfig) -> bool:
    """An option of the default strategy chooses that."""
    if {"strategy", "strategy._target_"} & grid.keys():
        return True
    stray = next((key for key in grid if key.startswith("strategy.")), None)
    if stray and stray.partition(".")[2] not in base.strategy:
        raise compose.unknown_key(stray, base)
    return bool(stray)


def _show(
    base: DictConfig, grids: Sequence[Mapping[str, Override]], in_files: bool, arguments: Arguments
) -> NoReturn:
    """So that `--config` runs the same again. A grid becomes lines of `sweeps`."""
    config, named = base, in_files
    if base.sweeps or any(override.is_sweep_override() for override in arguments.overrides):
        lines = ([o for key, o in grid.items() if key not in _OF_THE_WHOLE] for grid in grids)
        config.sweeps = [shlex.join(str(o.input_line) for o in line) for line in lines]
    else:
        config = compose.composed("simulate", arguments.overrides, arguments)
        named = in_files or _chooses_a_strategy(grids[0], base)
    if not named:
        with open_dict(config):
            del config["strategy"]
    compose.show_and_exit(config, arguments)


def _combinations(
    overrides: Sequence[Override], arguments: Arguments
) -> Iterator[tuple[compose.Config, dict[str, Any]]]:
    """Hydra composes once per choice of groups; that takes far longer than setting a value."""

    def is_group(key: str) -> bool:
        return bool(compose.choices(key, arguments.folders))

    fixed = [o for o in overrides if not o.is_sweep_override()]
    axes = {o.key_or_group: _values(o, arguments) for o in overrides if o.is_sweep_override()}
    if math.prod(map(len, axes.values())) > MAX_CONFIGURATIONS:
        raise FedcrcError(f"A sweep is limited to {MAX_CONFIGURATIONS:,} configurations.")
    for key in [key for key in axes if key.startswith("hydra")]:
        raise unsupported(f"Sweeping {key}")
    added = {o.key_or_group for o in overrides if o.is_add() or o.is_force_add()}
    by_groups: dict[tuple[str, ...], DictConfig] = {}
    # Named so that every row says what an experiment's line set for it, and its strategy's name.
    named = (o for o in fixed if o not in arguments.overrides or o.key_or_group == "strategy")
    labels = {o.key_or_group: o.value() for o in named if o.value() != "custom"}
    for values in itertools.product(*axes.values()):
        swept = dict(zip(axes, values, strict=True))
        groups = tuple(f"{key}={value}" for key, value in swept.items() if is_group(key))
        try:
            if groups not in by_groups:
                chosen = [*map(parse_override, groups), *fixed]
                by_groups[groups] = compose.composed("simulate", chosen, arguments)
            config = copy.deepcopy(by_groups[groups])
            for key, value in swept.items():
                if compose.is_structure(key):
                    compose.set_structure(config, key, value)
                elif not is_group(key):
                    _set(config, key, value, key in added)
            yield compose.resolved(config), labels | swept
        except FedcrcError as error:
            raise _in_combination(error, swept, arguments) from None


def _values(override: Override, arguments: Arguments) -> list[Any]:
    if override.value_type == ValueType.GLOB_CHOICE_SWEEP:
        options = compose.choices(override.key_or_group, arguments.folders)
        texts = cast(Any, override.value()).filter([one for one in options if one != "custom"])
    elif override.is_discrete_sweep():
        texts = list(itertools.islice(override.sweep_string_iterator(), MAX_CONFIGURATIONS + 1))
    else:
        raise FedcrcError(f"{override.input_line} is no list or range. Write a,b or range(1,5).")
    if not texts:
        raise FedcrcError(f"{override.input_line} holds no values.")
    if len(texts) > MAX_CONFIGURATIONS:
        return list(texts)  # refused by the caller
    values = [parse_override(f"value={text}").value() for text in dict.fromkeys(texts)]
    return [round(value, 12) if isinstance(value, float) else value for value in values]


def _set(config: DictConfig, key: str, value: Any, add: bool) -> None:
    try:
        OmegaConf.update(config, key, value, force_add=add)
    except OmegaConfBaseException:
        raise compose.unknown_key(key, config) from None


def _in_combination(error: FedcrcError, swept: dict[str, Any], arguments: Arguments) -> FedcrcError:
    if not any(override.is_sweep_override() for override in arguments.overrides):
        return error
    combination = " ".join(f"{key}={value}" for key, value in swept.items())
    return FedcrcError(f"Nothing was run. In the combination {combination}: {error}")
