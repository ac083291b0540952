"""The commands of both roles that need no running federation."""

import json
import socket
from datetime import timedelta
from pathlib import Path

import pytest

from fedcrc.cli.main import run
from fedcrc.deployment import certificates
from fedcrc.deployment.coordinator import Coordinator
from fedcrc.deployment.hospital import Hospital
from fedcrc.deployment.identity import Enrolment, new_key, public_text
from fedcrc.deployment.snapshot import Snapshot
from fedcrc.storage import write_json
from simulations.cross_silo import write_cases

CREATE = ("coordinator", "create", "address=localhost:8443")


@pytest.fixture
def fedcrc(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(*words, status=0):
        found, said = run(list(words)), "".join(capsys.readouterr())
        assert found == status, said
        return said

    return command


def enrolment(file, name):
    write_json(Path(file), Enrolment(name, public_text(new_key().public_key())))
    return file


def institution(host="localhost", days=30, authority=None):
    authority = authority or certificates.new_authority()
    server = certificates.issue(authority, host, timedelta(days=days))
    Path("root.pem").write_text(authority.public)
    Path("fullchain.pem").write_text(server.public)
    Path("private.key").write_bytes(server.text)
    return authority


@pytest.mark.parametrize("address", ["host", "https://host:1", "host:0", "host:99999", "0.0.0.0:1"])
def test_a_bad_address_makes_no_folder(fedcrc, address):
    assert "HOST:PORT" in fedcrc("coordinator", "create", f"address={address}", status=1)
    assert not Path("federation").exists()


def test_a_federation_and_other_files_are_never_overwritten(fedcrc):
    fedcrc(*CREATE)
    assert "already holds a federation" in fedcrc(*CREATE, status=1)
    assert "holds other things" in fedcrc(*CREATE, "folder=.", status=1)
    assert "Did you mean listen?" in fedcrc(*CREATE, "lisen=a:1", status=1)


def test_enrolling_is_all_or_nothing_and_names_stay_text(fedcrc):
    fedcrc(*CREATE)
    odd = enrolment("a=b.json", '../Hôpital "Nord" [b]')
    fedcrc("coordinator", "enrol", odd, odd)
    clash = [enrolment("1", "south"), enrolment("2", "SOUTH")]
    assert "same name" in fedcrc("coordinator", "enrol", *clash, status=1)
    assert "no enrolment file" in fedcrc(
        "coordinator", "enrol", "federation/invitation.json", status=1
    )
    Path("3").write_text(json.dumps(json.loads(Path("1").read_text()) | {"name": "a\x1b[2J"}))
    assert "printable" in fedcrc("coordinator", "enrol", "3", status=1)
    said = fedcrc("coordinator", "status", status=6)
    assert "1 enrolled, 0 online" in said and '../Hôpital "Nord" [b]' in said


def test_renewal_keeps_the_invitation_unless_the_address_changes(fedcrc):
    fedcrc(*CREATE)
    coordinator = Coordinator.open(Path("federation"))
    invitation, credential = coordinator.invitation, coordinator.credential
    assert "has changed" not in fedcrc("coordinator", "renew")
    assert coordinator.invitation == invitation and coordinator.credential != credential
    assert certificates.refusal(coordinator.credential, invitation.authority, "localhost") is None
    assert "has changed" in fedcrc("coordinator", "renew", "address=[::1]:9")
    assert certificates.refusal(coordinator.credential, invitation.authority, "::1") is None
    assert coordinator.federation.listen == "[::1]:9"


def test_an_institutions_certificate_is_checked_then_used(fedcrc, guide):
    fedcrc(*CREATE)
    renew, coordinator = (
        guide("coordinator renew certificate"),
        Coordinator.open(Path("federation")),
    )
    institution("elsewhere.example")
    assert "hostname mismatch" in fedcrc(*renew, status=1)
    institution(days=-0.5)
    assert "expired" in fedcrc(*renew, status=1)
    authority = institution()
    Path("private.key").write_bytes(authority.text)
    assert "mismatch" in fedcrc(*renew, status=1)
    institution(authority=authority)
    assert "has changed" in fedcrc(*renew)
    assert coordinator.invitation.authority == authority.public
    assert "your own certificate" in fedcrc("coordinator", "renew", status=1)
    institution(authority=authority, days=20)
    said = fedcrc(*renew[:-1])
    assert "has changed" not in said and "Run `fedcrc coordinator renew`" in said


def test_a_busy_port_and_an_open_key_stop_the_start(fedcrc):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        fedcrc("coordinator", "create", f"address=127.0.0.1:{taken.getsockname()[1]}")
        assert "Cannot listen" in fedcrc("coordinator", "start", status=1)
        Path("federation/server.pem").chmod(0o644)
        assert "mode 600" in fedcrc("coordinator", "start", status=1)


def test_a_site_with_bad_files_gets_no_key(fedcrc):
    write_cases(Path("data"), 5, 0)
    Path("data/unet/patient-0-1.nii.gz").write_text("damaged")
    assert "patient-0-1" in fedcrc("site", "init", "name=north", "data.root=data", status=1)
    assert not Path("site").exists()


@pytest.mark.parametrize("name", ["St. Mary's (east), ${oc.env:HOME}", "007", "1e3", "北京"])
def test_a_sites_settings_and_key_are_kept(fedcrc, monkeypatch, name):
    write_cases(Path("my data"), 5, 0)
    fedcrc("site", "init", f"name={name}", "data.root=my data", "min_cases=7")
    hospital = Hospital.open(Path("site"))
    enrolled = hospital.enrolment
    monkeypatch.chdir("my data")
    fedcrc("site", "init", "folder=../site", "summaries=[risk]")
    settings = Snapshot.read(hospital.folder).settings
    assert (settings.name, settings.min_cases, settings.summaries) == (name, 7, ("risk",))
    assert hospital.enrolment == enrolled


def test_a_sites_slips_are_messages(fedcrc):
    assert "fedcrc site init" in fedcrc("site", "join", status=1)
    write_cases(Path("data"), 5, 0)
    init = ("site", "init", "name=north", "data.root=data")
    assert "summaries" in fedcrc(*init, "summaries=[rows]", status=1)
    assert "data.manifest, which is not set" in fedcrc(*init, "new.manifest=a.csv", status=1)
    fedcrc(*init)
    assert "Add invitation=FILE" in fedcrc("site", "join", status=1)
    assert "is the site north, not south" in fedcrc("site", "init", "name=south", status=1)
    assert "no invitation file" in fedcrc(
        "site", "join", "invitation=site/enrolment.json", status=1
    )
    with Hospital.open(Path("site")).alone():
        assert "is running" in fedcrc(*init, status=1)
