"""Split, calibrate and judge many configurations for little more than the cost of one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count
from typing import Any

import numpy as np

from fedcrc.core.case import Inputs
from fedcrc.core.doubt import Review
from fedcrc.core.levels import Scoring
from fedcrc.core.loss import Loss
from fedcrc.core.table import Tables
from fedcrc.data.building import Job, score_structures
from fedcrc.data.site_cases import SiteCases
from fedcrc.data.synthetic import Synthetic, Truth
from fedcrc.errors import FedcrcError
from fedcrc.federation.calibrating import calibrate_sites, with_cutoffs
from fedcrc.federation.calibration import Calibration, Candidate, Curves, Figures, Pick, pick
from fedcrc.federation.deciding import Question
from fedcrc.federation.judging import held_out, intervals, judge
from fedcrc.federation.replies import Ask, Reply, ask_each
from fedcrc.federation.requests import Request, Summarise
from fedcrc.federation.results import Run, Trial
from fedcrc.parallel import tracked
from fedcrc.storage import digest
from fedcrc.strategies.registry import is_built_in
from fedcrc.validation import Checked, plain
from fedcrc.workflows.populations import Populations, Repeat
from fedcrc.workflows.settings import MAX_RUNS, Settings, labelled
from fedcrc.workflows.what_if import WhatIf

_CURVES_AT_ONCE = 4000  # splits times sites times trajectories, in one round
_SPLITS_AT_ONCE = 100


@dataclass(frozen=True)
class Task:
    place: int  # among the runs
    given: Settings
    question: Question
    labels: dict[str, Any]


@dataclass(frozen=True)
class Batch(Checked):
    """The finished runs of some splits, which share their round."""

    places: tuple[int, ...]
    runs: tuple[Run, ...]
    curves: dict[int, Curves]  # of each structure's last run, by its place
    cases: str  # a digest of the tables that they came from


def run_all(
    every: Sequence[Settings],
    earlier: Iterable[Batch] = (),
    keep: Callable[[Batch], None] = lambda _: None,
    advised: Settings | None = None,
) -> tuple[list[Run], dict[str, Curves]]:
    """Every run, and the last one's curves by structure. One federation serves each population.

    `keep` is given each batch as it ends. Those in `earlier` need not be run again. The runs of
    `advised` also say what review would do.
    """
    if any(one.engine.name == "deployed" for one in every):
        raise FedcrcError("Deployed sites hold no cases out. Use engine=ray or engine=inline.")
    if sum(one.repeats * len(one.aims) for one in every) > MAX_RUNS:
        raise FedcrcError(f"Configurations times repeats are limited to {MAX_RUNS:,} runs.")
    done = {batch.places: batch for batch in earlier}
    places = count()
    numbered = [
        (one, [dict(zip(names, places, strict=False)) for names in [one.aims] * one.repeats])
        for one in every
    ]
    plans = []  # all are made first, so that one bad combination stops everything before it runs
    for group in _grouped(numbered, lambda item: _federation(item[0])):
        first = group[0][0]
        inputs = labelled(sites := first.find(first.strategy.ensemble), first.own_models)
        plans.append((sites, [task for one, at in group for task in _tasks(one, at, inputs)]))
    _refuse_shared_seeds([task for _, tasks in plans for task in tasks])
    while plans:
        _run_population(*plans.pop(0), done, keep, advised)
    runs = {i: run for b in done.values() for i, run in zip(b.places, b.runs, strict=True)}
    curves = {place: own for batch in done.values() for place, own in batch.curves.items()}
    ordered = [runs[i] for i in sorted(runs)]
    if any(own.alpha or own.loss for one in every for own in one.structures.values()):
        ordered = _without_repeats(ordered)
    return ordered, {name: curves.get(i, {}) for name, i in numbered[-1][1][-1].items()}


def _tasks(given: Settings, places: Sequence[Mapping[str, int]], inputs: Inputs) -> Iterator[Task]:
    """A repeat is the same configuration with the next seed."""
    for name, question in given.questions(len(inputs.models), inputs.hard, True).items():
        labels, scope = given.labels(name), question.scope
        assert scope.split
        for seed, at in enumerate(places, given.seed):
            seeded_scope = replace(scope, split=replace(scope.split, seed=seed))
            noise_seed = seed if question.privacy else None
            seeded_question = replace(question, scope=seeded_scope, noise_seed=noise_seed)
            yield Task(at[name], given, seeded_question, labels | {"seed": seed})


def _refuse_shared_seeds(tasks: Sequence[Task]) -> None:
    """The same draw, counted twice, would make the errors look smaller than they are."""
    repeated = [task for task in tasks if task.given.repeats > 1]
    if any(
        len({t.given.seed for t in own}) > 1 for own in _grouped(repeated, lambda t: repr(t.labels))
    ):
        raise FedcrcError(
            "Repeats take the seeds after their own, which these share. Give one seed."
        )


def _without_repeats(runs: Sequence[Run]) -> list[Run]:
    """A structure with an alpha or a loss of its own is the same along a sweep of the run's."""
    alike = _grouped(runs, lambda run: repr(run.settings))
    return [run for own in alike for i, run in enumerate(own) if run not in own[:i]]


def _federation(one: Settings) -> object:
    sites = one.sites if isinstance(one.sites, tuple) else repr(one.sites)
    structures = repr([(name, own.reading, own.within) for name, own in one.aims.items()])
    return sites, structures, one.strategy.ensemble, one.engine, one.min_cases, repr(one.partition)


def _grouped[T](items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _run_population(
    sites: Mapping[str, Sequence[SiteCases]],
    tasks: list[Task],
    done: dict[tuple[int, ...], Batch],
    keep: Callable[[Batch], None],
    advised: Settings | None,
) -> None:
    first, scopes = tasks[0].given, [task.question.scope for task in tasks]
    scorings = list(dict.fromkeys(scope.scoring for scope in scopes))
    jobs = {structure: Job(own, scorings) for structure, own in sites.items()}
    tables = score_structures(jobs, first.engine.spread)
    own = [(name, t[scorings[0]]) for each in tables.values() for name, t in each.items()]
    cases = digest([(name, t.digest, t.patients.tolist(), t.counts.sum()) for name, t in own])
    splits = [*dict.fromkeys(scope.split for scope in scopes if scope.split)]
    populations = None
    if first.partition:
        seeds = [*dict.fromkeys(split.seed for split in splits)]
        populations = Populations(first.partition, sites, tables, seeds, first.own_models)
        tables = populations.tables
    batches = _batches(tasks, len(next(iter(tables.values()))))
    if any(done[places].cases != cases for places in batches.keys() & done.keys()):
        raise FedcrcError("The cases have changed since this sweep began. Give another out.")
    # Nothing tells whether a user's code, or what it calls, has changed. Only running it does.
    rules = [*{id(task.given): task.given.strategy for task in tasks}.values()]
    built_in = all(map(is_built_in, rules)) and not any(scope.loss.is_own for scope in scopes)
    built_in = built_in and not (first.partition and first.partition.target)
    if not (left := {p: b for p, b in batches.items() if p not in done or not built_in}):
        return

    @cache
    def truth(structure: str, loss: Loss, review: Review | None) -> dict[str, Truth]:
        if isinstance(first.sites, Synthetic) and not populations:
            return first.sites.truth(sites[structure], scorings, loss, review)
        return {}

    def judged(ask: Ask, own: list[Task]) -> list[Run]:
        made = [calibrate_sites(ask, task.given.strategy, task.question) for task in own]
        scope = own[0].question.scope
        if populations:
            return _on_populations(own, made, populations.repeat(scope))
        true = truth(scope.structure, scope.loss, scope.review)
        return _on_held_out(own, made, tables[scope.structure], true, advised)

    for scope in {replace(t.question.scope, split=None) for t in tasks if not t.question.review}:
        truth(scope.structure, scope.loss, None)  # before any engine is kept waiting
    drawn = populations.drawn(splits) if populations else None
    with first.engine.federation(tables, first.min_cases, rules, scopes, drawn) as ask:
        for places, batch in tracked(left.items(), len(left), "Calibrating"):
            runs = [
                run for shared, own in _asked_together(ask, batch) for run in judged(shared, own)
            ]
            last = dict(
                sorted(zip(places, runs, strict=True), key=lambda item: item[0])[-len(sites) :]
            )
            curves = {place: run.calibration.curves for place, run in last.items()}
            bare = (replace(run, calibration=replace(run.calibration, curves={})) for run in runs)
            finished = Batch(places, tuple(bare), curves, cases)
            if places not in done:
                keep(finished)
            elif plain(finished) != plain(done[places]):
                raise FedcrcError(
                    "Your strategy, loss or partitioner has changed since this sweep began. Give "
                    "another out."
                )
            done[places] = finished


def _batches(tasks: Sequence[Task], sites: int) -> dict[tuple[int, ...], list[list[Task]]]:
    """By their places. In each, the tasks that share their summaries are together."""
    sharing = _grouped(tasks, lambda task: (task.question.scope, task.question.review))
    widest = max(len(own[0].question.scope.scoring.trajectories) for own in sharing)
    size = int(np.clip(_CURVES_AT_ONCE // (sites * widest), 1, _SPLITS_AT_ONCE))
    batches = (sharing[start : start + size] for start in range(0, len(sharing), size))
    return {tuple(task.place for own in batch for task in own): batch for batch in batches}


def _asked_together(ask: Ask, batch: Sequence[list[Task]]) -> Iterator[tuple[Ask, list[Task]]]:
    """One round has all that the batch needs. Each strategy is then given just its own part."""
    scopes = [one.scope for one in with_cutoffs(ask, [own[0].question for own in batch])]
    batch = [
        [replace(task, question=replace(task.question, scope=scope)) for task in own]
        for own, scope in zip(batch, scopes, strict=True)
    ]
    asked = [[task.question.request(task.given.strategy) for task in own] for own in batch]
    needs = [tuple(dict.fromkeys(need for one in own for need in one.needs)) for own in asked]
    first_alpha = next((one.alpha for own in asked for one in own if one.alpha), None)

    @cache
    def replies(alpha: float | None) -> list[dict[str, Reply]]:
        return ask_each(ask, [Summarise(*own, alpha) for own in zip(scopes, needs, strict=True)])

    def shared(index: int, requests: Request | Mapping[str, Request]) -> dict[str, Reply]:
        if not isinstance(requests, Summarise):
            return ask(requests)
        every = replies(requests.alpha or first_alpha)[index].items()
        own = {n: {k: v for k, v in r.arrays.items() if k in requests.needs} for n, r in every}
        return {name: Reply(reply.header, own[name]) for name, reply in every}

    return ((partial(shared, index), own) for index, own in enumerate(batch))


def _on_populations(
    tasks: Sequence[Task], made: Sequence[Calibration], repeat: Repeat
) -> list[Run]:
    runs = []
    for task, calibration in zip(tasks, map(repeat.without_empty_sites, made), strict=True):
        figures, given = repeat.figures(calibration), task.given
        true = {name: (own.risk, own.stretch or 0, own.fnr or 0) for name, own in figures.items()}
        # The simulator's own arithmetic knows neither a minimum nor a summary of one's own.
        times = () if given.min_cases or given.strategy.own_needs else given.dial
        dial = repeat.dial(given.strategy, task.question, times)
        runs.append(
            Run(
                task.labels,
                calibration,
                *judge(calibration, figures, truth=true, exact=True),
                dial=dial,
                undealt=repeat.undealt,
            )
        )
    return runs


def _on_held_out(
    tasks: Sequence[Task],
    made: Sequence[Calibration],
    tables: Tables,
    truth: Mapping[str, Truth],
    advised: Settings | None,
) -> list[Run]:
    scope = tasks[0].question.scope
    picks = [_picks(calibration, scope.scoring) for calibration in made]
    wanted = {name: sorted({at for own in picks for at in own[name]}) for name in picks[0]}
    tested = {n: held_out(tables[n][scope.scoring], n, scope, wanted[n]) for n in wanted}
    figures = {name: own for name, own in tested.items() if own}
    known = intervals(f for own in figures.values() for f in own.values())
    runs = []
    for task, calibration, own in zip(tasks, made, picks, strict=True):
        seen, given = {name: figures[name][own[name][0]] for name in figures}, task.given
        true = {n: tuple(t[scope.scoring][own[n][0]].tolist()) for n, t in truth.items()}
        trials = (_trial(calibration, scope.scoring, figures, c) for c in calibration.candidates)
        judged = judge(calibration, seen, known, true, len(given.aims))
        points = WhatIf.of(given, task.question, tables).by_review() if given is advised else ()
        runs.append(Run(task.labels, calibration, *judged, tuple(trials), points))
    return runs


def _picks(calibration: Calibration, scoring: Scoring) -> dict[str, list[Pick]]:
    """Per site: its own level first, then each candidate of an ensemble that concerns it."""
    picks = {name: [pick(calibration, scoring, name)] for name in calibration.sites}
    for candidate in calibration.candidates:
        for name in picks if candidate.site is None else [candidate.site]:
            picks[name].append(pick(calibration, scoring, name, candidate))
    return picks


def _trial(
    calibration: Calibration,
    scoring: Scoring,
    figures: Mapping[str, Mapping[Pick, Figures]],
    candidate: Candidate,
) -> Trial | None:
    names = [name for name in figures if candidate.site in (None, name)]
    if candidate.threshold is None or not names:
        return None
    seen = [figures[name][pick(calibration, scoring, name, candidate)] for name in names]
    means = np.average([(f.risk, f.fpr or 0) for f in seen], axis=0, weights=[f.n for f in seen])
    return Trial(*means.tolist())
