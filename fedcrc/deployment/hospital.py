"""A hospital's folder: its key, the invitation that it accepted, and staying online."""

import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from fedcrc.deployment.identity import Enrolment, Invitation, Roster, new_key, public_text
from fedcrc.deployment.private import is_locked, locked, make_folder, read_secret, write_secret
from fedcrc.deployment.processes import run_group
from fedcrc.errors import FedcrcError
from fedcrc.storage import read_json, write_json
from fedcrc.validation import Checked

_MAX_PAUSE = 60  # seconds between starts of a SuperNode that keeps ending
_HEARTBEAT_TIMEOUT = 45  # seconds; a busy SuperNode sends a heartbeat at least every 30


@dataclass(frozen=True)
class RosterPin(Checked):
    fingerprint: str


class Refusal(IntEnum):
    """The SuperNode's exit status."""

    KEY = 70
    CLOCK = 71
    CERTIFICATE = 72


_REFUSALS = {
    Refusal.KEY: "The coordinator refused this site's key: it is not enrolled, or was revoked. "
    "Ask the coordinator to enrol {enrolment}, then join again. After a revocation, run "
    "`fedcrc site renew` first.",
    Refusal.CLOCK: "The coordinator refused this site's signature. Check both machines' clocks: "
    "this one may be at most 5 seconds ahead, or 5 minutes behind.",
    Refusal.CERTIFICATE: "The coordinator's certificate has expired, or is not the one that the "
    "invitation names. Ask for the present invitation. {log} has the details.",
}


class Hospital:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.expanduser().absolute()
        self.key_file = folder / "site.key"
        self.settings_file = folder / "settings.yaml"
        self.invitation_file = folder / "invitation.json"
        self.log = folder / "site.log"
        self.enrolment_file = folder / "enrolment.json"
        self.roster_file = folder / "roster.json"  # of the last run that it was asked into
        self.pin_file = folder / "pinned_roster.json"
        self.heartbeat_file = folder / "heartbeat"  # touched at each response of the coordinator

    @classmethod
    def open(cls, folder: Path) -> Hospital:
        hospital = cls(folder)
        if not hospital.key_file.exists():
            raise FedcrcError(
                f"There is no site in {folder}. Make one with `fedcrc site init`, or add "
                "folder=FOLDER."
            )
        return hospital

    @property
    def enrolment(self) -> Enrolment:
        return read_json(self.enrolment_file, Enrolment)

    @property
    def invitation(self) -> Invitation:
        return read_json(self.invitation_file, Invitation)

    @property
    def roster(self) -> Roster | None:
        return read_json(self.roster_file, Roster) if self.roster_file.exists() else None

    @property
    def pinned_fingerprint(self) -> str | None:
        """Of the approved roster. Until one is stored, that is the last run's."""
        if self.pin_file.exists():
            return read_json(self.pin_file, RosterPin).fingerprint
        return roster.fingerprint if (roster := self.roster) else None

    def pin_roster(self, fingerprint: str) -> None:
        if not self.pin_file.exists() or self.pinned_fingerprint != fingerprint:
            write_json(self.pin_file, RosterPin(fingerprint))

    @property
    def is_connected(self) -> bool:
        """Whether the site is running, and the coordinator has responded to it recently."""
        try:
            age = time.time() - self.heartbeat_file.stat().st_mtime
        except FileNotFoundError:
            return False
        return self.running and abs(age) < _HEARTBEAT_TIMEOUT

    @property
    def running(self) -> bool:
        return is_locked(self.folder / "running.lock")

    def alone(self) -> AbstractContextManager[None]:
        busy = f"The site in {self.folder} is running. Stop `fedcrc site join` first."
        return locked(self.folder / "running.lock", busy)

    def create(self) -> None:
        """Make the folder and the key, unless they are there."""
        if not self.key_file.exists():
            make_folder(self.folder)
            self.make_key()

    def renew(self) -> None:
        with self.alone():
            name = self.enrolment.name
            self.make_key()
            self.write_enrolment(name)

    def make_key(self) -> None:
        secret = new_key().private_bytes(
            pem.Encoding.PEM, pem.PrivateFormat.OpenSSH, pem.NoEncryption()
        )
        write_secret(self.key_file, secret)

    @property
    def key(self) -> ec.EllipticCurvePrivateKey:
        try:
            key = pem.load_ssh_private_key(read_secret(self.key_file), None)
        except FedcrcError:
            raise
        except ValueError, TypeError:
            key = None
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise FedcrcError(f"{self.key_file} is damaged. `fedcrc site renew` makes a new key.")
        return key

    def write_enrolment(self, name: str) -> None:
        write_json(self.enrolment_file, Enrolment(name, public_text(self.key.public_key())))

    def stay_online(self, invitation: Invitation) -> None:
        """Until interrupted or refused. A SuperNode ends when its SuperLink has restarted."""
        write_json(self.invitation_file, invitation)
        self.heartbeat_file.unlink(missing_ok=True)
        pause, address = 0.0, invitation.address
        while True:
            print(f"Connecting to {address}. It keeps trying, and says when it is in.", flush=True)
            began = time.monotonic()
            try:
                status = run_group("fedcrc.deployment.node", self.folder, self.log)
            finally:
                self.heartbeat_file.unlink(missing_ok=True)
            if status in _REFUSALS:
                words = _REFUSALS[Refusal(status)]
                raise FedcrcError(words.format(enrolment=self.enrolment_file, log=self.log))
            print(f"The connection ended. {self.log} has the details.", flush=True)
            pause = 0 if time.monotonic() - began > _MAX_PAUSE else pause
            time.sleep(pause)
            pause = min(2 * pause + 1, _MAX_PAUSE)
