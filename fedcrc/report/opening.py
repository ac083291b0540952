"""What the page says first: the answer, and what a reader must not overlook."""

from collections.abc import Sequence

from fedcrc.core.structure import SEPARATELY
from fedcrc.errors import listed
from fedcrc.federation.configurations import (
    Configuration,
    contenders,
    task_keys,
    truth_known,
    varied,
)
from fedcrc.federation.results import Result, Run
from fedcrc.report import words
from fedcrc.report.tables import count


def answer(result: Result, every: Sequence[Configuration]) -> list[str]:
    """The sentence that matters most, and those that qualify it."""
    run = result.runs[-1]
    if result.averaged:
        return _sweep_answer(every)
    if result.command == "evaluate":
        return list(filter(None, [*words.findings(run), words.too_large_in(run)]))
    return list(
        filter(None, [words.too_large_in(run), words.answer(run), words.review_would_help(run)])
    )


def across_structures(result: Result) -> list[str]:
    """The same for several structures, each of which then has its own."""
    last = {name: own.runs[-1] for name, own in result.structures.items()}
    groups = {
        "Over α beyond doubt, at some site": [
            n for n, run in last.items() if run.verdict.beyond_doubt
        ],
        "Uncertified at some site": [n for n, run in last.items() if run.verdict.uncertified],
        "Too large to be of use at some site": [
            n for n, run in last.items() if words.too_large_in(run)
        ],
    }
    said = [f"{why}: {listed(names)}." for why, names in groups.items() if names]
    return [
        f"{len(last)} structures: {listed(last)}.",
        *(said if not result.averaged else []),
        SEPARATELY,
    ]


def cautions(result: Result, run: Run) -> list[str]:
    notes = [*result.remarks, *words.cautions(run)]
    sure = [name for name, site in run.sites.items() if site.beyond_doubt]
    if sure and result.command != "evaluate":  # which opens with it
        notes.insert(0, f"Over alpha beyond doubt: {listed(sure)}.")
    if result.command == "calibrate" and run.verdict.judged:
        notes.append(
            "The figures here are descriptive. They are measured on the calibration cases, on "
            "which the levels were chosen, so they and their intervals tend to flatter. "
            "fedcrc evaluate tests a calibration on new cases."
        )
    reused = {name: site.figures.reused for name, site in run.sites.items() if site.figures}
    if counts := [f"{number} at {name}" for name, number in reused.items() if number]:
        notes.append(
            f"These cases have masks that were calibrated on ({listed(counts)}), so they can show "
            "a failure, but not that the calibration holds. Test on new patients."
        )
    if result.command == "evaluate" and (unknown := [n for n in reused if reused[n] is None]):
        notes.append(
            f"The calibration has no record of its cases at {listed(unknown)}. Any of them among "
            "these would flatter it, so it cannot be shown to hold there. Calibrate again for that."
        )
    over = [name for name in run.certified_figures if run.sites[name].over]
    if over and result.deployed and result.command == "calibrate":
        notes.append(
            f"Their own cases fail the level shown here, so these hospitals use the first larger "
            f"outline that those cases pass: {listed(over)}."
        )
    if result.trial:
        notes.append("This was a trial: it changed no hospital's calibration.")
    return notes


def _sweep_answer(every: Sequence[Configuration]) -> list[str]:
    rivals, task = contenders(every), task_keys(every)
    best, true = rivals[0], truth_known(rivals)
    keys, made = {"strategy", *varied(every)} - set(task), best.runs[0].calibration

    def outcome(one: Configuration) -> str:
        over = count(one.mean("truly_over" if true else "over"))
        text = f"{over} of {count(one.mean('sites' if true else 'judged'))} "
        text += "sites truly over α" if true else "tested sites over α on held-out cases"
        if bare := one.mean("uncertified"):
            text += f" and {count(bare)} uncertified"
        if size := one.mean("stretch"):
            text += f", with outlines {words.times(size)} the size of {made.noun}"
        return text

    where = best.label(set(task) - {"alpha"})
    text = f"At α = {100 * best.runs[0].calibration.alpha:.4g}%{' and ' if where else ''}{where}, "
    seeds = f" (means of {len(best.runs)} seeds)" if len(best.runs) > 1 else ""
    sentences = [f"{text}{best.label(keys)} left {outcome(best)}{seeds}."]
    if len(rivals) > 1:
        sentences.append(
            f"None of the {len(rivals)} configurations there left fewer sites over α or "
            "uncertified, though being picked for that adds no guarantee."
        )
    if (size := best.mean("stretch")) and not best.mean("uncertified") and words.is_too_large(size):
        sentences.insert(
            0, f"The safest outlines, at {words.times(size)}, are too large to be of use."
        )
    smallest = min(rivals, key=lambda one: one.mean("stretch") or float("inf"))
    if smallest is not best:
        sentences.append(f"The tightest, {smallest.label(keys)}, left {outcome(smallest)}.")
    return [*sentences, f"That α means: {made.controlled}."]
