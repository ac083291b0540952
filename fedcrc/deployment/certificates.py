"""The coordinator's TLS certificates: issued here, or an institution's own."""

import ssl
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedcrc.deployment.identity import ip_of, new_key
from fedcrc.deployment.private import write_secret
from fedcrc.errors import FedcrcError

SERVER_LIFE = timedelta(days=397)
AUTHORITY_LIFE = timedelta(days=3650)


@dataclass(frozen=True)
class Credential:
    """A key with its certificate chain, as one PEM text, so that both are replaced at once."""

    text: bytes

    @property
    def chain(self) -> list[x509.Certificate]:
        return x509.load_pem_x509_certificates(self.text)

    @property
    def public(self) -> str:
        return _as_text(self.chain)

    @property
    def expires(self) -> datetime:
        return min(certificate.not_valid_after_utc for certificate in self.chain)

    @property
    def expires_soon(self) -> bool:
        return self.expires < datetime.now(UTC) + timedelta(days=30)


def new_authority() -> Credential:
    return _issued(None, None, AUTHORITY_LIFE)


def issue(authority: Credential, host: str, life: timedelta = SERVER_LIFE) -> Credential:
    return _issued(authority, host, life)


def _issued(authority: Credential | None, host: str | None, life: timedelta) -> Credential:
    key, now = new_key(), datetime.now(UTC)
    signer = pem.load_pem_private_key(authority.text, None) if authority else key
    assert isinstance(signer, ec.EllipticCurvePrivateKey)
    subject = x509.Name.from_rfc4514_string(f"CN=fedcrc {'coordinator' if host else 'authority'}")
    signs = host is None
    usage = x509.KeyUsage(not signs, False, False, False, False, signs, signs, False, False)
    builder = (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(authority.chain[0].subject if authority else subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # a site's clock may be behind
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(signs, 0 if signs else None), True)
        .add_extension(usage, True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )
    if host:
        name = x509.IPAddress(ip) if (ip := ip_of(host)) else x509.DNSName(host)
        builder = builder.add_extension(x509.SubjectAlternativeName([name]), False)
        purpose = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        builder = builder.add_extension(purpose, False)
    secret = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    return Credential(secret + _as_text([builder.sign(signer, hashes.SHA384())]).encode())


def own_credential(certificate: Path, key: Path) -> Credential:
    try:
        secret = pem.load_pem_private_key(key.read_bytes(), None)
    except ValueError, TypeError:
        raise FedcrcError(f"{key} is not a PEM private key without a passphrase.") from None
    text = secret.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    return Credential(text + read_certificates(certificate).encode())


def read_certificates(path: Path) -> str:
    """The certificates of a PEM file, without any key that it also holds."""
    try:
        return _as_text(x509.load_pem_x509_certificates(path.read_bytes()))
    except ValueError:
        raise FedcrcError(f"{path} holds no PEM certificate (BEGIN CERTIFICATE).") from None


def trusting(authority: str) -> ssl.SSLContext:
    """A client's context that trusts this authority and no other, as a SuperNode's does."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=authority)
    return context


def refusal(credential: Credential, authority: str, host: str) -> str | None:
    """Why a site would refuse this server, by a handshake in memory."""
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_secret(Path(folder, "server.pem"), credential.text)
            serving.load_cert_chain(Path(folder, "server.pem"))
        client = trusting(authority).wrap_bio(down, up, server_hostname=host)
        server = serving.wrap_bio(up, down, server_side=True)
        for end in (client, server, client, server):
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        cause = getattr(error, "verify_message", None) or error.reason or str(error)
        return cause.replace("_", " ").lower().rstrip(".")
    return None


def _as_text(certificates: list[x509.Certificate]) -> str:
    return b"".join(c.public_bytes(pem.Encoding.PEM) for c in certificates).decode()
