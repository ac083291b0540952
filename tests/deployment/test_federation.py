"""One real federation on loopback, run by the guide's commands. Each test leaves it online."""

import http.client
import json
import re
import shutil
import signal
import stat
from contextlib import closing, contextmanager

import psutil
import pytest
from flwr.cli.build import build_fab_from_files
from flwr.proto.control_pb2 import RegisterNodeRequest, StartRunRequest
from flwr.proto.fleet_pb2 import PullMessagesRequest, PushMessagesRequest
from flwr.supercore.fab import Fab

import fedcrc
from fedcrc import __version__
from fedcrc.core.table import Split
from fedcrc.deployment import bundle, engine
from fedcrc.deployment.certificates import trusting
from fedcrc.deployment.control import Control
from fedcrc.deployment.coordinator import Coordinator
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.identity import host_and_port, new_key, public_text
from fedcrc.deployment.private import locked
from fedcrc.errors import FedcrcError
from fedcrc.federation.calibration import MISSED
from fedcrc.federation.requests import CrossValidate, Greet, Scope, Summarise
from fedcrc.flower.engines import Engine
from fedcrc.strategies.base import RiskStrategy
from fedcrc.strategies.choice import Folds
from fedcrc.strategies.shrinkage import Shrinkage
from simulations.cross_silo import Rehearsal, free_address, read, wait_for, write_cases

HUB = "hub"
SITES = {"north": 24, "south": 12, "east": 3}
ROUNDS = ["greet", "add", "add", "add", "deliver"]
RULES = """
from dataclasses import dataclass, replace
from fedcrc import RiskStrategy

@dataclass(frozen=True)
class Padded(RiskStrategy):
    pad: float = 0.0
    def bounds(self, sites):
        return sites.risk + self.pad
    def choose(self, sites, alpha):
        return replace(super().choose(sites, alpha), new_site=0)  # far too small a set

"""


@pytest.fixture(scope="module")
def it(tmp_path_factory, guide):
    it = Rehearsal(tmp_path_factory.mktemp("federation"))
    try:
        it.run(HUB, *guide("coordinator create", {"fedcrc.example.org:8443": free_address()}))
        (it.root / HUB / "rules.py").write_text(RULES)
        for seed, (name, count) in enumerate(SITES.items()):
            write_cases(data := it.root / "data" / name, count, seed)
            it.run(name, *guide("site init", {"north": name, "/data/labelled": data}))
            shutil.copy(it.root / name / "site/enrolment.json", it.root / HUB / f"{name}.json")
            shutil.copy(it.root / HUB / "federation/invitation.json", it.root / name)
        it.run(HUB, *guide("coordinator enrol"))
        it.start(HUB, *guide("coordinator start"))
        for name in SITES:
            it.start(name, *guide("site join invitation"))
        it.wait_until_up(HUB, *SITES)
        yield it
    finally:
        assert not it.close(), "processes were left behind"


@pytest.fixture(scope="module")
def first(it, guide):
    """The guide's calibration, and the messages that it took."""
    before = {name: len(it.sent(name)) for name in SITES}
    it.run(HUB, *guide("calibrate"))
    return read(it.root / HUB / "run1/calibration.json"), {
        n: it.sent(n)[before[n] :] for n in SITES
    }


@pytest.fixture
def coordinator(it):
    return Coordinator.open(it.root / HUB / "federation")


def inline(it, out, *settings):
    data = ("data=folders", f"data.root={it.root / 'data'}", "min_cases=5")
    it.run(HUB, "calibrate", *data, "engine=inline", f"out={out}", *settings)
    return read(it.root / HUB / out / "calibration.json")


def public(made):
    """Without the record of cases, and without east, which is too small to say anything."""
    sites = {name: own for name, own in made["sites"].items() if name != "east"}
    return made | {"calibrated_on": {}, "doubts": {}, "sites": sites}


def at_home(it, name):
    """The newest calibration there, whether it is live or waits."""
    return read(max(it.root.glob(f"{name}/site/*/2*.json"), key=lambda path: path.name))


def accept_last_roster(it, guide, *names):
    for name in names:
        fingerprint = Hospital(it.root / name / "site").roster.fingerprint
        it.run(name, *guide("site accept roster", {"FINGERPRINT": fingerprint}))


def live(it):
    return {name: (it.root / name / "site/calibration.json").read_bytes() for name in SITES}


def post(address, authority, path, body=b"", method="POST", **headers):
    """The status of one request, with its path sent as it is written."""
    connection = http.client.HTTPSConnection(*host_and_port(address), context=trusting(authority))
    with closing(connection):
        connection.request(method, path, body, {"content-type": "application/protobuf", **headers})
        return connection.getresponse().status


def restart(it, name, *join):
    assert it.stop(name) == 0
    it.start(name, *join)
    it.wait_until_up(name)


@contextmanager
def offline(it, name):
    assert it.stop(name) == 0
    try:
        yield
    finally:
        it.start(name, "site", "join")
        it.wait_until_up(name)


def held_at(it, name, round):
    """The site waits in the first round or in the delivery, for a lock that the round needs."""
    return locked(it.root / name / "site" / {1: "ledger.lock", 5: "calibrations.lock"}[round])


def wait_until_idle(it):
    def busy():
        try:
            return any(
                re.search("flwr-(server|client)app", " ".join(p.cmdline())) for p in it.processes()
            )
        except psutil.Error:
            return True

    wait_for(lambda: not busy(), "the run to end")


def test_a_calibration_equals_the_inline_engines_and_takes_six_rounds(it, first):
    (calibration, sent), expected = first, inline(it, "inline")
    assert public(calibration) == public(expected)
    assert calibration["sites"]["east"]["status"] == "undisclosed"
    assert (
        at_home(it, "east")["sites"]["east"]["threshold"] == expected["sites"]["east"]["threshold"]
    )
    assert (it.root / HUB / "run1/report.html").exists()
    for name in SITES:
        assert [message["request"] for message in sent[name]] == [*ROUNDS, "commit"]
        assert "is now live" in it.output(name)


def test_each_site_holds_its_own_calibration_and_can_apply_it(it, first, guide):
    own = read(it.root / "north/site/calibration.json")
    assert own["sites"] == {"north": first[0]["sites"]["north"]}
    assert "south" not in json.dumps(own)
    it.run("north", *guide("apply", {"/data/predictions": it.root / "data/north/unet"}))
    assert len(list((it.root / "north/masks").glob("*.nii.gz"))) == SITES["north"]
    assert "is running" in it.run("north", *guide("site status"))


def test_keys_and_folders_are_private_to_their_owner(it):
    keys = [p for p in it.root.rglob("*") if p.is_file() and b"PRIVATE KEY" in p.read_bytes()]
    assert {path.name for path in keys} == {
        "site.key",
        "authority.pem",
        "server.pem",
        "loopback.pem",
    }
    for path in (*keys, it.root / "north/site", it.root / HUB / "federation"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


def test_the_public_port_serves_only_what_nodes_need(it, coordinator, guide):
    public = (coordinator.invitation.address, coordinator.invitation.authority)
    register = RegisterNodeRequest(public_key=public_text(new_key().public_key()).encode())
    with closing(Control(coordinator)) as control:
        token = {"x-fedcrc-token": control.link.token}
    for path in (
        "/v1/control/register-node",
        "/v1/control/start-run",
        "/v1/fleet/register-node",
        "/v1/runtime/acquire-task",
        "/v1/fleet/../control/register-node",
        "/v1/fleet/pull-messages/",
        "/v1/fleet/pull%2Dmessages",
        "/v1/fleet/pull-messages?x=1",
        "/docs",
    ):
        assert post(*public, path, register.SerializeToString(), **token) == 404
    pull, unsigned = "/v1/fleet/pull-messages", PullMessagesRequest().SerializeToString()
    assert post(*public, pull, method="GET") == 404
    assert post(*public, pull, unsigned) == 401
    assert post(*public, pull, unsigned, host="example.org/x?") == 401
    assert post(*public, pull, bytes(2**16 + 1)) == 413
    for source, destination, expected_status in ((3, 1, 400), (2, 3, 400), (2, 1, 401)):
        metadata = {"src_node_id": source, "dst_node_id": destination, "reply_to_message_id": "a"}
        push = PushMessagesRequest(node={"node_id": 2}, messages_list=[{"metadata": metadata}])
        assert post(*public, "/v1/fleet/push-messages", push.SerializeToString()) == expected_status
    plain = http.client.HTTPConnection(*host_and_port(public[0]))
    with closing(plain), pytest.raises((OSError, http.client.HTTPException)):
        plain.request("POST", pull)
        plain.getresponse()
    assert "3 enrolled, 3 online" in it.run(HUB, *guide("coordinator status"))


def test_the_control_api_needs_the_token_even_on_loopback(coordinator):
    with closing(Control(coordinator)) as control:
        local = (f"127.0.0.1:{control.link.port}", control.link.authority)
    assert post(*local, "/v1/control/start-run", StartRunRequest().SerializeToString()) == 401
    assert post(*local, "/v1/control/list-nodes") == 401
    assert post(*local, "/v1/control/list-nodes", **{"x-fedcrc-token": control.link.token}) == 200


def test_every_process_listens_on_loopback_only(it):
    sockets = [c for p in it.processes() for c in p.net_connections() if c.status == "LISTEN"]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    assert len({socket.laddr.port for socket in sockets}) == 2  # no hospital listens at all


def run_bundle(monkeypatch, coordinator, fab):
    monkeypatch.setattr(engine, "own_bundle", lambda: fab)
    with pytest.raises(FedcrcError) as caught:
        fedcrc.calibrate(engine=Engine("deployed", folder=coordinator.folder), trial=True)
    return str(caught.value)


def test_another_bundle_is_refused_before_it_starts(it, coordinator, monkeypatch):
    project = bundle._PROJECT.format(version=__version__).replace("never", "other")
    code = f"open({str(it.root / 'ran')!r}, 'w').close()"
    content, _ = build_fab_from_files(
        {"pyproject.toml": project.encode(), "other.py": code.encode()}
    )
    said = run_bundle(monkeypatch, coordinator, Fab("", content, {}))
    assert "Site east, north, south refused the app" in said
    assert not (it.root / "ran").exists()
    assert not [path for name in SITES for path in (it.root / name).rglob("other.py")]


def test_a_version_mismatch_is_clear_at_both_ends(it, coordinator, monkeypatch):
    said = run_bundle(monkeypatch, coordinator, bundle.own_bundle("99.0.0"))
    assert "Site east, north, south runs another version of fedcrc" in said
    assert f"runs fedcrc '99.0.0', and this site runs '{__version__}'" in it.output("north")


def test_requests_about_subsets_of_cases_are_refused(it, coordinator):
    half = Greet("0" * 32, (Summarise(Scope(split=Split(1)), ("risk",)),))
    folds = CrossValidate(Scope(), Folds(0.1, (9,), 10, (0.0,) * 200))
    with (
        pytest.raises(FedcrcError, match="Site east, north, south refused the request"),
        engine.hospitals(Engine("deployed", folder=coordinator.folder)) as sites,
    ):
        sites.ask({"north": half, "south": folds, "east": half})
    assert all(it.sent(name)[-1]["failure"] == "request" for name in SITES)


def test_loso_and_a_summary_of_ones_own_are_messages_and_reach_no_site(it, coordinator):
    class Median(RiskStrategy):
        needs = ("median",)

        def summarise(self, losses):
            raise NotImplementedError

    before, deployed = it.sent("north"), Engine("deployed", folder=coordinator.folder)
    for strategy, cause in ((Shrinkage("loso"), "Give n0 as a number"), (Median(), "runs no code")):
        with pytest.raises(FedcrcError, match=cause):
            fedcrc.calibrate(strategy=strategy, engine=deployed)
    assert it.sent("north") == before


def test_a_users_own_rule_runs_once_the_hospitals_allow_it(it, guide):
    """On sets that were not scored ahead. The small site checks its level at home."""
    own = ("strategy._target_=rules.Padded", "+strategy.pad=0.02", "sets=threshold")
    command = (HUB, "calibrate", "engine=deployed", "out=other", *own)
    assert "share_curves=true" in it.run(*command, status=1)
    for name in SITES:
        restart(it, name, *guide("site join share_curves"))
    it.run(*command)
    calibration, expected = read(it.root / HUB / "other/calibration.json"), inline(it, "mine", *own)
    assert public(calibration) == public(expected) and calibration["new_site"]["threshold"]
    for message in it.sent("east")[-3:-1]:
        assert message["arrays"] == {} and message["header"]["withheld"]
        assert not any(message["header"][key] for key in ("count", "cases", "digest", "result"))
    for copy in (expected, at_home(it, "east")):
        assert "do not confirm" in copy["sites"]["east"]["reason"]
    assert calibration["sites"]["east"]["status"] == "undisclosed"
    preview = json.loads(it.run("north", *guide("site preview")))
    assert len(preview[-1]["arrays"]["risk"][0]) == 200 and "unmasked" in preview[-1]["in_words"]


def test_what_is_sent_is_what_was_previewed_and_names_no_case(it, first, guide):
    preview = json.loads(it.run("north", *guide("site preview"), "share_curves=false"))
    sent = first[1]["north"][:-1]
    assert [(m["request"], m.get("terms")) for m in preview] == [
        (m["request"], m.get("terms")) for m in sent
    ]
    assert (
        preview[0]["parts"] == sent[0]["parts"]
        and preview[-1]["arrays"].keys() == sent[-1]["arrays"].keys()
    )
    assert len(preview[2]["header"]["masked"]["words"]) == len(sent[2]["header"]["masked"]["words"])
    assert preview[2]["under_the_masks"][0]["patients"] == [SITES["north"]]
    assert "patient-" not in (text := json.dumps(first[1])) and str(it.root) not in text


def test_a_hospital_sees_the_roster_and_can_pin_it(it, first, guide):
    printed = (
        it.run(HUB, "coordinator", "status"),
        *(it.run(n, "site", "status") for n in ("north", "east")),
    )
    (fingerprint,) = {re.search(r"roster's fingerprint is (\S+)\.", said)[1] for said in printed}
    assert "take part with east, north, south" in printed[1]
    typed = fingerprint.upper().replace("-", "")
    restart(it, "north", *guide("site join roster", {"FINGERPRINT": typed}))
    try:
        it.run(HUB, "calibrate", "engine=deployed", "trial=true")
        it.run("north", "site", "accept", f"roster={fingerprint}", status=1)
    finally:
        restart(it, "north", "site", "join", "roster=null")


def test_a_private_trial_sends_noisy_sums_and_no_result(it, first):
    settings = ("engine=deployed", "strategy=mixture", "privacy.epsilon=8", "trial=true")
    it.run(HUB, "calibrate", *settings, "out=private")
    calibration = fedcrc.load(it.root / HUB / "private/calibration.json")
    assert (calibration.privacy, calibration.noise_seed) == (fedcrc.Privacy(8), None)
    assert {site.status for site in calibration.sites.values()} == {"undisclosed"}
    *_, noisy_sum, delivery = it.sent("north")
    assert (noisy_sum["terms"], noisy_sum["privacy"]["epsilon"]) == (
        ["patients", "noisy_losses"],
        8,
    )
    assert delivery["header"]["result"] is None


def test_error_details_stay_at_the_site(it):
    command = (HUB, "calibrate", "engine=deployed", "grid.size=50")
    file = (it.root / "data/south/unet/patient-1-0.nii.gz").rename(it.root / "aside")
    try:
        said = it.run(*command, status=1)
    finally:
        file.rename(it.root / "data/south/unet/patient-1-0.nii.gz")
    assert "Site south could not score its cases" in said
    assert "patient-1-0" in (it.root / "south/site/site.log").read_text()
    left = [said, json.dumps(it.sent("south")), it.output(HUB)]
    left.append((it.root / HUB / "federation/coordinator.log").read_text())
    assert "patient-" not in "".join(left)


def test_sites_with_different_targets_are_refused(it):
    restart(it, "east", "site", "join", "data.labels=[1]")
    try:
        said = it.run(HUB, "calibrate", "engine=deployed", status=1)
    finally:
        restart(it, "east", "site", "join", "data.labels=null")
    assert "differ in the labels that count" in said and "east" in said


def test_several_structures_and_losses_take_the_same_rounds_and_equal_the_inline_engines(it):
    own = ["structures=[rim,core]", "structures.rim.labels=all", "structures.core.labels=all"]
    aims = ["structures.rim.loss=patients", "structures.core.loss=lesions", "alpha=0.2"]
    for name in SITES:
        restart(it, name, "site", "join", *own)
    try:
        before = len(it.sent("north"))
        it.run(HUB, "calibrate", "engine=deployed", own[0], *aims, "trial=true", "out=several")
        messages = it.sent("north")[before:]
    finally:
        for name in SITES:
            restart(it, name, "site", "join", "structures=[]", "data.labels=null")
    assert [message["request"] for message in messages] == ROUNDS
    expected = inline(it, "several-inline", *own, *aims)["structures"]
    found = read(it.root / HUB / "several/calibration.json")["structures"]
    trial = {"trial": True}
    assert list(map(public, found.values())) == [public(one) | trial for one in expected.values()]
    assert all(one["sites"]["north"]["threshold"] for one in found.values())


def test_evaluate_uses_new_cases_until_too_few_of_them_change(it, first, guide):
    write_cases(it.root / "new", 7, seed=50)
    restart(it, "north", *guide("site join new", {"/data/new": it.root / "new"}))
    assert re.search(
        "At site north, .* over 7 patients.*Not yet known", it.run(HUB, *guide("evaluate"))
    )
    message = it.sent("north")[-1]
    assert (message["header"]["count"], message["header"]["reused"]) == (7, 0)
    assert set(message["arrays"]) == {
        "risk",
        "stretch",
        "fpr",
        "dice",
        "iou",
        "volume",
        *MISSED,
        "specks",
    }
    write_cases(it.root / "new", 1, seed=51)
    restart(it, "north", "site", "join")
    assert "would single out 1 patient" in it.output("north")
    assert "Site north has changed too few cases" in it.run(HUB, *guide("evaluate"), status=1)


def test_review_takes_one_more_round_and_singles_no_patient_out(it, first):
    before = len(it.sent("north"))
    it.run(HUB, "calibrate", "engine=deployed", "review=0.1", "alpha=0.2", "trial=true", "out=kept")
    assert [m.get("terms") for m in it.sent("north")[before:][:3]] == [None, ["doubt"], ["sites"]]
    made, expected = (
        read(it.root / HUB / "kept/calibration.json"),
        inline(it, "kept-inline", "review=0.1"),
    )
    north = made["sites"]["north"]
    assert made["review"] == expected["review"] and north["threshold"] and north["n"] <= 24 - 5
    assert north["n"] + north["thinned"] == expected["sites"]["north"]["n"]


def test_ctrl_c_stops_the_run(it):
    def serving():
        try:
            return any("flwr-serverapp" in " ".join(p.cmdline()) for p in it.processes())
        except psutil.Error:
            return True

    with offline(it, "east"):
        assert "2 online" in it.run(HUB, "coordinator", "status")
        wait_for(lambda: not serving(), "earlier runs to end")
        command = it.spawn(HUB, "calibrate", "engine=deployed", "engine.timeout=900", log="log")
        wait_for(serving, "the run to begin")
        command.send_signal(signal.SIGTERM)  # as SIGINT, which a background test run ignores
        assert command.wait(60) == 130
        wait_for(lambda: not serving(), "the run to end", 60)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("round", [1, 5])
def test_a_run_that_is_stopped_in_any_round_changes_no_live_calibration(it, first, round, ending):
    before, count = live(it), len(it.sent("north"))
    with held_at(it, "south", round):
        command = it.spawn(HUB, "calibrate", "engine=deployed", "alpha=0.08", "out=no", log="log")
        wait_for(lambda: len(it.sent("north")) == count + round, "north to answer")
        command.send_signal(ending)
        command.wait(60)
    wait_until_idle(it)
    assert live(it) == before and not (it.root / HUB / "no").exists()
    assert len(it.sent("north")) == count + round


def test_a_run_that_cannot_be_stored_changes_no_live_calibration(
    it, first, coordinator, monkeypatch
):
    def full(*_):
        raise OSError(28, "No space left on device")

    before, deployed = live(it), Engine("deployed", folder=coordinator.folder)
    monkeypatch.setattr(fedcrc.Calibration, "save", full)
    with pytest.raises(FedcrcError, match="No space"):
        fedcrc.calibrate(alpha=0.08, engine=deployed, out=it.root / "full")
    wait_until_idle(it)
    assert live(it) == before and it.sent("north")[-1]["request"] == "deliver"


def test_a_trial_changes_nothing_and_a_weaker_run_waits_for_the_hospital(it, first, guide):
    def kept():
        return {path for path in it.root.glob("*/site/*/*.json") if "flower" not in path.parts}

    before, files = live(it), kept()
    assert "This was a trial" in it.run(HUB, *guide("calibrate .*trial=true"))
    assert (live(it), kept()) == (before, files)

    said = it.run(HUB, "calibrate", "engine=deployed", "alpha=0.4", "out=loose")
    assert "Not live at north, south" in said and live(it) == before
    assert "alpha of 0.4 is above the live 0.1" in it.run("north", "site", "status")
    assert "Was: " in it.run("north", *guide("site accept$"))
    assert read(it.root / "north/site/calibration.json")["alpha"] == 0.4
    assert live(it)["south"] == before["south"]


def test_an_absent_site_is_named_and_left_out_only_on_request(it, first, guide):
    with offline(it, "south"):
        said = it.run(HUB, "calibrate", "engine=deployed", "engine.timeout=1", "out=no", status=1)
        assert "Site south did not come online" in said and not (it.root / HUB / "no").exists()
        pinned = Hospital(it.root / "north/site").pinned_fingerprint
        it.run(
            HUB, "calibrate", "engine=deployed", "engine.partial=true", "engine.timeout=2", status=1
        )
        assert it.sent("north")[-1]["failure"] == "roster"
        accept_last_roster(it, guide, "north", "east")
        it.run(HUB, *guide("calibrate .*partial"))
    for name in ("north", "east"):
        it.run(name, "site", "accept", f"roster={pinned}")
    partial = read(it.root / HUB / "run2/calibration.json")
    assert partial["left_out"] == {"south": "did not come online"}
    assert set(partial["sites"]) == {"north", "east"}
    assert "1 of the 3 enrolled sites took no part" in at_home(it, "north")["assumption"]


def test_a_site_killed_mid_round_is_named_and_restarts_of_both_sides_mend_it(it, first, guide):
    words, count = ("calibrate", "engine=deployed", "out=rerun"), len(it.sent("north"))
    with held_at(it, "south", 1):
        command = it.spawn(HUB, *words, "engine.timeout=4", log="log")
        wait_for(lambda: len(it.sent("north")) > count, "the round to begin")
        (node,) = psutil.Process(it.services["south"].pid).children()
        it.kill("south")
        wait_for(lambda: not node.is_running() or node.status() == "zombie", "its node to end")
    status = command.wait(120)
    it.start("south", "site", "join")  # while Flower still holds it online
    assert status == 1 and not (it.root / HUB / "rerun").exists()
    assert "south did not answer in time" in (it.root / HUB / "log").read_text()
    it.wait_until_up("south")

    before, count = live(it), len(it.sent("north"))
    with held_at(it, "south", 5):
        command = it.spawn(HUB, *words, "alpha=0.08", log="log")
        wait_for(lambda: len(it.sent("north")) == count + 5, "north to take its delivery")
        it.kill(HUB)
        assert command.wait(60) == 1 and live(it) == before
    assert "is not running" in it.run(HUB, *words, status=1)
    it.run(HUB, "coordinator", "status", status=6)
    it.run(HUB, *guide("coordinator renew$"))
    it.start(HUB, "coordinator", "start")
    wait_for(lambda: it.output(HUB), "its command to begin")
    it.run(HUB, *words)
    assert read(it.root / HUB / "rerun/calibration.json") == first[0]


def test_revoked_and_unenrolled_keys_are_refused_and_the_enrolled_name_counts(it, guide):
    it.run(HUB, *guide("coordinator revoke"))
    assert it.services.pop("east").wait(120) == 1
    assert "not enrolled, or was revoked" in it.output("east")
    assert "was revoked" in it.run(HUB, "coordinator", "enrol", "east.json", status=1)
    it.run("east", *guide("site renew"))
    assert "not enrolled" in it.run("east", "site", "join", status=1)

    it.run(HUB, "coordinator", "enrol", it.root / "east/site/enrolment.json")
    (it.root / "east/site/enrolment.json").unlink()  # which lets it take another name
    it.start("east", "site", "join", "name=north")
    it.wait_until_up("east")
    it.run(HUB, "calibrate", "engine=deployed", "out=named", status=1)  # east's key is new
    accept_last_roster(it, guide, *SITES)
    it.run(HUB, "calibrate", "engine=deployed", "out=named")
    sites = read(it.root / HUB / "named/calibration.json")["sites"]
    assert it.sent("east")[-1]["header"]["site"] == "north"
    assert (sites["north"]["n"], sites["east"]["withheld"]) == (SITES["north"], True)
    (it.root / "east/site/enrolment.json").unlink()
    restart(it, "east", "site", "join", "name=east")
