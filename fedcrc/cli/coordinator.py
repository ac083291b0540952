"""`fedcrc coordinator`."""

from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from fedcrc.cli.arguments import only_keys, split
from fedcrc.deployment.coordinator import Coordinator, OwnCertificates
from fedcrc.deployment.identity import Enrolment
from fedcrc.errors import FedcrcError
from fedcrc.storage import read_json

SERVICE_DOWN = 6  # the exit status of `status`
_TLS = ("address", "listen", "certificate", "key", "authority")


def create(words: list[str]) -> None:
    given = only_keys(words, "folder", *_TLS)
    if "address" not in given:
        raise FedcrcError("Add address=HOST:PORT: where hospitals reach this machine.")
    folder, own = Path(given.get("folder", "federation")), OwnCertificates.of(given)
    _say_invitation(Coordinator.create(folder, given["address"], given.get("listen"), own))


def enrol(words: list[str]) -> None:
    given, files = split(words, "folder")
    if not files:
        raise FedcrcError("Name the files that the hospitals sent: each one's enrolment.json.")
    enrolments = [read_json(Path(file).expanduser(), Enrolment) for file in files]
    _open(given).enrol(enrolments)
    for site in enrolments:
        print(f"Enrolled {site.name}, with the key {site.fingerprint}.")


def revoke(words: list[str]) -> None:
    given, names = split(words, "folder")
    if not names:
        raise FedcrcError("Name the site to revoke, as `fedcrc coordinator revoke north`.")
    for name in names:
        _open(given).revoke(name)
        print(f"Revoked {name}. Its key is refused from now on.")


def start(words: list[str]) -> None:
    _say_expiry(coordinator := _open(only_keys(words, "folder")))
    with suppress(KeyboardInterrupt):
        coordinator.serve()
    print("The coordinator has stopped.")


def renew(words: list[str]) -> None:
    coordinator = _open(given := only_keys(words, "folder", *_TLS))
    own = OwnCertificates.of(given)
    changed = coordinator.renew(given.get("address"), given.get("listen"), own)
    _say_expiry(coordinator)
    print("Restart the coordinator to use it.")
    if changed:
        print("The invitation has changed, and hospitals must join with the new one.")
        _say_invitation(coordinator)


def status(words: list[str]) -> int:
    from fedcrc.deployment.control import Control, NotRunningError  # imports Flower

    coordinator = _open(only_keys(words, "folder"))
    federation, invitation = coordinator.federation, coordinator.invitation
    try:
        with closing(Control(coordinator)) as control:
            online = {name for name, node in control.nodes().items() if node.status == "online"}
        exit_status = 0
        print(f"The coordinator is running at {invitation.address}.")
    except NotRunningError:
        online, exit_status = set(), SERVICE_DOWN
        print(f"The coordinator of {invitation.address} is not running.")
    _say_expiry(coordinator)
    print(f"The invitation's fingerprint is {invitation.fingerprint}.")
    print(f"The roster's fingerprint is {federation.fingerprint}.")
    print(f"{len(federation.sites)} enrolled, {len(online)} online.")
    rows = [("online" if s.name in online else "offline", s) for s in federation.sites]
    for state, site in [*rows, *(("revoked", site) for site in federation.revoked)]:
        print(f"  {state:8} {site.fingerprint}  {site.name}")
    return exit_status


def _open(given: Mapping[str, str]) -> Coordinator:
    return Coordinator.open(Path(given.get("folder", "federation")))


def _say_invitation(coordinator: Coordinator) -> None:
    print(f"Send {coordinator.invitation_file} to each hospital.")
    print(f"Its fingerprint is {coordinator.invitation.fingerprint}.")


def _say_expiry(coordinator: Coordinator) -> None:
    credential = coordinator.credential
    advice = " Run `fedcrc coordinator renew`." if credential.expires_soon else ""
    print(f"The certificate is valid until {credential.expires:%Y-%m-%d}.{advice}", flush=True)
