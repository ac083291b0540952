"""The base of every strategy, so that a rule is only its formula."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from logging import getLogger
from typing import Any, ClassVar, Self, get_args

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from numpy.typing import ArrayLike

from fedcrc.core.levels import Floats, Trajectory
from fedcrc.core.loss import Loss, share
from fedcrc.core.table import Summary
from fedcrc.errors import FedcrcError, listed
from fedcrc.storage import digest
from fedcrc.strategies.choice import (
    TIE,
    Choice,
    Summaries,
    Term,
    at_levels,
    first_level,
    local_bounds,
)
from fedcrc.validation import Options

Rounds = tuple[tuple[Term, ...], ...]
_NO_PROMISE = "{Controlled}, on average. This rule does not promise it."


@dataclass(frozen=True)
class Guarantee:
    """What a strategy promises, in the words that every result shows.

    Attributes:
        promise: The promise; by default there is none. `{alpha}` stands for α as a percentage,
            and `{controlled}` for the loss's words, such as "at most 10% of the liver is missed".
        assumption: What it rests on.
        per_site: Whether it is made to each site that is calibrated.
        proven: Whether it is a theorem. Results call anything else an aim, and no guarantee.
        confidence: The chance that one calibration keeps it; None if it holds only on average.
            A hospital uses these last three to tell whether a calibration is weaker than its own.

    Raises:
        Nothing of its own.

    Example:
        >>> fedcrc.Guarantee("At each site, {controlled}.", per_site=True).at(0.05)
        'At each site, at most 5% of the structure is missed.'
    """

    promise: str = _NO_PROMISE
    assumption: str = "None."
    per_site: bool = False
    proven: bool = True
    confidence: float | None = None

    def __post_init__(self) -> None:
        if self.promise == _NO_PROMISE:
            object.__setattr__(self, "proven", False)

    def at(self, alpha: float, loss: Loss | None = None, structure: str = "") -> str:
        """The promise in full."""
        controlled = (loss or Loss()).controlled(alpha, structure)
        text = self.promise.replace("{controlled}", controlled)
        text = text.replace("{Controlled}", controlled[:1].upper() + controlled[1:])
        return text.replace("{alpha}", share(alpha))


@dataclass(frozen=True)
class RiskStrategy(Strategy, Options):
    """A rule that turns the sites' summaries into a level for each, as a Flower strategy.

    A subclass is a frozen dataclass of its options, which are checked against their annotations.
    It defines `bounds`, or else `choose`, and for a summary of its own `summarise`.

    Attributes:
        needs: The summaries that sites send: any of "risk", "square", "stretch" and "fpr", and
            the names that `summarise` gives.
        guarantee: The `Guarantee` on every result. By default it promises nothing.

    Raises:
        FedcrcError: If an option is not valid, or a method gives the wrong shape.

    Example:
        >>> class WorstTenth(fedcrc.RiskStrategy):
        ...     needs = ("p90",)
        ...
        ...     def summarise(self, losses):
        ...         return {"p90": np.quantile(losses, 0.9, axis=0)}
        ...
        ...     def bounds(self, sites):
        ...         return sites.p90
        >>> site = fedcrc.testing.example_site("north", 40)
        >>> fedcrc.calibrate([site], WorstTenth()).sites["north"].status
        'calibrated'
    """

    guarantee: ClassVar[Guarantee] = Guarantee()
    needs: ClassVar[tuple[str, ...]] = ("risk",)
    ensemble: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if not isinstance(cls.guarantee, Guarantee):
            raise FedcrcError(f"{cls.__name__}.guarantee must be a fedcrc.Guarantee.")
        if not isinstance(cls.needs, tuple):
            raise FedcrcError(f'{cls.__name__}.needs must be a tuple, such as ("risk",).')

    def bounds(self, sites: Summaries) -> Floats:
        """The risk bound per level, with shape (sites, levels), or (levels,) for all alike."""
        raise FedcrcError(f"{type(self).__name__} must define `bounds` or `choose`.")

    def choose(self, sites: Summaries, alpha: float) -> Choice:
        """A level for each site. By default, the first whose bound is at most alpha."""
        bounds, shape = np.asarray(self.bounds(sites)), (len(sites.names), sites.levels)
        if bounds.dtype.kind != "f" or bounds.shape not in (shape, shape[1:], (1, sites.levels)):
            raise FedcrcError(
                f"{type(self).__name__}.bounds must give floats of shape {shape} or {shape[1:]}, "
                f"not {bounds.dtype} of shape {bounds.shape}."
            )
        if np.any(bounds[..., 0] < bounds[..., -1] - 1e-6):
            raise FedcrcError(f"{type(self).__name__}.bounds must fall as the sets grow.")
        return Choice(
            first_level(np.broadcast_to(bounds, shape), alpha), weights=self.weights(sites)
        )

    def summarise(self, losses: Floats) -> Mapping[str, ArrayLike]:
        """At a simulated site: from losses of shape (patients, levels), curves of (levels,)."""
        return {}

    def sums(self) -> Rounds | None:
        """Of a built-in rule: all that it needs of other sites, beside their number.

        A round's terms may use the totals of earlier ones. None: it needs each site's curves.
        """
        return None

    def weights(self, sites: Summaries) -> Floats | None:
        """The share that each site's own cases have in its bound."""
        return None

    def trajectories(self, models: int) -> tuple[Trajectory, ...]:
        """Several models are blended evenly."""
        return (Trajectory(((1 / models,) * models,)),)

    def promise(self) -> Guarantee:
        """The guarantee under these options."""
        return self.guarantee

    def shortage(self, count: int, sites: Summaries, alpha: float) -> str | None:
        """Why a site of `count` patients cannot be certified however good the model is."""
        return None

    @property
    def name(self) -> str:
        return re.sub(r"(?<!^)(?=[A-Z])", "_", type(self).__name__).lower()

    @property
    def own_needs(self) -> dict[str, Self]:
        """Its own summaries, under names that no other strategy or options would give them."""
        own = [need for need in self.needs if need not in get_args(Summary)]
        has_own = type(self).summarise is not RiskStrategy.summarise
        if has_own != bool(own) or {*own} & {*dir(Summaries), *Summaries.__annotations__}:
            raise FedcrcError(
                f"{type(self).__name__}.needs may hold {listed(get_args(Summary))}. For another "
                'summary, define `summarise`, and list its result under a new name, such as "p90".'
            )
        return {f"{digest(id(type(self)), self)[:12]}.{need}": self for need in own}

    @property
    def requested(self) -> tuple[str, ...]:
        return (*(need for need in self.needs if need in get_args(Summary)), *self.own_needs)

    def decide(self, sites: Summaries, alpha: float) -> Choice:
        """`choose`, between the checks that no subclass can leave out."""
        Options.__post_init__(self)
        choice = self.choose(sites, alpha)
        if not isinstance(choice, Choice):
            raise FedcrcError(f"{type(self).__name__}.choose must give a fedcrc.Choice.")
        choice = choice.checked(sites)
        if choice.own_cases is None and "risk" in self.needs:
            own = at_levels(local_bounds(sites.count, sites.risk), choice.levels)
            choice = replace(choice, own_cases=own <= alpha + TIE)
        return choice

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord | None = None,
        num_rounds: int = 1,
        timeout: float = 600,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        should_stop: Callable[[int, Result], bool] | None = None,
    ) -> Result:
        """`fedcrc.flower.calibrate`, with its `sites` and `alpha` in `train_config`.

        The result's arrays map each certified site to its (trajectory, level).
        """
        from fedcrc.workflows.own_app import start

        return Result(arrays=start(self, grid, initial_arrays, timeout, train_config or {}))

    # Flower's own loop hands `aggregate_train` neither the grid nor the sites that had to answer.
    # So its first round is the whole of `start`, and nothing is left for the loop to send.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if server_round == 1:
            vars(self)["_levels"] = self.start(grid, arrays, train_config=config).arrays
        return []

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return vars(self).pop("_levels", None), None

    def configure_evaluate(self, *_: Any, **__: Any) -> Iterable[Message]:
        return []

    def aggregate_evaluate(self, *_: Any, **__: Any) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        getLogger("flwr").info("%r", self)


def too_few(count: int, least: float, what: str, alpha: float) -> str | None:
    """The reason for `shortage`, where `count` is under `least`."""
    whole = math.ceil(least - 1e-9)
    if count >= whole:
        return None
    return f"this strategy needs {whole} {what} at alpha = {alpha:g}, and there are {count}"
