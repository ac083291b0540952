"""Finds a strategy by its name or its class path, and checks its options."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cache
from typing import Any

from fedcrc.errors import FedcrcError, listed, nearest
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import LOSSES, PATIENTS, SITES, Term
from fedcrc.validation import imported, parse

NAMES = (
    "pooled",
    "mixture",
    "local",
    "equal_weight",
    "threshold_average",
    "new_site",
    "shrinkage",
    "conservative",
    "lagrangian",
    "hierarchical",
    "ltt_ensemble",
)


def build_strategy(target: object, options: Mapping[str, Any]) -> RiskStrategy:
    """`target` is a strategy, one of `NAMES`, or a path such as `my_rules.Worst`."""
    if isinstance(target, RiskStrategy):
        if options:
            raise FedcrcError(
                f"{listed(options)} is no setting. Give a strategy's options with its name, or "
                "to its class, not to both."
            )
        return target
    if isinstance(target, type):
        raise FedcrcError(f"Give an instance, as {target.__name__}(), not the class.")
    if not isinstance(target, str):
        raise FedcrcError(f"strategy must be one name or one RiskStrategy, not {target!r:.80}.")
    if target in NAMES:
        target = f"fedcrc.strategies.{target}.{target.title().replace('_', '')}"
    if "." not in target:
        raise FedcrcError(f"There is no strategy {target}. {nearest(target, NAMES)}")
    kind = imported(target, "strategy")
    if not (isinstance(kind, type) and issubclass(kind, RiskStrategy)):
        raise FedcrcError(f"{target} is not a subclass of fedcrc.RiskStrategy.")
    known = [field.name for field in fields(kind)]
    for key in options.keys() - known:
        hint = nearest(key, known) if known else "It has none."
        raise FedcrcError(f"The strategy {kind.__name__} has no option {key}. {hint}")
    return parse(kind, dict(options), "strategy")


def is_built_in(strategy: RiskStrategy) -> bool:
    return type(strategy).__module__.startswith("fedcrc.strategies.")


def is_sealable(strategy: RiskStrategy) -> bool:
    """Whether a site can work it out from totals. It holds no user's subclass, so not those."""
    return is_built_in(strategy) and strategy.sums() is not None


def validate_private_strategy(strategy: RiskStrategy) -> None:
    """Raise unless `strategy` needs only the patient count and the loss sum of other sites."""
    if not is_sealable(strategy) or strategy.sums() != ((PATIENTS, LOSSES),):
        option = " with n0=loso" if getattr(strategy, "n0", None) == "loso" else ""
        raise FedcrcError(
            f"The strategy {strategy.name}{option} does not support privacy.epsilon. Use "
            "strategy=mixture, pooled or shrinkage, whose only total is the sum of the losses."
        )


@cache
def known_terms() -> dict[str, Term]:
    """All that a site can be asked to add."""
    rounds = (terms for name in NAMES for terms in build_strategy(name, {}).sums() or ())
    return {term.name: term for terms in ((SITES,), *rounds) for term in terms}
