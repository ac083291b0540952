"""Two steps on their own, with no site and no federation: counts, and levels from any losses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedcrc.core.levels import Alpha, Floats
from fedcrc.data.case import as_array, is_picture
from fedcrc.data.labels import whole_labels
from fedcrc.data.maps import checked_map, is_grey
from fedcrc.errors import FedcrcError, public
from fedcrc.strategies.choice import Summaries, require_cases
from fedcrc.validation import parse

if TYPE_CHECKING:
    from fedcrc.strategies.base import RiskStrategy

_FAINT = {1: 15, 2: 255}  # by bytes per grey value: peaks up to here look like labels
_SLACK = 1e-9


@dataclass(frozen=True, eq=False)
class CaseScore:
    fnr: Floats
    fpr: Floats
    size: NDArray[np.int64]


def score_case(probabilities: ArrayLike, mask: ArrayLike, thresholds: ArrayLike) -> CaseScore:
    """Score the sets `probabilities >= t` against a mask, for many thresholds in one pass.

    It frees the GIL, so threads can score cases side by side.

    Args:
        probabilities: An array or tensor of any shape: floats in [0, 1], or uint8 or uint16 grey
            values over the type's maximum.
        mask: Of the same shape. Every label above 0 counts, and soft edges are cut at half.
        thresholds: Descending, within [0, 1], with shape (levels,).

    Returns:
        `fnr` (the share of the structure missed; NaN for an empty mask), `fpr` and `size` (in
        voxels), each with shape (levels,).

    Raises:
        FedcrcError: If the shapes differ, or the values are no probabilities, mask or thresholds.

    Example:
        >>> score = fedcrc.score_case([[0.9, 0.4], [0.6, 0.0]], [[1, 1], [0, 0]], [0.8, 0.5, 0.3])
        >>> score.fnr.tolist(), score.fpr.tolist(), score.size.tolist()
        ([0.5, 0.5, 0.0], [0.0, 0.5, 0.5], [1, 2, 3])
    """
    from fedcrc.core.kernel import count_at_least
    from fedcrc.core.sets import in_memory_order

    values, truth = np.atleast_1d(as_array(probabilities), as_array(mask))
    levels = np.asarray(as_array(thresholds), np.float64)
    if not values.size:
        raise FedcrcError("probabilities is empty.")
    if values.shape != truth.shape:
        raise FedcrcError(
            f"probabilities and mask need one shape, not {values.shape} and {truth.shape}."
        )
    if levels.ndim != 1 or not (
        np.all((levels >= 0) & (levels <= 1)) and np.all(np.diff(levels) <= 0)
    ):
        raise FedcrcError("thresholds must be one descending row of numbers within [0, 1].")
    if truth.dtype.kind not in "buif":
        raise FedcrcError("mask must hold booleans or whole-number labels.")
    if truth.dtype != bool:
        truth = whole_labels(truth, "mask", picture=is_picture(truth)) > 0
    if values.dtype not in (np.float16, np.float32, np.float64):
        values = _probabilities(values)
    _, (values, truth) = in_memory_order(values, truth)
    (hit, size), in_range = count_at_least(values, truth, levels)
    if not in_range:  # the kernel clips; this refuses NaN and logits
        _probabilities(values)
    truth_size, rest = hit[-1], size[-1] - hit[-1]
    fnr = (truth_size - hit[:-1]) / (truth_size or np.nan)
    return CaseScore(fnr, (size - hit)[:-1] / max(rest, 1), size[:-1])


def _probabilities(values: Any) -> Any:
    source, remedy = "The array of probabilities", "Give floats in [0, 1], and logits a sigmoid."
    if is_grey(values) and 0 < values.max() <= _FAINT[values.itemsize]:
        raise FedcrcError(f"{source} holds labels up to {values.max()}. {remedy}")
    return checked_map(values, "probabilities", source, remedy)


@public
def choose_levels[Name](
    losses: Mapping[Name, ArrayLike],
    strategy: "str | RiskStrategy" = "hierarchical",  # noqa: UP037
    alpha: float = 0.1,
    *,
    sizes: Mapping[Name, ArrayLike] | None = None,
    **options: Any,
) -> dict[Name, int | None]:
    """Run a strategy on losses of your own, without the rounding that a site applies.

    Args:
        losses: By site, with shape (cases, levels). They lie in [0, 1] and never rise along a row.
            The last column stands for the whole image. A site without labels has no rows.
        strategy: A `RiskStrategy`, or its name.
        alpha: The mean loss that is allowed.
        sizes: Shaped like `losses`: what `lagrangian` and `n0="loso"` keep small. By default,
            the column's index.
        **options: Of a strategy that is given by name.

    Returns:
        Each site's column, or None if it is uncertified.

    Raises:
        FedcrcError: If the losses are not as described, or an option is not valid.

    Example:
        >>> curve = np.linspace(1, 0, 11) ** 4
        >>> fedcrc.choose_levels({"a": [curve] * 80, "b": [curve] * 4}, "local", alpha=0.1)
        {'a': 5, 'b': None}
    """
    from fedcrc.federation.answering import summarise  # Flower is slow to import
    from fedcrc.strategies.registry import build_strategy
    from fedcrc.strategies.shrinkage import cross_validate

    rule, alpha = build_strategy(strategy, options), parse(cast(Any, Alpha), alpha, "alpha")
    if not isinstance(losses, Mapping) or not isinstance(sizes, Mapping | None):
        raise FedcrcError("losses and sizes must map each site to its array: {'north': array}.")
    tables = {repr(name): _table(name, loss, sizes) for name, loss in losses.items()}
    if len(widths := {loss.shape[1] for loss, _ in tables.values()}) != 1:
        raise FedcrcError(f"There must be sites, all with one number of levels: {sorted(widths)}.")
    (levels,) = widths

    def means(loss: Floats, size: Floats) -> dict[str, Floats]:
        def measures(name: str) -> Floats:
            return (loss if name == "loss" else size)[:, None]

        return summarise(rule.requested, alpha, measures, lambda own, _: own, rule.own_needs)

    sent = {name: (len(own[0]), means(*own)) for name, own in tables.items() if len(own[0])}
    require_cases(len(sent))
    sites = replace(
        Summaries.of(sent, levels, rule.trajectories(1)),
        cross_validate=lambda folds: [cross_validate(own, *tables[n]) for n, own in folds.items()],
    )
    choice = rule.decide(sites, alpha)
    chosen = dict(zip(sites.names, choice.levels.tolist(), strict=True))
    found = {name: chosen.get(repr(name), choice.new_site) for name in losses}
    return {name: None if level == levels - 1 else level for name, level in found.items()}


def _table(
    site: Any, losses: ArrayLike, sizes: Mapping[Any, ArrayLike] | None
) -> tuple[Floats, Floats]:
    loss = np.asarray(as_array(losses), np.float64)
    if loss.ndim != 2 or loss.shape[1] < 2:
        raise FedcrcError(
            f"The losses of site {site} have shape {loss.shape}, not (cases, at least 2 levels)."
        )
    if loss.size and not -_SLACK <= loss.min() <= loss.max() <= 1 + _SLACK:
        raise FedcrcError(
            f"The losses of site {site} run from {loss.min():g} to {loss.max():g}, not within "
            "[0, 1]. Leave out cases with an empty mask, whose FNR is NaN."
        )
    rises = loss[:, 1:] > loss[:, :-1]
    if np.any(loss[:, 1:][rises] > loss[:, :-1][rises] + _SLACK):
        raise FedcrcError(
            f"The losses of site {site} rise along a row. Order the levels from the smallest set "
            "to the whole image."
        )
    levels = loss.shape[1]
    size = np.arange(levels) / levels if sizes is None else np.asarray(sizes.get(site), float)
    if size.shape not in (loss.shape, (levels,)) or not np.isfinite(size).all():
        raise FedcrcError(f"The sizes of site {site} must be finite, with shape {loss.shape}.")
    return loss, np.broadcast_to(size, loss.shape)
