"""The synthetic population: sites of FeTS-2022's sizes whose true risks are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from fedcrc.core.case import MAX_SITES, SYNTHETIC, Inputs
from fedcrc.core.doubt import Review
from fedcrc.core.levels import Floats, Scoring, margin_unit
from fedcrc.core.loss import Loss
from fedcrc.core.table import CaseTable, Measure, Profile, mean_of
from fedcrc.data.rows import counted, counts_in, lacking, recall, remember
from fedcrc.data.site_cases import SiteCases
from fedcrc.errors import FedcrcError
from fedcrc.parallel import threaded, tracked
from fedcrc.storage import digest
from fedcrc.validation import Options

FETS_SIZES = (511, 6, 15, 47, 22, 34, 12, 8, 8, 14, 11, 35, 6, 13, 30, 9, 382, 33, 35, 7)
_KINDS = 20  # of site, from easy to hard; sites of one kind share their true risk
_SPREAD = 0.15  # of the logarithm of hardness, at shift=1
SPACING = (2.0, 2.0, 2.0)
_TRUE: tuple[Measure, ...] = ("loss", "stretch", "voxels")
_DOUBTS = "doubts"  # a column that holds their bytes
_MAX_CASES = 2_000_000

Side = Annotated[int, Field(ge=8, le=512)]


Truth = dict[Scoring, Floats]  # of shape (trajectories, levels, 3): risk, stretch and FNR


@dataclass(frozen=True)
class Synthetic(Options):
    """A synthetic population: small 3-D tumours, at sites whose true risks are known.

    Attributes:
        sites: How many. None is one for each of `sizes`.
        sizes: Cases per site, repeated as needed. By default those of FeTS-2022.
        shape: Of each volume, in voxels of 2 mm.
        shift: How much sites differ. 0 makes them alike.
        seed: Of the population. A simulation's own seed only splits it.
        truth_cases: Further cases that give a site's true risk. 0 does without.
        model, models: Of "a" to "e", each with other faults. By default a, or a and b.

    Raises:
        FedcrcError: If a field is out of range, or there are over 2,000,000 cases.

    Example:
        >>> population = fedcrc.Synthetic(sizes=[60, 20, 8], shift=2, truth_cases=100)
        >>> fedcrc.simulate(population, "pooled").to_frame().n.tolist()
        [30, 10, 4]
    """

    kind: Literal["synthetic"] = "synthetic"
    sites: Annotated[int, Field(ge=1, le=MAX_SITES)] | None = None
    sizes: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(min_length=1)] = FETS_SIZES
    shape: tuple[Side, Side, Side] = (24, 24, 24)
    shift: Annotated[float, Field(ge=0, le=10)] = 1.0
    seed: Annotated[int, Field(ge=0)] = 0
    truth_cases: Annotated[int, Field(ge=0, le=100_000)] = 1000
    model: str | None = None
    models: Annotated[tuple[str, ...], Field(min_length=1, max_length=16)] | None = None
    own_models: bool = False

    def _check_together(self) -> None:
        if self.model and self.models:
            raise FedcrcError("Give data.model or data.models, not both.")
        if sum(self.site_sizes().values()) > _MAX_CASES:
            raise FedcrcError(f"The synthetic population is limited to {_MAX_CASES:,} cases.")

    def site_sizes(self) -> dict[str, int]:
        count = self.sites or len(self.sizes)
        width = max(len(str(count)), 2)
        return {f"site-{k + 1:0{width}}": self.sizes[k % len(self.sizes)] for k in range(count)}

    def find(self, ensemble: bool, structure: str = "") -> list[SiteCases]:
        names = self.models or ((self.model,) if self.model else tuple("ab" if ensemble else "a"))
        if unknown := set(names) - set("abcde"):
            raise FedcrcError(
                f"The synthetic models are a, b, c, d and e, not {min(unknown)}. For your own "
                "files, add data=folders data.root=DIR."
            )
        inputs = Inputs(names, (SYNTHETIC,) * len(names), structure=structure)
        sizes = self.site_sizes()
        pairs = enumerate(zip(sizes.values(), _hardness(self), strict=True))
        draws = (Sample((self.seed, 1, k), n, self.shape, hard, inputs) for k, (n, hard) in pairs)
        return [SiteCases(name, inputs, draw=draw) for name, draw in zip(sizes, draws, strict=True)]

    def truth(
        self,
        sites: Sequence[SiteCases],
        scorings: Sequence[Scoring],
        loss: Loss | None = None,
        review: Review | None = None,
    ) -> dict[str, Truth]:
        """Each site's curves over `truth_cases` further cases, which no site ever sees."""

        def curves(own: Sample) -> Truth:
            seed = (self.seed, 2, round(1e6 * own.hardness))
            tables = replace(own, seed=seed, count=self.truth_cases).tables(scorings, bool(review))
            return {
                scoring: np.dstack(
                    [mean_of(table.kept(review).measure(m, loss=loss)) for m in _TRUE]
                )
                for scoring, table in tables.items()
            }

        draws = {
            site.name: site.draw
            for site in sites
            if isinstance(site.draw, Sample) and self.truth_cases
        }
        kinds = {draw.hardness: draw for draw in draws.values()}
        made = tracked(threaded(curves, list(kinds.values())), len(kinds), "Measuring true risks")
        by_kind = dict(zip(kinds, list(made), strict=True))
        return {name: by_kind[draw.hardness] for name, draw in draws.items()}


@dataclass(frozen=True)
class Sample:
    """The cases of one site, or the further cases of one kind of site. They are cached as one."""

    seed: tuple[int, ...]
    count: int
    shape: tuple[int, ...]
    hardness: float
    inputs: Inputs

    def tables(self, scorings: Sequence[Scoring], doubts: bool = True) -> dict[Scoring, CaseTable]:
        _, columns = recall(key := digest(self))
        missing, doubts = lacking(columns, scorings, SPACING), doubts and _DOUBTS not in columns
        if missing or doubts:
            from fedcrc.data.checks.survey import doubt_of
            from fedcrc.data.phantoms import phantoms  # numba takes half a second to import

            count = max(self.count, 1)  # even a site without cases needs its columns
            cases = phantoms(self.seed, count, self.shape, self.hardness, self.inputs.models)
            rows, found = [], []
            for voxels in cases:
                rows.append(counted(voxels, missing))
                found += [doubt_of(voxels)] if doubts else []
            columns |= {_DOUBTS: np.array(found)[: self.count].view(np.int32)} if doubts else {}
            whole = (c for c, own in rows[0].items() if len(own) == 2)  # an ellipsoid is one part
            columns |= {c: np.array([row[c] for row in rows])[: self.count] for c in whole}
            remember(key, {}, columns)
        origin = digest(self.seed, self.count, self.shape, self.hardness)[:16]
        digests = np.array([f"{origin}{i:x}" for i in range(self.count)], str)
        millilitres, tables = np.full(self.count, math.prod(SPACING) / 1000), {}
        for scoring in scorings:
            counts = counts_in(columns, scoring, SPACING)
            assert counts is not None
            profile = Profile(self.inputs, margin_unit(scoring.sets, SPACING))
            patients = np.arange(self.count)
            own = columns[_DOUBTS].view(float) if _DOUBTS in columns else np.zeros(self.count)
            tables[scoring] = CaseTable(
                counts, patients, digests, digests, millilitres, own, profile
            )
        return tables


def _hardness(data: Synthetic) -> list[float]:
    """Evenly spaced quantiles of a log-normal law, dealt to the sites at random."""
    count, rng = len(data.site_sizes()), np.random.default_rng([data.seed, 0])
    kinds = [kind for _ in range(math.ceil(count / _KINDS)) for kind in rng.permutation(_KINDS)]
    scores = [NormalDist().inv_cdf((kind + 0.5) / _KINDS) for kind in kinds[:count]]
    return [math.exp(_SPREAD * data.shift * score) for score in scores]
