"""The coordinator's folder: its address, its certificates and who is enrolled."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from fedcrc.data.names import spelling_key
from fedcrc.deployment import certificates
from fedcrc.deployment.certificates import Credential
from fedcrc.deployment.identity import (
    Enrolment,
    Invitation,
    Roster,
    host_and_port,
    ip_of,
    site_name,
)
from fedcrc.deployment.private import is_locked, locked, make_folder, read_secret, write_secret
from fedcrc.deployment.processes import run_group
from fedcrc.errors import FedcrcError, nearest
from fedcrc.storage import read_json, write_json
from fedcrc.validation import Checked


@dataclass(frozen=True)
class Federation(Checked):
    listen: str
    sites: tuple[Enrolment, ...] = ()
    revoked: tuple[Enrolment, ...] = ()

    @property
    def fingerprint(self) -> str:
        return Roster(self.sites).fingerprint


@dataclass(frozen=True)
class OwnCertificates:
    certificate: Path  # with any intermediates
    key: Path
    authority: Path | None = None  # None: as before

    @classmethod
    def of(cls, given: Mapping[str, str]) -> OwnCertificates | None:
        files = {key: Path(given[key]).expanduser() for key in cls.__annotations__ if key in given}
        if files and not {"certificate", "key"} <= files.keys():
            raise FedcrcError("An own certificate needs both certificate=FILE and key=FILE.")
        return cls(**files) if files else None


class Coordinator:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.expanduser().absolute()
        self.roster = folder / "federation.json"
        self.invitation_file = folder / "invitation.json"
        self.server_file = folder / "server.pem"
        self.log = folder / "coordinator.log"
        self.link_file = folder / "flower" / "link.json"  # written by the SuperLink once it is up

    @classmethod
    def open(cls, folder: Path, key: str = "folder") -> Coordinator:
        coordinator = cls(folder)
        if not coordinator.roster.exists():
            raise FedcrcError(
                f"There is no federation in {folder}. Make one with `fedcrc coordinator create`, "
                f"or add {key}=FOLDER."
            )
        return coordinator

    @classmethod
    def create(
        cls, folder: Path, address: str, listen: str | None, own: OwnCertificates | None
    ) -> Coordinator:
        coordinator = cls(folder)
        if coordinator.roster.exists():
            raise FedcrcError(f"{folder} already holds a federation. For another, add folder=NEW.")
        host_and_port(listen or address)
        issued = _certified(address, own, None, None)
        make_folder(coordinator.folder)
        coordinator._store(*issued)
        write_json(coordinator.roster, Federation(listen or address))
        return coordinator

    @property
    def running(self) -> bool:
        return is_locked(self.folder / "running.lock")

    @property
    def federation(self) -> Federation:
        return read_json(self.roster, Federation)

    @property
    def invitation(self) -> Invitation:
        return read_json(self.invitation_file, Invitation)

    @property
    def credential(self) -> Credential:
        return Credential(read_secret(self.server_file))

    def enrol(self, enrolments: Sequence[Enrolment]) -> None:
        """All or none. A running SuperLink follows the roster."""
        with locked(self.folder / "roster.lock"):
            federation = self.federation
            sites = list(federation.sites)
            for new in enrolments:
                if new not in sites:
                    _refuse_clash(new, sites, federation.revoked)
                    sites.append(new)
            sites.sort(key=lambda site: site.name)
            write_json(self.roster, replace(federation, sites=tuple(sites)))

    def revoke(self, name: str) -> None:
        with locked(self.folder / "roster.lock"):
            federation = self.federation
            sites = {site.name: site for site in federation.sites}
            if (gone := sites.pop(site_name(name), None)) is None:
                hint = nearest(name, sites) if sites else "No site is."
                raise FedcrcError(f"Site {name} is not enrolled. {hint}")
            kept, revoked = tuple(sites.values()), (*federation.revoked, gone)
            write_json(self.roster, replace(federation, sites=kept, revoked=revoked))

    def renew(self, address: str | None, listen: str | None, own: OwnCertificates | None) -> bool:
        """Returns whether the invitation has changed, so that hospitals need it again."""
        before, ours = self.invitation, self.folder / "authority.pem"
        if not own and not ours.exists():
            raise FedcrcError(
                "This federation uses your own certificate. Add certificate=FILE key=FILE."
            )
        host_and_port(listen or before.address)
        signer = None if own else Credential(read_secret(ours))
        self._store(*_certified(address or before.address, own, signer, before.authority))
        with locked(self.folder / "roster.lock"):
            federation = self.federation
            follows = address if federation.listen == before.address else None
            listen = listen or follows or federation.listen
            write_json(self.roster, replace(federation, listen=listen))
        return self.invitation != before

    def _store(self, invitation: Invitation, server: Credential, signer: Credential | None) -> None:
        if signer:
            write_secret(self.folder / "authority.pem", signer.text)
        else:
            (self.folder / "authority.pem").unlink(missing_ok=True)
        write_secret(self.server_file, server.text)
        write_json(self.invitation_file, invitation)

    def serve(self) -> None:
        """Run the SuperLink until interrupted."""
        invitation, listen = self.invitation, self.federation.listen
        host = host_and_port(invitation.address)[0]
        if cause := certificates.refusal(self.credential, invitation.authority, host):
            raise FedcrcError(
                f"Hospitals would refuse the certificate: {cause}. Run `fedcrc coordinator renew`."
            )
        busy = f"The coordinator of {self.folder} is already running."
        with locked(self.folder / "running.lock", busy), _listening(listen) as public:
            self.link_file.unlink(missing_ok=True)
            run_group("fedcrc.deployment.link", self.folder, self.log, [public.fileno()])
        raise FedcrcError(f"The SuperLink stopped by itself. {self.log} has the details.")


def _certified(
    address: str, own: OwnCertificates | None, signer: Credential | None, trusted: str | None
) -> tuple[Invitation, Credential, Credential | None]:
    """The invitation, the server's credential, and the authority's if it is ours."""
    host = host_and_port(address)[0]
    if (ip := ip_of(host)) and ip.is_unspecified:
        raise FedcrcError(
            f"Hospitals cannot dial {address}. Give this machine's name as address=HOST:PORT, "
            f"and add listen={address}."
        )
    if own is None:
        if not signer or signer.expires < datetime.now(UTC) + certificates.SERVER_LIFE:
            signer = certificates.new_authority()
        return Invitation(address, signer.public), certificates.issue(signer, host), signer
    authority = certificates.read_certificates(own.authority) if own.authority else trusted
    if authority is None:
        raise FedcrcError("Add authority=FILE: the root certificate that hospitals are to trust.")
    server = certificates.own_credential(own.certificate, own.key)
    if cause := certificates.refusal(server, authority, host):
        raise FedcrcError(
            f"Hospitals would refuse {own.certificate}: {cause}. It must be valid now for {host}, "
            "match key=FILE, and lead through its intermediates to the root in authority=FILE."
        )
    return Invitation(address, authority), server, None


def _refuse_clash(new: Enrolment, sites: list[Enrolment], revoked: Sequence[Enrolment]) -> None:
    if any(old.public_key == new.public_key for old in revoked):
        raise FedcrcError(
            f"The key of {new.name} was revoked. The hospital makes a new one with "
            "`fedcrc site renew`. Nobody was enrolled."
        )
    for old in sites:
        if spelling_key(old.name) == spelling_key(new.name) or old.public_key == new.public_key:
            same = "key" if old.public_key == new.public_key else "name"
            raise FedcrcError(
                f"{new.name} ({new.fingerprint}) has the same {same} as {old.name} "
                f"({old.fingerprint}). To replace a site, revoke it first. Nobody was enrolled."
            )


def _listening(address: str) -> socket.socket:
    host, port = host_and_port(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise FedcrcError(
            f"Cannot listen on {address}: {error.strerror}. Free the port, or choose another "
            "with `fedcrc coordinator renew listen=HOST:PORT`."
        ) from None
