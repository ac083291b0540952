"""What a strategy is given, the sites' summaries, and what it decides: a level for each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedcrc.core.levels import MAX_LEVELS, Alpha, Floats, Share, Trajectory
from fedcrc.core.table import Summary
from fedcrc.errors import FedcrcError
from fedcrc.validation import Checked

Means = Mapping[str, Floats]
# Sums over all sites, by the name of their `Term`: flat, and in its steps.
Totals = dict[str, tuple[Annotated[int, Field(ge=0, lt=2**63)], ...]]


@dataclass(frozen=True)
class Term:
    """Something of which a rule needs only the sum over the sites.

    Each site rounds it up to a step that all share. Steps of a site's own, such as a hundredth
    over its count, would leave a remainder in the sum by which its part could be told.
    """

    name: str
    needs: tuple[Summary, ...]
    steps: int  # to a unit
    of: Callable[[Summaries, float], Floats]  # from the sites and alpha, a row for each site

    def in_steps(self, sites: Summaries, alpha: float) -> NDArray[np.uint64]:
        """The sum of these sites' rows."""
        rows = np.ceil(self.of(sites, alpha) * self.steps - 1e-6).astype(np.uint64)
        return np.asarray(rows.sum(axis=0))


SITES = Term("sites", (), 1, lambda sites, _: np.ones(len(sites.names)))
PATIENTS = Term("patients", (), 1, lambda sites, _: sites.count.astype(float))
LOSSES = Term("losses", ("risk",), 100, lambda sites, _: sites.times_count("risk"))
RISKS = Term("risks", ("risk",), 10**4, lambda sites, _: sites.risk)


@dataclass(frozen=True)
class Folds(Checked):
    """What a site needs in order to try shrinking toward the other sites, per n0."""

    alpha: Alpha
    n0: Annotated[tuple[float, ...], Field(max_length=100)]
    others_count: Annotated[int, Field(ge=0)]
    others_risk: Annotated[tuple[Share, ...], Field(max_length=MAX_LEVELS)]
    correction: bool = True


@dataclass(frozen=True, eq=False)
class Summaries:
    """What the sites that have cases sent, as a strategy's `bounds` and `choose` get it.

    Each summary in the strategy's `needs` is an attribute of shape (sites, levels): `risk` (the
    mean loss), `square` (the mean squared loss), `stretch` (the outline's size over the
    structure's), `fpr`, and any of the strategy's own. Levels run from the smallest outline to the
    whole image.

    Attributes:
        names: The sites, in the order of the rows.
        count: Each site's patients, with shape (sites,).
        levels: The number of levels.
        site_count: The number of sites.
        total: All sites' patients.
        pooled_risk: The mean loss over all of them, with shape (levels,).

    Raises:
        FedcrcError: On asking for a summary that is not in `needs`.

    Example:
        >>> class Peek(fedcrc.Local):
        ...     def bounds(self, sites):
        ...         print(sites.count, sites.risk.shape)
        ...         return super().bounds(sites)
        >>> _ = fedcrc.calibrate([fedcrc.testing.example_site("north", 30)], Peek())
        [30] (1, 200)
    """

    names: tuple[str, ...]
    count: NDArray[np.int64]
    levels: int
    arrays: Means  # curves are (sites, trajectories, levels) here
    trajectories: tuple[Trajectory, ...] = (Trajectory(),)
    cross_validate: Callable[[Mapping[str, Folds]], list[Means]] | None = None  # a further round
    as_sent: bool = False  # so sums over the sites are rounded too
    sealed_totals: Totals | None = None  # with these, the rows are only one site's own, or none

    @classmethod
    def of(
        cls,
        sent: Mapping[str, tuple[int, Means]],
        levels: int,
        trajectories: tuple[Trajectory, ...],
    ) -> Summaries:
        """From each site's count and means. Those without cases get no row."""
        names = tuple(sorted(name for name, (count, _) in sent.items() if count))
        arrays = dict.fromkeys(get_args(Summary), np.zeros((0, len(trajectories), levels)))
        if means := [sent[name][1] for name in names]:
            # A strategy's own summary travels under a prefix that tells it from other strategies'.
            arrays = {k.rpartition(".")[2]: np.array([m[k] for m in means]) for k in means[0]}
        counts = np.array([sent[name][0] for name in names], np.int64)
        return cls(names, counts, levels, arrays, trajectories)

    def curves(self, name: str) -> Floats:
        """A summary along every trajectory, with shape (sites, trajectories, levels)."""
        if name not in self.arrays:
            raise FedcrcError(f"The strategy uses the summary {name!r}: add it to its `needs`.")
        return self.arrays[name]

    def __getattr__(self, name: str) -> Floats:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.curves(name)[:, 0]

    def times_count(self, name: str) -> Floats:
        """`curves`, as sums over each site's patients."""
        return np.asarray(self.count[:, None, None] * self.curves(name))

    def summed(self, term: Term, alpha: float = 0) -> Floats:
        """Over all sites: the one place where a sealed run differs from a simulated one."""
        if self.sealed_totals is not None:
            shape = term.of(self, alpha).shape[1:]
            return np.asarray(np.reshape(self.sealed_totals[term.name], shape) / term.steps)
        if self.as_sent:
            return term.in_steps(self, alpha) / term.steps
        return np.asarray(term.of(self, alpha).sum(axis=0))

    @property
    def site_count(self) -> int:
        return int(self.summed(SITES))

    @property
    def total(self) -> int:
        return int(self.summed(PATIENTS))

    @property
    def pooled_risk(self) -> Floats:
        return np.asarray(self.summed(LOSSES)[0] / self.total)


def require_cases(sites: int) -> None:
    if not sites:
        raise FedcrcError(
            "No site has labelled cases with the structure, or enough of them to send a "
            "summary. There is nothing to calibrate on."
        )


Indices = NDArray[np.int64]
TIE = 1e-12  # a bound that equals alpha passes, however it was rounded


@dataclass(frozen=True)
class Tested:
    """The smallest set that passed along one trajectory, for one site or (None) for all."""

    site: str | None
    trajectory: int
    level: int
    risk: float
    fpr: float
    chosen: bool
    entrant: bool


@dataclass(frozen=True, eq=False)
class Choice:
    """What a strategy's `choose` returns. Arrays have shape (sites,), in the order of the names.

    Attributes:
        levels: Each site's level, from 0. None, or the last level, means uncertified.
        own_cases: Whether a site's own cases support its level.
        weights: The share that each site's own cases were given.
        new_site: The level for a site without labels, where the rule has one.
        learned: Numbers to keep in the calibration, by name.
        unlike: Whether a site is so much worse than the rest that it may not borrow from them.
        trajectories, tested: Of an ensemble: each site's, and all that were tested.

    Raises:
        FedcrcError: When it is used, unless it has a valid level for each site.

    Example:
        >>> class Middle(fedcrc.RiskStrategy):
        ...     def choose(self, sites, alpha):
        ...         return fedcrc.Choice([1 if n >= 2 else None for n in sites.count])
        >>> fedcrc.choose_levels({"a": [[1, 0, 0], [1, 0, 0]], "b": [[1, 0, 0]]}, Middle())
        {'a': 1, 'b': None}
    """

    levels: Indices
    own_cases: NDArray[np.bool_] | None = None
    weights: Floats | None = None
    new_site: int | None = None
    trajectories: Indices | None = None
    learned: Mapping[str, float] = field(default_factory=dict)
    tested: tuple[Tested, ...] = ()
    unlike: NDArray[np.bool_] | None = None

    def checked(self, sites: Summaries) -> Choice:
        """A user's own strategy may give a list, and None for uncertified."""
        last = sites.levels - 1
        given = [last if one is None else one for one in np.atleast_1d(self.levels)]
        levels = np.array(given) if given else np.zeros(0, int)
        fits = levels.shape == sites.count.shape and levels.dtype.kind in "iu"
        if (
            not fits
            or np.any((levels < 0) | (levels > last))
            or self.new_site not in (None, *range(last + 1))
        ):
            raise FedcrcError(
                f"A Choice needs a level for each of the {len(sites.names)} sites: a whole number "
                f"from 0 to {last}, or None for uncertified."
            )
        return replace(self, levels=levels)


def first_level(bounds: Floats, alpha: float) -> Indices:
    """Along the last axis, the first level whose bound is at most alpha, or else the last."""
    passed = bounds <= alpha + TIE
    passed[..., -1] = True
    return np.asarray(passed.argmax(axis=-1))


def local_bounds(count: NDArray[np.int64], risk: Floats) -> Floats:
    """(n R + 1) / (n + 1): conformal risk control on one site's cases."""
    n = count[:, None]
    return (n * risk + 1) / (n + 1)


def at_levels(curves: Floats, levels: Indices) -> Floats:
    """Each site's curve at that site's level."""
    return curves[np.arange(len(levels)), levels]
