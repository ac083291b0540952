"""Brings what an earlier release stored to today's format, as plain values."""

from typing import Any

FORMAT_VERSION = 2

Stored = dict[str, Any]


def migrated(stored: Stored, kind: str, version: int) -> Stored:
    """`kind` is the name of its class. Kinds that have no step here have not changed."""
    steps = {"Calibration": _calibration, "Result": _result, "Ledger": _ledger}
    if version == 1 and kind in steps:
        steps[kind](stored)
    return stored


def migrated_settings(stored: Stored) -> Stored:
    """A site's settings.yaml. Up to release 0.4 it limited questions that no site is asked now."""
    return {key: value for key, value in stored.items() if key != "max_checks"}


# Version 1 knew one structure without a name, and one loss: the FNR.


def _calibration(stored: Stored) -> None:
    for candidate in stored.get("candidates", ()):
        candidate["risk"] = candidate.pop("fnr")
    if stored.get("proven") is None:  # the first release stored only the words and the options
        strategy, options = stored["strategy"], stored["options"]
        stored["proven"] = strategy != "hierarchical" and not stored["guarantee"].startswith("None")
        if strategy == "hierarchical":
            stored["confidence"] = options.get("confidence")
        elif strategy == "ltt_ensemble":
            stored["confidence"] = 1 - options.get("delta", 1)


def _result(stored: Stored) -> None:
    for run in stored["runs"]:
        _calibration(run["calibration"])
        for key in ("fnr", "worst_fnr", "pooled_fnr", "worst_true_fnr"):
            run["verdict"][key.replace("fnr", "risk")] = run["verdict"].get(key)
        for site in run["sites"].values():
            site["true_fnr"] = site.get("true_risk")
            if figures := site.get("figures"):
                figures["fnr"] = figures["risk"]
        for trial in filter(None, run.get("trials", ())):
            trial["risk"] = trial.pop("fnr")


def _ledger(stored: Stored) -> None:
    stored["checks"] = [["", check] for check in stored.get("checks", ())]
