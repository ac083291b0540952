"""Sealed runs: what they give, and all that the coordinator gets to see."""

import json
import re
import shutil
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from flwr.common.serde import message_to_proto
from scipy import stats

import fedcrc
from fedcrc import FedcrcError, Files
from fedcrc.core.levels import Scoring
from fedcrc.deployment import sent
from fedcrc.deployment.answering import DeployedSite
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.identity import Roster, new_key, public_text
from fedcrc.deployment.masks import Seal, words_of
from fedcrc.federation.calibration import pick
from fedcrc.federation.requests import Add, Deliver, Greet, Member
from fedcrc.flower.inline import InlineGrid
from fedcrc.flower.records import read_outcome
from fedcrc.strategies.registry import NAMES, build_strategy, is_sealable
from tests.deployment.structured import refusal, run, started
from tests.helpers import write_sites
from tests.organs import NUMBERED, write

SIZES = {"east": 3, "north": 40, "south": 25, "west": 12}
SEALED = [name for name in NAMES if is_sealable(build_strategy(name, {}))]
RULES = [
    *((name, {}) for name in SEALED),
    ("hierarchical", {"strict": True}),
    ("ltt_ensemble", {"per_site": True}),
]
ROUNDS = ["greet", "add", "add", "add", "deliver"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Synthetic cases. The model does worse at west."""
    root = tmp_path_factory.mktemp("sealed")
    for seed, (name, count) in enumerate(SIZES.items()):
        change = (lambda values: values**6) if name == "west" else None
        write_sites(root, {name: count}, models=("a", "b"), seed=seed, change=change)
    write_sites(root, {"none": 2}, models=("a", "b"), seed=9)
    shutil.rmtree(root / "none/masks")
    return root


@pytest.fixture
def sites(data, tmp_path):
    def sites(names=("north", "south", "west"), models=("a",), **settings):
        return [
            started(
                tmp_path / name,
                Files(data / name, models=models),
                name,
                max_alpha=0.5,
                **settings.get(name, {}),
            )
            for name in names
        ]

    return sites


@pytest.fixture
def received(monkeypatch):
    """Every message that reaches the coordinator."""
    seen, pull = [], InlineGrid.pull_messages

    def pulled(self, ids):
        seen.extend(replies := list(pull(self, ids)))
        return replies

    monkeypatch.setattr(InlineGrid, "pull_messages", pulled)
    return seen


def between(site, change):
    """From now on, `change(request, answer)` stands between the coordinator and this site."""
    answer = site.answer
    site.answer = lambda request: change(request, answer)


def approve_roster(*sites):
    hospitals = [Hospital(site.folder) for site in sites]
    roster = Roster(tuple(hospital.enrolment for hospital in hospitals))
    for hospital in hospitals:
        hospital.pin_roster(roster.fingerprint)


def live(*sites):
    return [(site.folder / "calibration.json").read_bytes() for site in sites]


def assert_equals_inline(made, every, inline):
    """But for what a small site keeps to itself, and a level that a site's own cases fail."""
    for structure, expected in inline.structures.items():
        small = [name for name, own in expected.sites.items() if own.withheld]
        assert all(made[structure].sites[name].status == "undisclosed" for name in small)
        told = {
            n: made[structure].sites[n] if n in small else own for n, own in expected.sites.items()
        }
        tested = tuple(one for one in expected.candidates if one.site not in small)
        assert made[structure] == replace(expected.with_cases({}), sites=told, candidates=tested)
        for site in every:
            copy = fedcrc.load(site.folder).structures[structure]
            own, rule = copy.sites[site.name], expected.sites[site.name]
            assert own.raised == bool(
                rule.threshold and own.n and own_risk(site, expected) > copy.alpha
            )
            assert own.raised or replace(own, kind=rule.kind) == rule
            assert (copy.guarantee, copy.learned) == (expected.guarantee, expected.learned)


def own_risk(site, made):
    table = site.snapshot.table("calibration", made.scoring, made.structure).kept(made.review)
    along, level = pick(made, made.scoring, site.name)
    return np.nanmean(table.measure("loss", loss=made.loss)[:, along, level])


def test_the_rules_that_are_sealed():
    assert set(NAMES) - set(SEALED) == {"conservative", "lagrangian"}
    assert not is_sealable(fedcrc.Shrinkage("loso")) and not is_sealable(
        type("Mine", (fedcrc.Local,), {})()
    )


@pytest.mark.parametrize("review", [0, 0.1])
@pytest.mark.parametrize(("rule", "options"), RULES)
def test_a_sealed_run_equals_the_inline_engines(data, sites, rule, options, review):
    models = ("a", "b") if rule == "ltt_ensemble" else ("a",)
    given = {
        "strategy": rule,
        "alpha": 0.35 if rule == "new_site" else 0.15,
        "review": review,
    } | options
    made, _ = run(*(every := sites([*SIZES, "none"], models)), **given)
    inline = fedcrc.calibrate(Files(data, models=models), min_cases=5, **given)
    assert_equals_inline(made, every, inline)
    assert inline.sites["north"].threshold and not made[""].curves


@pytest.mark.parametrize("rule", SEALED)
def test_so_does_one_with_several_structures_and_review(tmp_path, rule):
    root = write(tmp_path / "data", {"north": 30, "south": 20, "west": 9}, 0)
    every = [
        started(tmp_path / name, Files(root / name), name, structures=NUMBERED, max_alpha=0.5)
        for name in ("north", "south", "west")
    ]
    aims = {"liver": {"loss": "lesions"}, "spleen": {"alpha": 0.4}, "left_kidney": {}}
    given = {"strategy": rule, "alpha": 0.3, "review": 0.1}
    made, _ = run(*every, structures=aims, models=["unet"], **given)
    both = {name: NUMBERED[name] | aims[name] for name in aims}
    models = {"models": every[0].snapshot.inputs.models}
    inline = fedcrc.calibrate(Files(root, **models), structures=both, min_cases=5, **given)
    assert_equals_inline(made, every, inline)


@pytest.mark.parametrize("rule", ["hierarchical", "pooled", "shrinkage"])
def test_where_one_site_alone_has_enough_cases_nothing_of_its_losses_is_summed(
    data, sites, received, tmp_path, rule
):
    made, _ = run(*(every := sites(("east", "none", "north"))), strategy=rule)
    assert len(vectors(received)) == 3 and len(vectors(received)[0]) == 2
    for site in every:
        (tmp_path / "three" / site.name).parent.mkdir(exist_ok=True)
        (tmp_path / "three" / site.name).symlink_to(data / site.name)
    inline = fedcrc.calibrate(Files(tmp_path / "three", model="a"), rule, 0.2, min_cases=5)
    assert made[""].sites["north"] == inline.sites["north"] and made[""].learned == inline.learned
    assert made[""].sites["none"] == inline.sites["none"]
    assert fedcrc.load(every[0].folder).sites["east"].threshold == inline.sites["east"].threshold


def vectors(received):
    return [words_of(m) for one in received if (m := read_outcome(one).header.masked)]


def looks_uniform(words):
    """Its bytes by chi-squared, and the words by Kolmogorov and Smirnov."""
    counts = np.bincount(np.ascontiguousarray(words).view(np.uint8), minlength=256)
    return (
        min(stats.chisquare(counts).pvalue, stats.kstest(words / 2.0**64, "uniform").pvalue) > 1e-9
    )


def hides_everything(received):
    """A mask that was used twice would cancel in a sum or a difference, and leave small numbers."""
    long = [own for own in vectors(received) if len(own) > 400]
    pairs = [(a[:400], b[:400]) for a, b in combinations(long, 2)]
    words = np.concatenate(vectors(received))
    signed = [
        np.abs(np.concatenate([(a - b)[:2], (a + b)[:2]]).view(np.int64))
        for a, b in combinations([v[:2] for v in vectors(received)], 2)
    ]
    assert len(long) == 12
    return (
        all(map(looks_uniform, [words, *long]))
        and all(looks_uniform(a - b) and looks_uniform(a + b) for a, b in pairs)
        and np.min(signed) > 2**20
    )


def twice_with_review(every):
    for _ in range(2):  # the same cases and the same question, so only the masks differ
        run(*every, strategy="hierarchical", review=0.1)


def test_each_sites_vector_looks_uniform_and_no_mask_is_used_twice(sites, received):
    twice_with_review(sites())
    assert hides_everything(received)


@pytest.mark.parametrize("fault", ["no masks", "one mask for every round"])
def test_that_check_fails_without_fresh_masks(sites, received, monkeypatch, fault):
    real = Seal._mask

    def mask(self, key, _, size):
        return np.zeros(size, np.uint64) if fault == "no masks" else real(self, key, b"", size)

    monkeypatch.setattr(Seal, "_mask", mask)
    twice_with_review(sites())
    assert not hides_everything(received)


def test_nothing_else_that_reaches_the_coordinator_is_a_curve(sites, received):
    run(*sites(SIZES), strategy="hierarchical", review=0.1)
    replies = [read_outcome(message) for message in received]
    parts = [part for reply in replies for part in (reply, *reply.parts)]
    assert {array.size for part in parts for array in part.arrays.values()} == {1}
    assert sum(bool(part.header.count) for part in parts) == 3  # the results
    assert not re.search(r"([\d.]+, ){8}", json.dumps(list(map(sent.content, replies))))
    wire = b"".join(message_to_proto(message).SerializeToString() for message in received)
    assert b"north" in wire and b"patient0x" not in wire


@pytest.mark.parametrize("rule", ["hierarchical", "local"])
@pytest.mark.parametrize(("count", "settings"), [(4, {}), (30, {"share_result": False})])
def test_a_small_or_private_site_says_the_same_whatever_its_losses(
    sites, received, tmp_path, rule, count, settings
):
    others, said, levels = sites(), [], []
    for power in (1, 5):
        root = tmp_path / f"power{power}"
        write_sites(root, {"x": count}, models=("a",), change=lambda v, p=power: v**p)
        site = started(tmp_path / f"x{power}", Files(root / "x"), "x", max_alpha=0.5, **settings)
        approve_roster(site, *others)
        received.clear()
        made, went_live = run(site, *others, strategy=rule, alpha=0.25)
        own = [r for r in map(read_outcome, received) if r.header.site == "x"]
        said.append(
            [
                sent.content(replace(r, header=replace(r.header, offer=None, masked=None)))
                for r in own
            ]
        )
        levels.append(fedcrc.load(site.folder).sites["x"])
        assert made[""].sites["x"].status == "undisclosed" and went_live is None
    # How much of an image its maps mark comes from no label, and does leave.
    assert len({re.sub(r'"marked": [\d.]+', "", json.dumps(own)) for own in said}) == 1
    assert levels[0].threshold and (levels[0].threshold, levels[0].margin) != (
        levels[1].threshold,
        levels[1].margin,
    )
    with pytest.raises(FedcrcError, match="keeps its level to itself"):
        made[""].predict(np.zeros((40, 48)), site="x")


def test_the_report_tells_an_undisclosed_site_from_an_uncertified_one(sites, tmp_path):
    private = {"share_result": False}
    for i, (settings, words) in enumerate(
        (
            ({"south": private}, "2 of the 2 that released a result got an outline"),
            (dict.fromkeys(SIZES, private), "each site decided for itself"),
        )
    ):
        made, _ = run(*sites(SIZES, **settings), strategy="hierarchical")
        page = fedcrc.write_report(made[""], tmp_path / f"out{i}").read_text("utf-8")
        assert words in page and "undisclosed" in page and "Uncertified" not in page


@pytest.mark.parametrize(
    "rule", ["lagrangian", "conservative", type("Mine", (fedcrc.Local,), {})()]
)
def test_a_rule_that_needs_curves_runs_only_where_it_is_allowed(sites, received, rule):
    allowed = {"share_curves": True}
    with pytest.raises(FedcrcError, match=r"Site south keeps its own curves.*share_curves=true"):
        run(*sites(("north", "south"), north=allowed), strategy=rule)
    assert sum(not isinstance(read_outcome(message), str) for message in received) == 1
    made, went_live = run(*sites(("north", "south"), north=allowed, south=allowed), strategy=rule)
    assert went_live and set(made[""].curves) == {"north", "south"}


def test_a_site_that_keeps_its_curves_is_handed_no_level(sites):
    north, south = sites(("north", "south"))
    between(
        north, lambda r, answer: answer(replace(r, totals=None) if isinstance(r, Deliver) else r)
    )
    with pytest.raises(FedcrcError, match="Site north keeps its own curves"):
        run(north, south)


@pytest.mark.parametrize("rule", SEALED)
def test_whatever_totals_it_is_sent_no_site_takes_a_level_that_its_own_cases_fail(sites, rule):
    models, rng = ("a", "b") if rule == "ltt_ensemble" else ("a",), np.random.default_rng(0)
    west, north = sites(("west", "north"), models)

    def forged(request, answer):
        if isinstance(request, Deliver):
            scales = {name: rng.choice([0, 0.01, 1, 50]) for name in request.totals}
            scales |= {"sites": rng.choice([1, 20]), "patients": 50}
            totals = {
                k: tuple(int(v * scales[k]) for v in own) for k, own in request.totals.items()
            }
            lie = replace(request.calibration, guarantee="Nothing is ever missed.", proven=True)
            request = replace(request, totals=totals, calibration=lie)
        return answer(request)

    between(west, forged)
    taken = []
    for _ in range(12):
        try:
            run(west, north, strategy=rule)
        except FedcrcError as error:
            assert "Site west refused the request" in str(error)
            continue
        if (made := fedcrc.load(west.folder)).sites["west"].threshold:
            taken.append(own_risk(west, made))
        assert "ever" not in made.guarantee
    assert taken and max(taken) <= 0.2


def fails_by_name(every, words, **settings):
    """No live calibration changes, and the next run works."""
    before = live(*every)
    with pytest.raises(FedcrcError, match=words):
        run(*every, strategy="hierarchical", alpha=0.1, **settings)
    assert live(*every) == before
    assert run(*(DeployedSite(site.folder) for site in every), strategy="hierarchical")[1]


@pytest.fixture
def calibrated(sites):
    run(*(every := sites()), strategy="hierarchical")
    return every


def with_south(request, member):
    members = tuple(member(one) if one.name == "south" else one for one in request.members)
    return replace(request, members=members)


def test_a_swapped_key_is_refused_before_anything_is_added(calibrated, received):
    def swapped(request, answer):
        if isinstance(request, Add):
            offer = Seal(request.nonce, new_key()).offer
            request = with_south(request, lambda south: replace(south, offer=offer))
        return answer(request)

    for site in calibrated:
        between(site, swapped)
    with pytest.raises(FedcrcError):
        run(*calibrated)
    assert not [m for m in received[3:] if not m.has_error()]
    fails_by_name(
        calibrated, "north, south, west was sent a key for this run that its owner did not"
    )


def test_a_key_from_an_earlier_run_is_not_taken_for_this_ones(calibrated):
    old = Seal("0" * 32, Hospital(calibrated[1].folder).key).offer

    def stale(request, answer):
        reply = answer(request)
        return (
            replace(reply, header=replace(reply.header, offer=old))
            if isinstance(request, Greet)
            else reply
        )

    between(calibrated[1], stale)
    fails_by_name(calibrated, "south offered a key for this run that its enrolled key did not sign")


@pytest.mark.parametrize("trick", ["impostor", "one fewer"])
def test_a_pinned_roster_stops_an_impostor_and_a_run_without_one_site(calibrated, sites, trick):
    roster = Roster(tuple(Hospital(site.folder).enrolment for site in calibrated))
    every = sites(north={"roster": roster.fingerprint})
    assert run(*every, strategy="hierarchical")[1] and Hospital(every[0].folder).roster == roster
    key = new_key()

    def changed(request, answer):
        if isinstance(request, Add) and trick == "impostor":
            impostor = Member(
                "south", public_text(key.public_key()), Seal(request.nonce, key).offer
            )
            request = with_south(request, lambda _: impostor)
        elif isinstance(request, Add):
            request = replace(request, members=request.members[:2])
        return answer(request)

    between(every[0], changed)
    fails_by_name(every, "Site north has pinned another roster")


def test_a_site_that_is_told_that_it_is_alone_adds_no_losses(calibrated):
    north, rounds = calibrated[0], []
    between(calibrated[1], lambda request, answer: rounds.append(request) or answer(request))
    run(*calibrated, strategy="hierarchical")
    approve_roster(north)
    offer = north.answer(rounds[0]).header.offer
    members = (replace(rounds[1].members[0], offer=offer),)
    assert words_of(north.answer(replace(rounds[1], members=members)).header.masked).tolist() == [
        1,
        1,
    ]
    assert refusal(north, replace(rounds[2], members=members)) == "curves"


@pytest.mark.parametrize("round", range(1, len(ROUNDS)))
def test_a_round_that_is_sent_again_is_refused(calibrated, round):
    seen = []

    def twice(request, answer):
        seen.append(request)
        reply = answer(request)
        return answer(request) if len(seen) == round + 1 else reply

    between(calibrated[0], twice)
    fails_by_name(calibrated, "Site north was sent a round that it has answered")


@pytest.mark.parametrize("disguised", [False, True])
def test_a_reply_from_an_earlier_run_opens_nothing(calibrated, disguised):
    kept = {}

    def replayed(request, answer):
        reply = answer(request)
        if isinstance(request, Add) and request.round == 1:
            old = kept.setdefault("masked", reply.header.masked)
            old = replace(old, nonce=request.nonce) if disguised else old
            return replace(reply, header=replace(reply.header, masked=old))
        return reply

    between(calibrated[0], replayed)
    run(*calibrated, strategy="hierarchical")
    fails_by_name(
        calibrated, "masks did not cancel" if disguised else "north sent a reply that is not"
    )


def test_masks_do_not_cancel_unless_all_sites_are_asked_the_same(calibrated):
    """Else the others could be asked for zeros, and the total would be one site's."""

    def other(request, answer):
        if isinstance(request, Add):
            request = replace(request, shares=tuple(replace(s, alpha=0.3) for s in request.shares))
        return answer(request)

    between(calibrated[0], other)
    fails_by_name(calibrated, "masks did not cancel")


def lost_at(site, round):
    seen = []

    def lost(request, answer):
        seen.append(request.action)
        if len(seen) > round:
            raise OSError("gone")
        return answer(request)

    between(site, lost)
    return seen


@pytest.mark.parametrize("round", range(len(ROUNDS)))
def test_a_site_that_is_lost_in_any_round_is_named_and_nothing_is_unmasked(
    calibrated, received, round
):
    seen, before = lost_at(calibrated[2], round), live(*calibrated)
    with pytest.raises(FedcrcError, match="Site west failed"):
        run(*calibrated, strategy="hierarchical", alpha=0.1)
    assert seen == ROUNDS[: round + 1] and live(*calibrated) == before
    if ROUNDS[round] == "add":  # what did arrive is no use, alone or together
        north, south = vectors([m for m in received[-3:] if not m.has_error()])
        assert np.abs(np.concatenate([north, south, north + south]).view(np.int64)).min() > 2**20


@pytest.mark.parametrize("round", range(len(ROUNDS) - 1))
def test_a_partial_run_starts_again_with_new_keys(calibrated, received, round):
    def approve_once_lost(request, answer):
        try:
            return answer(request)
        except Exception:
            approve_roster(*calibrated[:2])
            raise

    lost_at(calibrated[2], round)
    between(calibrated[2], approve_once_lost)
    made, _ = run(*calibrated, strategy="hierarchical", partial=True)
    offers = [
        r.header.offer.key
        for r in map(read_outcome, received)
        if not isinstance(r, str) and r.header.offer
    ]
    assert len(set(offers)) == len(offers) == (5 if round else 2)
    assert made[""].sites == run(*calibrated[:2], strategy="hierarchical")[0][""].sites
    assert "1 of the 3 enrolled" in made[""].assumption and made[""].left_out.keys() == {"west"}


def totals_of(*sites, **settings):
    seen = []
    between(sites[0], lambda request, answer: seen.append(request) or answer(request))
    run(*sites, **settings)
    return {name: np.array(own) for name, own in seen[-2].totals.items()}


def test_what_the_threat_model_concedes_runs_with_and_without_a_site_give_its_curve(sites):
    north, south, west = sites()
    more = totals_of(north, south, west, strategy="pooled")
    approve_roster(north, south)
    fewer = totals_of(north, south, strategy="pooled")
    risk = west.snapshot.table("calibration", Scoring()).measure("loss")[:, 0].mean(axis=0)
    curve = (more["losses"] - fewer["losses"]) / 100 / (more["patients"] - fewer["patients"])
    assert np.abs(curve - risk).max() <= 0.001


def test_and_two_rules_with_different_weights_give_two_sites_curves(sites):
    north, west = sites(("north", "west"))
    by_patient = totals_of(north, west, strategy="pooled")["losses"] / 100
    by_site = totals_of(north, west, strategy="new_site")["risks"] / 10**4
    risk = west.snapshot.table("calibration", Scoring()).measure("loss")[:, 0].mean(axis=0)
    curve = (SIZES["north"] * by_site - by_patient) / (SIZES["north"] - SIZES["west"])
    assert np.abs(curve - risk).max() <= 0.002
