"""Masks that cancel in the sum over all sites (Bonawitz et al., CCS 2017).

Each pair of sites agrees a secret by X25519. HKDF ties it to one request, and ChaCha20 expands it
to a mask that one of them adds and the other subtracts, modulo 2^64. Nothing recovers the masks
of a site that is lost, so no sum is ever opened without it.
"""

import hashlib
import json

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from fedcrc.deployment.identity import Enrolment, Roster, public_text
from fedcrc.errors import FedcrcError
from fedcrc.federation.privacy.parameters import Privacy
from fedcrc.federation.replies import Masked, RefusedError
from fedcrc.federation.requests import Add, Member, Offer
from fedcrc.validation import plain

Words = NDArray[np.uint64]
_ECDSA = ec.ECDSA(hashes.SHA384())


def _statement(nonce: str, key: str) -> bytes:
    """The enrolled key also signs the times of Flower's requests, which never look like this."""
    return f"fedcrc offers, for the run {nonce}, the key {key}".encode()


def is_signed(member: Member, nonce: str) -> bool:
    """Its `public_key` must have passed as an `Enrolment`."""
    enrolled = serialization.load_pem_public_key(member.public_key.encode())
    assert isinstance(enrolled, ec.EllipticCurvePublicKey)
    try:
        signature = bytes.fromhex(member.offer.signature)
        enrolled.verify(signature, _statement(nonce, member.offer.key), _ECDSA)
    except InvalidSignature:
        return False
    return True


def words_of(masked: Masked) -> Words:
    return np.frombuffer(bytes.fromhex(masked.words), "<u8")


class Seal:
    """A site's part in one run. Its key is in memory only, and goes with the run."""

    def __init__(
        self, nonce: str, enrolled: ec.EllipticCurvePrivateKey, privacy: Privacy | None = None
    ) -> None:
        self.privacy = privacy or None
        self.nonce, self._secret = nonce, X25519PrivateKey.generate()
        key = self._secret.public_key().public_bytes_raw().hex()
        self.offer = Offer(key, enrolled.sign(_statement(nonce, key), _ECDSA).hex())
        self._enrolled = public_text(enrolled.public_key())
        self._last: Add | None = None

    def has_added(self, nonce: str | None) -> bool:
        """Whether it has answered a round of that run, and so has accepted its roster."""
        return nonce == self.nonce and self._last is not None

    def roster(self, request: Add) -> Roster:
        """Who takes part. It refuses a round that is not new, and a key that is not signed."""
        if request.nonce != self.nonce or (self._last and request.round <= self._last.round):
            raise RefusedError("replay", f"round {request.round} of the run {request.nonce}")
        if self._last and request.members != self._last.members:
            raise RefusedError("key", "the sites or their keys have changed within the run")
        if request.privacy != self.privacy:
            raise RefusedError("request", "the privacy parameters have changed within the run")
        try:
            roster = Roster(tuple(Enrolment(one.name, one.public_key) for one in request.members))
        except FedcrcError as error:
            raise RefusedError("key", str(error)) from None
        members = request.members
        if [one.offer for one in members if one.public_key == self._enrolled] != [self.offer]:
            raise RefusedError("key", "the key that this site offered is not in the run")
        if len({one.offer.key for one in members}) < len(members):
            raise RefusedError("key", "two sites are said to have one key")
        for one in members if self._last is None else ():
            if not is_signed(one, self.nonce):
                raise RefusedError(
                    "key", f"{one.name} did not sign the key that is said to be its own"
                )
        return roster

    def masked(self, request: Add, words: Words) -> Masked:
        """After `roster`. The masks cancel only if every site was sent the very same request."""
        self._last, words = request, words.copy()
        context = hashlib.sha256(json.dumps(plain(request), sort_keys=True).encode()).digest()
        for key in {one.offer.key for one in request.members} - {self.offer.key}:
            mask = self._mask(key, context, len(words))
            words = words + mask if self.offer.key < key else words - mask
        return Masked(self.nonce, request.round, words.astype("<u8").tobytes().hex())

    def _mask(self, key: str, context: bytes, size: int) -> Words:
        try:
            shared = self._secret.exchange(X25519PublicKey.from_public_bytes(bytes.fromhex(key)))
        except ValueError:
            raise RefusedError("key", "a site's key would give no secret") from None
        once = HKDF(hashes.SHA256(), 32, None, b"fedcrc mask " + context).derive(shared)
        stream = Cipher(algorithms.ChaCha20(once, bytes(16)), None).encryptor()
        return np.frombuffer(stream.update(bytes(8 * size)), "<u8")
