"""What every strategy must do, the example of a user's own included."""

import re
from dataclasses import asdict, dataclass, replace

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcrc import Choice, FedcrcError, RiskStrategy, choose_levels
from fedcrc.core.levels import Scoring
from fedcrc.data.building import score_sites
from fedcrc.data.synthetic import Synthetic
from fedcrc.federation.answering import answer
from fedcrc.federation.calibrating import calibrate_sites
from fedcrc.federation.deciding import Question
from fedcrc.flower.engines import Engine
from fedcrc.strategies.hierarchical import Hierarchical
from fedcrc.strategies.lagrangian import Lagrangian
from fedcrc.strategies.local import Local
from fedcrc.strategies.ltt_ensemble import LttEnsemble
from fedcrc.strategies.pooled import Pooled
from fedcrc.strategies.registry import NAMES, build_strategy
from fedcrc.strategies.shrinkage import Shrinkage
from fedcrc.testing import check_strategy
from fedcrc.validation import plain
from fedcrc.workflows.sweeping import simulate
from tests.helpers import ROOT

VARIANTS = {
    **{name: (name, {}) for name in NAMES},
    "uncorrected": ("shrinkage", {"correction": False}),
    "loso": ("shrinkage", {"n0": "loso"}),
    "capped": ("lagrangian", {"cap": 0.03}),
    "strict": ("hierarchical", {"strict": True}),
    "holm_per_site": ("ltt_ensemble", {"testing": "holm", "per_site": True}),
}
# These learn n0, or share out the risk, anew for each alpha.
BY_DESIGN = {key: ["monotone"] for key in ("loso", "hierarchical", "strict", "capped")}
BY_DESIGN |= {"uncorrected": ["one_case"], "quantile": ["one_case"]}
BY_DESIGN["lagrangian"] = ["hopeless"]  # sites on the whole image pay for others far over alpha
LEVELS = 30


@pytest.fixture(scope="module")
def strategies():
    built = {key: build_strategy(*variant) for key, variant in VARIANTS.items()}
    guide, names = (ROOT / "docs/own-strategy.md").read_text(), {"__name__": "own"}
    for example in re.findall(r"```python\n(# \w+.py.*?)```", guide, re.S):
        exec(compile(example, "guide", "exec", dont_inherit=True), names)
    return built | {"own": names["WorstSite"](), "quantile": names["Quantile"]()}


def losses(sizes, seed):
    rng = np.random.default_rng(seed)
    powers = [rng.lognormal(rng.normal(1.5, 0.4), 0.8, (n, 1)) for n in sizes]
    return {f"s{k}": np.linspace(1, 0, LEVELS) ** power for k, power in enumerate(powers)}


@pytest.mark.parametrize("key", [*VARIANTS, "own", "quantile"])
def test_it_keeps_the_contract_but_for_what_it_fails_by_design(strategies, key):
    check_strategy(strategies[key], skip=BY_DESIGN.get(key, ()))


@pytest.mark.parametrize(
    ("key", "check"), [("uncorrected", "one_case"), ("lagrangian", "hopeless")]
)
def test_what_is_skipped_does_fail(strategies, key, check):
    with pytest.raises(AssertionError, match=f"fails {check}:"):
        check_strategy(strategies[key])


class Uncorrected(Local):
    def bounds(self, sites):
        return sites.risk + (sites.count[:, None] == 1)


class PooledForEach(Pooled):
    guarantee = Local.guarantee


class Overconfident(Local):
    guarantee = replace(Local.guarantee, confidence=0.95)


class FirstIsSpecial(Local):
    def bounds(self, sites):
        return super().bounds(sites) + 0.1 * (np.arange(len(sites.names)) == 0)[:, None]


class Backwards(Local):
    def choose(self, sites, alpha):
        return super().choose(sites, 0.05 if alpha == 0.25 else alpha)


class Timid(Local):
    def bounds(self, sites):
        return super().bounds(sites) + 1


@pytest.mark.parametrize(
    ("kind", "check"),
    [
        (Uncorrected, "guarantee"),
        (PooledForEach, "guarantee"),
        (Overconfident, "guarantee"),
        (FirstIsSpecial, "order"),
        (Backwards, "monotone"),
        (Timid, "large_site"),
    ],
)
def test_the_suite_finds_a_rule_that_breaks_it(kind, check):
    with pytest.raises(AssertionError, match=f"^\\w+ fails {check}: .*$"):
        check_strategy(kind())


@pytest.mark.parametrize("key", [*VARIANTS, "own"])
@settings(max_examples=10)
@given(st.lists(st.integers(1, 80), min_size=1, max_size=12), st.integers(0, 999))
def test_the_order_and_names_of_sites_and_cases_do_not_matter(strategies, key, sizes, seed):
    sites = losses(sizes, seed)
    shuffled = {-k: loss[::-1] for k, loss in reversed(list(enumerate(sites.values())))}
    first, second = (choose_levels(s, strategies[key], 0.2) for s in (sites, shuffled))
    assert list(first.values()) == list(second.values())[::-1]


def test_both_simulated_engines_agree_with_direct_calls_on_every_strategy(strategies):
    sites = Synthetic(sizes=(60, 25, 0, 3, 9, 40, 12, 12, 30, 20, 15, 7)).find(False)
    tables, rules = score_sites(sites, [Scoring()]), strategies.values()
    own = {need: rule for one in rules for need, rule in one.own_needs.items()}

    def calibrations(ask):
        made = [calibrate_sites(ask, strategy, Question(0.3)) for strategy in rules]
        return [(one, one.figures, one.curves) for one in made]

    def direct(requests):
        each = requests if isinstance(requests, dict) else dict.fromkeys(tables, requests)
        return {
            name: answer(each[name], name, lambda _, n=name: tables[n][Scoring()], 0, own)
            for name in each
        }

    expected = calibrations(direct)
    assert all(any(s.threshold for s in made.sites.values()) for made, *_ in expected)
    for name in ("inline", "ray"):
        with Engine(name).federation({"": tables}, 0, rules) as ask:
            assert calibrations(ask) == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: LttEnsemble(delta=10),
        lambda: LttEnsemble(testing="fixed-sequence"),
        lambda: replace(LttEnsemble(), p_value="exact"),
        lambda: Hierarchical(confidence=95),
        lambda: Hierarchical(0.95, "maybe"),
        lambda: Shrinkage(n0=-1),
        lambda: Shrinkage(n0=float("nan")),
        lambda: Lagrangian(cap=2),
    ],
)
def test_options_are_checked_however_the_strategy_is_made(make):
    with pytest.raises(FedcrcError, match=r"^\w+=\S+ is not valid"):
        make()


def test_so_are_those_of_a_users_own_even_past_its_own_post_init(strategies):
    @dataclass(frozen=True)
    class Mine(Local):
        slack: float = 0

        def __post_init__(self):
            pass

    with pytest.raises(FedcrcError, match="slack=much is not valid"):
        type(strategies["own"])(slack="much")
    with pytest.raises(FedcrcError, match="slack=much is not valid"):
        choose_levels(losses([9], 0), Mine("much"))
    assert LttEnsemble(blends=[[0.5, 0.5]]).blends == ((0.5, 0.5),)


def test_a_summary_of_ones_own_is_what_the_rule_sees(strategies):
    sites, kind = losses([50, 20], 0), type(strategies["quantile"])
    for share in (0.5, 0.9):
        expected = {
            n: int((np.quantile(own, share, axis=0) <= 0.1).argmax()) for n, own in sites.items()
        }
        assert choose_levels(sites, kind(share)) == expected
    population = Synthetic(sizes=(60, 30), truth_cases=0)
    together = simulate(population, [kind(0.5), kind(0.9)]).runs
    assert [run.sites for run in together] == [
        simulate(population, kind(q)).runs[0].sites for q in (0.5, 0.9)
    ]
    assert together[0].sites != together[1].sites


@pytest.mark.parametrize("name", NAMES)
def test_the_yaml_holds_every_option_with_its_default(name):
    options = yaml.safe_load((ROOT / f"conf/strategy/{name}.yaml").read_text())
    strategy = build_strategy(name, {})
    assert build_strategy(options.pop("_target_"), options) == strategy
    assert options == plain(strategy) and options.keys() == asdict(strategy).keys()


@pytest.mark.parametrize(
    ("sites", "arguments", "cause"),
    [
        ({"a": [[0.1, 0.5, 0]]}, {}, "rise"),
        ({"a": [[2, 0.5, 0]]}, {}, "within"),
        ({"a": [[np.nan, 0.5, 0]]}, {}, "within"),
        ({"a": [0.5, 0]}, {}, "shape"),
        ({"a": [[1, 0]], "b": [[1, 0, 0]]}, {}, "one number of levels"),
        ({}, {}, "must be sites"),
        ({"a": [[1, 0]]}, {"alpha": 10}, "less than 1"),
        ({"a": [[1, 0]]}, {"strategy": "polled"}, "Did you mean pooled"),
        ({"a": [[1, 0]]}, {"strategy": "shrinkage", "n0": -1}, "greater than or equal to 0"),
        ({"a": [[1, 0]]}, {"strategy": "local", "n0": 1}, "no option n0"),
    ],
)
def test_bad_losses_and_options_are_refused(sites, arguments, cause):
    with pytest.raises(FedcrcError, match=cause):
        choose_levels(sites, **arguments)


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"bounds": lambda _, sites: sites.risk <= 0.1}, "must give floats"),
        ({"bounds": lambda _, sites: 0.05}, "must give floats"),
        ({"bounds": lambda _, sites: sites.risk.mean(1, keepdims=True)}, "must give floats"),
        ({"bounds": lambda _, sites: 1 - sites.risk}, "must fall"),
        ({"bounds": lambda _, sites: sites.square}, "add it to its `needs`"),
        ({"choose": lambda *_: Choice([-1, 2])}, "whole number from 0"),
        ({"choose": lambda *_: Choice([3])}, "each of the 2 sites"),
        ({"choose": lambda *_: [1, 2]}, "must give a fedcrc.Choice"),
        ({"needs": ("p90",)}, "define `summarise`"),
        ({"needs": ("p90",), "summarise": lambda _, own: own.max(0)}, "summarise must give"),
        ({"needs": ("p90",), "summarise": lambda _, own: {"p90": own}}, "summarise must give"),
        ({"needs": ("p90",), "summarise": lambda _, own: {"p9": own[0]}}, "summarise must give"),
        ({"summarise": lambda _, own: {"risk": own[0]}}, "under a new name"),
        ({"needs": ("count",), "summarise": lambda _, own: {"count": own[0]}}, "under a new name"),
        ({"needs": ("q",), "summarise": lambda _, own: {"q": own[0], "risk": 0}}, "no built-in"),
        ({"needs": "risk"}, "must be a tuple"),
        ({"guarantee": "Safe"}, "must be a fedcrc.Guarantee"),
        ({}, "must define"),
    ],
)
def test_a_slip_in_a_users_own_strategy_gives_no_level(members, cause):
    with pytest.raises(FedcrcError, match=cause):
        choose_levels(losses([9, 9], 0), type("Mine", (RiskStrategy,), members)())


def test_a_users_own_choice_may_be_a_list_with_none():
    mine = type("Mine", (RiskStrategy,), {"choose": lambda *_: Choice([4, None])})
    assert choose_levels(losses([9, 9], 0), mine()) == {"s0": 4, "s1": None}
