"""The commands that work on cases and results. Each imports only what it needs."""

import warnings
from pathlib import Path
from typing import Any, cast

import fedcrc
from fedcrc.cli.arguments import Parser, read_arguments
from fedcrc.cli.compose import Config, settings
from fedcrc.errors import FedcrcError
from fedcrc.report.census import show_census
from fedcrc.report.terminal import say, show, show_findings, show_plan, show_table
from fedcrc.report.words import percent, times
from fedcrc.workflows.output import described, new_folder

_ALARMS = {None: 0, "over": 3, "well over": 4}  # exit statuses, for a monitoring job
_DRIFT = 5


def _build_settings(command: str, config: Config, words: list[str]) -> fedcrc.Settings:
    from fedcrc.cli.setups import settings_of, validate_overrides

    return validate_overrides(settings_of(config), read_arguments(command, words))


def calibrate(words: list[str]) -> None:
    config = settings("calibrate", words)
    given = _build_settings("calibrate", config, words)
    out = config["out"] or new_folder("calibrate")
    show(described(fedcrc.calibrate(**given.keywords, out=out), given), Path(out).expanduser())


def check(words: list[str]) -> int:
    given = _build_settings("check", settings("check", words), words)
    show_census(found := fedcrc.check(**given.keywords))
    return 1 if found.problems else 0


def simulate(words: list[str]) -> None:
    from fedcrc.cli.setups import expand

    if {"-m", "--multirun"} & set(words):
        return sweep(words)
    every, config = expand(read_arguments("simulate", words))
    if config["sweeps"]:
        raise FedcrcError("An experiment is a sweep. Run it with `fedcrc sweep`.")
    _report_engine_fallback(config, every[0].engine.name)
    out = Path(config["out"] or new_folder("simulate")).expanduser()
    return show(fedcrc.simulate(configurations=every, out=out), out)


def sweep(words: list[str]) -> None:
    from fedcrc.cli.setups import expand
    from fedcrc.workflows.sweeping import sweep_folder

    every, config = expand(read_arguments("sweep", words))
    _report_engine_fallback(config, every[0].engine.name)
    out = Path(config["out"] or sweep_folder(every)).expanduser()
    show(fedcrc.sweep(configurations=every, out=out), out)


def _report_engine_fallback(config: Config, engine_name: str) -> None:
    if config["engine"]["name"] == "auto" and engine_name == "inline":
        say("Ray is not installed, so this runs on the inline engine, with the same numbers.")


def evaluate(words: list[str]) -> int:
    from fedcrc.cli.setups import data_of, find_own_code

    config = settings("evaluate", words)
    if "_target_" in config["loss"]:
        find_own_code()
    elif any(word.lstrip("+").startswith("loss") for word in words):
        raise FedcrcError("evaluate tests the calibration's loss, and shows all three. Drop loss.")
    else:
        del config["loss"]
    data = data_of(config.pop("data"))
    show(result := fedcrc.evaluate(sites=data, **config))
    return _ALARMS[result.alarm]


def apply(words: list[str]) -> int:
    config = settings("apply", words)
    data, out = config.pop("data"), config.pop("out") or new_folder("apply")
    show_findings(found := fedcrc.apply(out=out, **config | data))
    return _DRIFT if found.drift else 0


def plan(words: list[str]) -> None:
    config = settings("plan", words)
    own = {key: config.pop(key) for key in ("site", "more")}
    show_plan(fedcrc.plan(**_build_settings("plan", config, words).keywords, **own))


def overlay(words: list[str]) -> None:
    from fedcrc.cli.setups import data_of

    config = settings("overlay", words)
    data, out = data_of(config.pop("data")), config.pop("out") or new_folder("overlay")
    drawn = fedcrc.overlay(files=cast(Any, data), out=out, **config)
    rows = [[Path(r["file"]).name, percent(r["fnr"]), times(r["stretch"])] for r in drawn.rows]
    show_table(["File", "Missed", "Size"], rows)
    show_findings(drawn)


def report(words: list[str]) -> None:
    parser = Parser("fedcrc report", add_help=False, allow_abbrev=False)
    parser.add_argument("folder", metavar="DIR", type=Path)
    parser.add_argument("--pdf", action="store_true")
    parser.add_argument("--latex", action="store_true")
    given = parser.parse_args(words)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        say(f"Wrote {fedcrc.write_report(given.folder, pdf=given.pdf, latex=given.latex)}.")
    if given.latex:
        say("Its tables are beside it, in tables/.")
    if any("Glyph" in str(warning.message) for warning in caught):
        say("The PDF figures' font lacks letters of some names. The SVG ones have them.", "yellow")
