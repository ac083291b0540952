"""What more review, or more labelled cases, would do. It needs the case tables at hand."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from fedcrc.core.levels import Floats
from fedcrc.core.loss import own_losses
from fedcrc.core.table import CaseTable, Tables, defined, mean_of
from fedcrc.errors import FedcrcError, listed
from fedcrc.federation.answering import answer
from fedcrc.federation.calibrating import decided, delivered, with_cutoffs
from fedcrc.federation.calibration import Calibration, ReviewPoint, pick
from fedcrc.federation.deciding import Question
from fedcrc.federation.replies import Ask, Reply
from fedcrc.federation.requests import Request, Summarise
from fedcrc.report import words
from fedcrc.workflows.settings import Settings

FEWEST = 5  # patients to project from
_CAVEAT = "That is a projection, and hopeful from under 30 patients. `fedcrc plan` shows more."
_SHARES = (0, 0.05, 0.1, 0.2, 0.3)
_MORE = ((0.25, 5), (0.5, 10), (1, 20), (2, 40), (4, 80))  # times a site's patients, and at least
_ADVISED, _QUICK_DRAWS, _LIKELY = 3, 20, 0.8


@dataclass(frozen=True)
class Projection:
    """A site with further patients like its own. Sizes are over the draws that are certified."""

    more: int
    certified: float
    stretch: float | None  # the median
    stretch_low: float | None  # a tenth of the draws lie below, and a tenth above `stretch_high`
    stretch_high: float | None


@dataclass(frozen=True)
class WhatIf:
    """One structure's calibration, made again and again in this process."""

    given: Settings
    question: Question
    tables: Mapping[str, CaseTable]
    _stretches: dict[str, Floats] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, given: Settings, question: Question, tables: Tables) -> WhatIf:
        scope = question.scope
        own = {name: each[scope.scoring] for name, each in tables.items()}
        if scope.split:
            own = {name: table.part(scope.split, name) for name, table in own.items()}
        return cls(given, replace(question, scope=replace(scope, split=None, review=None)), own)

    def by_review(self) -> tuple[ReviewPoint, ...]:
        points = []
        tabled = any(table.profile.inputs.tabled for table in self.tables.values())
        for share in (
            () if tabled or self.question.privacy else sorted({*_SHARES, self.question.review})
        ):
            other = replace(self, question=replace(self.question, review=share))
            try:
                made = other._made(other._ask(self.tables))
            except FedcrcError:  # so much review leaves too few cases
                break
            served = [name for name, site in made.sites.items() if site.threshold]
            sizes = [size for name in served if (size := other._size(made, name))]
            bare, mean = len(made.sites) - len(served), fmean(sizes) if sizes else None
            points.append(ReviewPoint(share, bare, mean, max(sizes, default=None)))
        return tuple(points)

    def can_project(self, site: str) -> bool:
        return len(self.tables[site].kept(self._settled.scope.review).ill) >= FEWEST

    def referred(self, site: str) -> float | None:
        return self.tables[site].referred(self._settled.scope.review)

    def usual_more(self, site: str) -> list[int]:
        patients = len(np.unique(self.tables[site].patients))
        return [max(round(times * patients), least) for times, least in _MORE]

    def projected(self, site: str, more: Sequence[int], draws: int) -> Iterator[Projection]:
        """The site keeps its patients, and the other sites and the cut-off stay as they are.

        Each draw weighs the patients anew, as a Bayesian bootstrap does, since they are only a
        sample themselves; and then takes the further ones from them.
        """
        table, rng = self.tables[site], np.random.default_rng(self.given.seed)
        own = np.unique(table.patients)
        for count in more:
            sizes = []
            for draw_index in range(draws if count or self.question.privacy else 1):
                added = rng.choice(own, count, p=rng.dirichlet(np.ones(len(own))))
                extended_table = table.of_patients(np.append(own, added))
                sizes.append(self.size_with(site, extended_table, draw_index))
            known = [size for size in sizes if size is not None]
            middle, low, high = (
                np.quantile(known, [0.5, 0.1, 0.9]).tolist() if known else [None] * 3
            )
            yield Projection(count, len(known) / len(sizes), middle, low, high)

    def size_with(self, site: str, table: CaseTable, draw_index: int = 0) -> float | None:
        """The size, on the site's own cases, of the outline that it would get with these.

        In a private run, each `draw_index` has new noise.
        """
        known = {name: reply for name, reply in self._summaries.items() if name != site}
        try:
            ask = self._ask({**self.tables, site: table}, known)
            return self._size(self._made(ask, draw_index), site)
        except FedcrcError:  # no site has enough cases
            return None

    def advice(self, made: Calibration) -> list[str]:
        """For the first few sites that are uncertified, or whose outlines are too large."""
        needy = [
            name
            for name, own in made.sites.items()
            if self.can_project(name) and (not own.threshold or words.is_too_large(own.stretch))
        ]
        said = [self._advised(name, made.sites[name].stretch) for name in needy[:_ADVISED]]
        return [*self._describe_unedited_references(), *([*said, _CAVEAT] if said else [])]

    def _describe_unedited_references(self) -> list[str]:
        """A hard mask that was accepted unchanged as the reference shows none of its misses."""
        counts = {}
        for name, table in self.tables.items():
            if table.profile.inputs.hard:
                hit, size = table.counts[~table.empty, :, 0].swapaxes(0, 1)
                is_identical = (hit[:, 0] == size[:, 0]) & (hit[:, 0] == hit[:, -1])
                if is_identical.any():
                    counts[name] = f"{is_identical.sum()} of {len(hit)} at {name}"
        warning = (
            f"References that equal the model's mask in every voxel: {listed(counts.values())}. "
            "If nobody checked those, the FNR is underestimated: list them in data.exclude."
        )
        return [warning] if counts else []

    def _advised(self, site: str, now: float | None) -> str:
        for one in self.projected(site, self.usual_more(site), _QUICK_DRAWS):
            more = f"{one.more} more labelled patients like its own"
            if one.stretch and one.certified >= _LIKELY and one.stretch <= (now or np.inf) / 2:
                size = words.times(one.stretch)
                return f"With {more}, {site} may get outlines of about {size}."
        gain = "halve its outlines" if now else "be certified"
        return f"Even with {more}, {site} may well not {gain}."

    @cached_property
    def _settled(self) -> Question:
        return with_cutoffs(self._ask(self.tables), [self.question])[0]

    @cached_property
    def _summaries(self) -> dict[str, Reply]:
        return self._ask(self.tables)(self._settled.request(self.given.strategy))

    def _made(self, ask: Ask, draw_index: int = 0) -> Calibration:
        rule, question = self.given.strategy, self._settled
        if question.noise_seed is not None:
            question = replace(question, noise_seed=question.noise_seed + draw_index)
        return delivered(ask, rule, decided(ask, rule, [question]), figures=False)[0]

    def _size(self, made: Calibration, site: str) -> float | None:
        if not made.sites[site].threshold:
            return None
        if site not in self._stretches:
            review = self._settled.scope.review
            self._stretches[site] = mean_of(
                defined(self.tables[site].kept(review).measure("stretch"))
            )
        return float(self._stretches[site][pick(made, self.question.scope.scoring, site)])

    def _ask(
        self, tables: Mapping[str, CaseTable], known: Mapping[str, Reply] | None = None
    ) -> Ask:
        """`known` has summaries that need not be worked out again."""
        code = self.given.strategy.own_needs, own_losses([self.question.scope.loss])

        def reply(site: str, request: Request) -> Reply:
            if known and site in known and isinstance(request, Summarise):
                return known[site]
            return answer(request, site, lambda _: tables[site], self.given.min_cases, *code)

        def ask(requests: Request | Mapping[str, Request]) -> dict[str, Reply]:
            each = requests if isinstance(requests, Mapping) else dict.fromkeys(tables, requests)
            return {site: reply(site, each[site]) for site in sorted(each)}

        return ask
