"""Who is who: the two files that pass between a hospital and the coordinator. Neither is secret."""

import hashlib
import ipaddress
import json
import re
import unicodedata
from dataclasses import dataclass

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec

from fedcrc.errors import FedcrcError
from fedcrc.validation import Checked

MAX_NAME = 64


def site_name(text: str) -> str:
    name = unicodedata.normalize("NFC", text).strip()
    if not 0 < len(name) <= MAX_NAME or not name.isprintable():
        raise FedcrcError(f"A site's name is 1 to {MAX_NAME} printable characters: {text!r:.80}.")
    return name


def host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(
        r"(?:\[([0-9a-fA-F:]+)\]|([A-Za-z0-9][\w.-]{0,252})):([0-9]{1,5})", address
    )
    if not found or not address.isascii() or not 0 < int(found[3]) < 2**16:
        raise FedcrcError(
            f"{address!r:.80} is not an address. Write HOST:PORT, as fedcrc.example.org:8443."
        )
    return found[1] or found[2], int(found[3])


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _fingerprint(content: bytes) -> str:
    """Short enough to read out on the telephone."""
    return _grouped(hashlib.sha256(content).hexdigest()[:32])


def _grouped(digits: str) -> str:
    return "-".join(re.findall("....", digits))


@dataclass(frozen=True)
class Enrolment(Checked):
    """What a hospital sends to the coordinator."""

    name: str
    public_key: str  # PEM, byte for byte as Flower sends it

    def __post_init__(self) -> None:
        try:
            key = pem.load_pem_public_key(self.public_key.encode())
        except ValueError, UnsupportedAlgorithm:
            key = None
        if not isinstance(key, ec.EllipticCurvePublicKey) or key.curve.name != "secp384r1":
            raise FedcrcError("it holds no P-384 public key. Ask for an unedited copy.")
        object.__setattr__(self, "name", site_name(self.name))
        object.__setattr__(self, "public_key", public_text(key))

    @property
    def fingerprint(self) -> str:
        return _fingerprint(self.public_key.encode())


@dataclass(frozen=True)
class Roster(Checked):
    """The sites that take part in a run."""

    sites: tuple[Enrolment, ...]

    @property
    def names(self) -> list[str]:
        return sorted(site.name for site in self.sites)

    @property
    def fingerprint(self) -> str:
        listed = sorted((site.name, site.public_key) for site in self.sites)
        return _fingerprint(json.dumps(listed).encode())


def typed_fingerprint(text: str) -> str:
    """As it is printed, however it was copied down."""
    digits = re.sub(r"[\s:-]", "", text).lower()
    if not re.fullmatch("[0-9a-f]{32}", digits):
        raise FedcrcError(
            f"roster={text:.80} is no fingerprint. Copy all eight groups of four, as `fedcrc site "
            "status` shows them, or give roster=null to pin none."
        )
    return _grouped(digits)


def public_text(key: ec.EllipticCurvePublicKey) -> str:
    return key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo).decode()


@dataclass(frozen=True)
class Invitation(Checked):
    """What the coordinator sends to every hospital."""

    address: str
    authority: str  # PEM: the only certificates that a site trusts

    def __post_init__(self) -> None:
        host_and_port(self.address)
        try:
            x509.load_pem_x509_certificates(self.authority.encode("ascii"))
        except ValueError:
            raise FedcrcError("it holds no certificate. Ask for an unedited copy.") from None

    @property
    def fingerprint(self) -> str:
        return _fingerprint(f"{self.address}\n{self.authority}".encode())
