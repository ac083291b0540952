"""A result's tables, as text, for the terminal and the page alike."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from statistics import fmean

from fedcrc.core.loss import share
from fedcrc.errors import listed
from fedcrc.federation.calibration import DASH, MISSED, level_words, site_outline
from fedcrc.federation.configurations import (
    Configuration,
    compute_t_quantile,
    references,
    standard_error,
    truth_known,
    varied,
)
from fedcrc.federation.results import Result, Run
from fedcrc.report import words
from fedcrc.report.words import percent, times

MOST_ROWS = 40  # more cannot be named on one page
_TEXT = (
    "Site",
    "Structure",
    "Controls",
    "Strategy",
    "Outline",
    "Rests on",
    "Trajectory",
    "Verdict",
    "Promise",
    "Assumption",
    "",
)


@dataclass(frozen=True)
class Row:
    cells: list[str]
    alarm: bool = False


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    header: list[str]
    numeric: list[bool]  # per column
    rows: list[Row]
    folded: list[Row]  # shown on request


def table(
    name: str, title: str, note: str, header: list[str], rows: list[Row], text: Collection[str] = ()
) -> Table:
    """Columns that hold nothing are left out. `text` names further ones that hold no numbers."""
    used = [i for i in range(len(header)) if any(r.cells[i] not in ("", DASH) for r in rows)]
    rows = [Row([row.cells[i] for i in used], row.alarm) for row in rows]
    header = [header[i] for i in used]
    numeric = [column not in (*_TEXT, *text) for column in header]
    return Table(name, title, note, header, numeric, rows[:MOST_ROWS], rows[MOST_ROWS:])


def by_cases(run: Run) -> list[str]:
    """The order of the sites in figures and tables."""
    return sorted(run.sites, key=lambda name: -run.calibration.sites[name].n)


def _site_order(run: Run) -> list[str]:
    def concern(name: str) -> tuple[bool, bool, float]:
        site = run.sites[name]
        risk = site.true_risk or (site.figures.risk if site.figures else 0)
        return site.beyond_doubt, run.calibration.sites[name].threshold is None, risk

    names = by_cases(run)
    return sorted(names, key=concern, reverse=True) if len(names) > MOST_ROWS else names


def site_table(result: Result, run: Run) -> Table:
    calibration, testing = run.calibration, result.command == "evaluate"

    loss = calibration.loss
    others = {figure: loss.title(name) for figure, name in MISSED.items() if name != loss.name}

    def row(name: str) -> Row:
        site, judged = calibration.sites[name], run.sites[name]
        seen = judged.figures if site.threshold else None
        held_out = judged.figures and result.command != "calibrate" and not result.partitioned
        over = judged.beyond_doubt and not testing
        cells = [
            name,
            DASH if testing else words.patients(site),
            site_outline(calibration, site),
            DASH if testing else words.rests_on(site),
            percent(run.referred(name)),
            str(judged.figures.n) if judged.figures and held_out else DASH,
            words.missed(judged) + (" OVER" if over else "") if seen else DASH,
            percent(judged.true_risk if site.threshold and not result.partitioned else None),
            *(percent(getattr(seen, figure, None)) for figure in others),
            words.size(seen.stretch, seen.volume) if seen else DASH,
            words.verdict_words(judged) if seen and testing else DASH,
        ]
        return Row(cells, judged.beyond_doubt or site.status == "uncertified")

    names, verdict = _site_order(run), run.verdict
    notes = (
        [f"Missed and size are measured on {words.judged_on(result)}."] if verdict.judged else []
    )
    if result.averaged:
        notes.append(f"This is one draw, with the seed {run.settings.get('seed')}.")
    if testing:
        notes.append("A verdict uses each patient's loss, so it can be sharper than the interval.")
    if len(names) > MOST_ROWS:
        notes.append("The sites that most need a look come first.")
    if verdict.p90 is not None and verdict.uncertified < verdict.sites:
        notes.append(
            f"A mean hides single patients: at the average site, one in ten has "
            f"{percent(verdict.p90)} or more missed. Cases missed wholly: {verdict.missed}."
        )
    if verdict.dice and verdict.iou and verdict.uncertified < verdict.sites:
        notes.append(f"Dice {verdict.dice:.2f}, IoU {verdict.iou:.2f}, FPR {percent(verdict.fpr)}.")
    if (new := calibration.new_site) and new.threshold:
        level = site_outline(calibration, new)
        notes.append(f"A hospital that took no part would get {level}.")
    grouped = any(site.n < site.cases - site.empty for site in calibration.sites.values())
    header = [
        "Site",
        "Drawn" if result.partitioned else "Patients" if grouped else "Cases",
        "Outline",
        "Rests on",
        "Referred",
        "Tested",
        loss.title() + (" (95% interval)" if not result.partitioned else ""),
    ]
    header += ["True risk", *others.values(), "Size", "Verdict"]
    title = f"Each site's outline with {calibration.strategy}"
    return table("sites", title, " ".join(notes), header, [row(name) for name in names])


def halves(sites: Table) -> list[Table]:
    """A `site_table` for a narrow screen: the outlines, and then what they miss."""

    def part(columns: list[int], title: str, note: str) -> Table:
        rows = [Row([r.cells[i] for i in columns], r.alarm) for r in sites.rows + sites.folded]
        return table(sites.name, title, note, [sites.header[i] for i in columns], rows)

    of_outline = ("Drawn", "Cases", "Patients", "Outline", "Rests on", "Referred", "Size")
    first = [i for i, title in enumerate(sites.header) if title in of_outline]
    if not (second := [i for i in range(1, len(sites.header)) if i not in first]):
        return [sites]
    return [part([0, *first], sites.title, ""), part([0, *second], "", sites.note)]


def estimate(mean: float | None, error: float | None, form: str) -> str:
    """Such as "4.2 ± 0.3%". `form` is "%", "x", or "" for a number of sites."""
    if mean is None or error is None:
        return {"%": percent, "x": times, "": count}[form](mean)
    scale, places = (100, 1) if form == "%" else (1, 2)
    return f"{scale * mean:.{places}f} ± {scale * error:.{places}f}{form}"


def _columns(true_only: bool) -> dict[str, tuple[str, str]]:
    """Each one's figure and form. True ones alone are shares: a partition's sites can vary."""
    if true_only:
        return {
            "Sites over": ("share_truly_over", "%"),
            "Their patients": ("patients_truly_over", "%"),
            "Worst site": ("worst_true_risk", "%"),
            "Uncertified": ("share_uncertified", "%"),
            "Size": ("true_stretch", "x"),
            "Referred": ("referred", "%"),
        }
    return {
        "Uncertified": ("uncertified", ""),
        "Sites over": ("over", ""),
        "Beyond doubt": ("beyond_doubt", ""),
        "Worst site": ("worst_risk", "%"),
        "Size": ("stretch", "x"),
        "Referred": ("referred", "%"),
        "Truly over": ("truly_over", ""),
        "Their patients": ("patients_truly_over", "%"),
        "True worst": ("worst_true_risk", "%"),
    }


def comparison_table(every: Sequence[Configuration], true_only: bool) -> Table:
    keys, columns = {"strategy", *varied(every)}, _columns(true_only)
    rows = [
        Row(
            [
                one.label(keys),
                *(estimate(one.mean(f), one.error(f), form) for f, form in columns.values()),
            ]
        )
        for one in every
    ]
    notes = (
        [f"Means of {len(every[0].runs)} repeats, with their standard errors."]
        if any(one.runs[1:] for one in every)
        else []
    )
    if true_only:
        notes.append(
            "Sites are over if their true risk is above α; then come their share of all patients, "
            "and the worst true risk."
        )
    else:
        notes.append(
            '"Sites over" measured more than α on held-out cases, which with few cases is mostly '
            'chance; "beyond doubt" rules chance out.'
        )
    notes.append(
        "Size is the outline over the structure; an uncertified site counts as the whole image."
    )
    if untested := max(run.verdict.sites - run.verdict.judged for one in every for run in one.runs):
        notes.append(
            f"Sites without cases to be judged on, and not in these figures: up to {untested}."
        )
    if any(one.mean("referred") for one in every):
        notes.append("Referred cases are in no other figure, so rows can be of different patients.")
    if truth_known(every) and not true_only:
        notes.append(
            "The last three columns use every site's true risk: the sites over α, their share "
            "of all patients, and the worst site."
        )
    alphas = {words.alpha(one.runs[0].calibration) for one in every}
    title = "The comparison in numbers" + (f", at α = {alphas.pop()}" if len(alphas) == 1 else "")
    return table("comparison", title, " ".join(notes), ["Strategy", *columns], rows)


def paired_table(every: Sequence[Configuration], true_only: bool) -> Table:
    """It has no rows unless strategies were repeated on the same draws."""
    keys, columns = {"strategy", *varied(every)}, _columns(true_only)
    shown = {
        t: columns[t] for t in ("Sites over", "Truly over", "Uncertified", "Size") if t in columns
    }

    def row(one: Configuration, other: Configuration) -> Row:
        paired = ((one.differences(other, figure), form) for figure, form in shown.values())
        cells = (
            estimate(fmean(own) if own else None, standard_error(own), form) for own, form in paired
        )
        return Row(
            [one.label(keys), other.label({k for k in keys if k.startswith("strategy")}), *cells]
        )

    pairs = zip(every, references(every), strict=True)
    rows = [row(one, other) for one, other in pairs if one is not other and one.runs[1:]]
    note = "The first less the second, on the same draws."
    if repeat_counts := [len(one.runs) for one in every if one.runs[1:]]:
        note += (
            f" With {min(repeat_counts)} repeats, a 95% Student t interval extends "
            f"{compute_t_quantile(min(repeat_counts)):.2f} standard errors each way."
        )
    return table(
        "paired", "Paired differences", note, ["Strategy", "Against", *shown], rows, ["Against"]
    )


def _missed_titles(runs: Sequence[Run]) -> list[str]:
    limits = {run.calibration.loss.limit for run in runs}
    titles = [runs[0].calibration.loss.title(name) for name in MISSED.values()]
    return titles if len(limits) == 1 else [*titles[:-1], "Patients over limit"]


def _missed(runs: Sequence[Run]) -> list[str]:
    """Means over certified sites, since the whole image misses nothing."""
    figures = [own for run in runs for own in run.certified_figures.values()]
    given = ([getattr(own, figure) for own in figures] for figure in MISSED)
    return [percent(fmean(own)) if own and None not in own else DASH for own in given]


def missed_table(result: Result, every: Sequence[Configuration]) -> Table:
    keys = {"strategy", *varied(every)}
    header = ["Strategy", *_missed_titles([one.runs[0] for one in every])]
    rows = [Row([one.label(keys), *_missed(one.runs)]) for one in every]
    note = f"On {words.judged_on(result)}, as means over the certified sites."
    return table("missed", "What is missed, by all three measures", note, header, rows)


def structure_table(result: Result) -> Table:
    """Each structure's last run."""

    def row(run: Run) -> Row:
        made, verdict = run.calibration, run.verdict
        sizes = [own.stretch for own in run.certified_figures.values() if own.stretch]
        known = [site for site in made.sites.values() if site.status != "undisclosed"]
        certified = f"{len(known) - verdict.uncertified} of {len(known)}"
        certified += (
            f", and {verdict.sites - len(known)} undisclosed" if len(known) < verdict.sites else ""
        )
        cells = [made.structure, made.loss.name, words.alpha(made), certified, *_missed([run])]
        alarm = bool(verdict.uncertified or verdict.beyond_doubt)
        return Row([*cells, times(fmean(sizes) if sizes else None)], alarm)

    runs = [own.runs[-1] for own in result.structures.values()]
    header = ["Structure", "Controls", "α", "Sites certified", *_missed_titles(runs), "Size"]
    note = f"On {words.judged_on(result)}, as means over the certified sites."
    if len({run.calibration.loss.limit for run in runs}) > 1:
        limits = (f"{share(r.calibration.loss.limit)} for {r.calibration.structure}" for r in runs)
        note += f" The limit is {listed(limits)}."
    title = f"Each structure with {runs[-1].calibration.strategy}"
    return table("structures", title, note, header, list(map(row, runs)))


def review_table(run: Run) -> Table:
    rows = [
        Row([share(one.share), times(one.stretch), times(one.largest), str(one.uncertified)])
        for one in run.by_review
    ]
    note = (
        "Each row is this calibration made again, with that share of all cases, the most doubtful, "
        "sent to a person. Sizes are on the other calibration cases, at the certified sites."
    )
    header = ["Referred", "Mean size", "Largest site's size", "Uncertified"]
    return table("review", "Size against the share referred", note, header, rows)


def promise_table(runs: Sequence[Run]) -> Table:
    every = [(run.strategy, run.calibration) for run in runs]
    rows = [Row([name, f"{c.claim}: {c.guarantee}", c.assumption]) for name, c in every]
    header = ["Strategy", "Promise", "Assumption"]
    return table("promises", "What each strategy promises", "", header, rows)


def ensemble_table(run: Run) -> Table:
    calibration = run.calibration
    models = next(iter(calibration.sites.values())).inputs.models
    trials = run.trials or (None,) * len(calibration.candidates)

    def rate(value: float | None) -> str:
        return DASH if value is None else f"{100 * value:.2f}%"

    rows = [
        Row(
            [
                one.site or "",
                one.trajectory.describe(models),
                level_words(calibration, one) if one.threshold else f"{DASH} nothing passed",
                *map(rate, (one.risk, one.fpr)),
                *map(rate, (trial.risk, trial.fpr) if trial else (None, None)),
                "chosen" if one.chosen else "" if one.entrant else "for comparison",
            ]
        )
        for one, trial in zip(calibration.candidates, trials, strict=True)
    ]
    header = ["Site", "Trajectory", "Outline", "Risk", "FPR", "Held-out risk", "Held-out FPR", ""]
    return table("ensemble", "The trajectories in numbers", "", header, rows)


def count(value: float | None) -> str:
    """A number of sites, which may be a mean."""
    return DASH if value is None else f"{round(value, 1):g}"
