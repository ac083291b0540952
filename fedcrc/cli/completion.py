"""`fedcrc -sc install=bash`: shell completion, by Hydra's own plugins."""

import os
import re
from contextlib import suppress
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.completion_plugin import CompletionPlugin
from hydra.types import RunMode

from fedcrc.cli.arguments import read_arguments
from fedcrc.cli.compose import hydra_started, search_path
from fedcrc.cli.help import ACTIONS, COMMANDS
from fedcrc.errors import FedcrcError, listed


def complete(words: list[str]) -> None:
    action, _, shell = " ".join(words).partition("=")
    found: list[Any] = Plugins.instance().discover(CompletionPlugin)
    plugins = {own.provides(): own for own in found}
    if action not in ("install", "uninstall", "query") or shell not in plugins:
        raise FedcrcError(
            f'Run: eval "$(fedcrc -sc install=bash)". The shells are {listed(sorted(plugins))}.'
        )
    with hydra_started():
        plugin = plugins[shell](GlobalHydra.instance().config_loader())
        if action != "query":
            getattr(plugin, action)()
            return
        with suppress(FedcrcError, HydraException):  # an incomplete command line is no error
            matches = _list_completions(plugin, os.environ.get("COMP_LINE", ""))
            print(("\n" if shell == "fish" else " ").join(matches))


def _list_completions(plugin: CompletionPlugin, line: str) -> list[str]:
    """Return the completions of the last word of `line`.

    `plugin.query` is not used: Hydra 1.3 cannot build its argument parser on Python 3.14.
    """
    words = re.split(r"\s+", line.lstrip())[1:]
    *previous_words, prefix = words or [""]
    if not previous_words:
        return [name for name in COMMANDS if name.startswith(prefix)]
    command, *settings = previous_words
    if command in ACTIONS and not settings:
        return [name for name in ACTIONS[command] if name.startswith(prefix)]
    key, path = plugin._get_filename(prefix)
    if path is not None:
        return sorted(f"{key}{file}" for file in plugin.complete_files(path))
    arguments = read_arguments("sweep", settings[command in ACTIONS :])
    overrides = search_path(arguments.folders) + [
        str(override.input_line)
        for override in arguments.overrides
        if not override.is_sweep_override()
    ]
    config_name = "simulate" if command == "sweep" else command
    matches, is_group_option = plugin._query_config_groups(prefix, config_name, overrides)
    if not is_group_option:
        config = plugin.config_loader.load_configuration(config_name, overrides, RunMode.RUN)
        matches += plugin._get_matches(config, prefix)
    return sorted(set(matches))
