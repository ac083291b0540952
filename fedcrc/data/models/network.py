"""The settings of a frozen model, and its fingerprint. Importing it imports no torch."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from fedcrc.data.models import require_models_extra
from fedcrc.data.models.bundle import Bundle, find_bundle
from fedcrc.data.models.checkpoints import Checkpoint, find_checkpoint
from fedcrc.errors import FedcrcError, listed, reading_files
from fedcrc.storage import digest, file_digest
from fedcrc.validation import Checked

Activation = Literal["sigmoid", "softmax", "none"]
Count = Annotated[int, Field(gt=0)]

_ANY_KIND = {"activation", "modalities", "channel_names", "device", "cases_at_once"}
_OWN_STEPS = {"preprocessing", "window", "overlap"}
_SETTINGS = {
    "bundle": {"version", "url", "checksum", "weights"},
    "architecture": {"weights", *_OWN_STEPS},
    "exported": _OWN_STEPS,
}


@dataclass(frozen=True)
class Network(Checked):
    """One of: a MONAI `bundle`, a MONAI `architecture` with `weights`, or an `exported` model."""

    bundle: str | None = None  # a folder, or with `version` a name for MONAI's download
    version: str | None = None
    url: str | None = None  # a mirror of the bundle's zip file
    checksum: Annotated[str, Field(pattern="^[0-9a-fA-F]{40}$")] | None = None  # its SHA-1
    architecture: dict[str, Any] | None = None
    weights: Path | None = None
    exported: Path | None = None
    preprocessing: tuple[dict[str, Any], ...] | None = None
    window: Annotated[tuple[Count, ...], Field(min_length=2, max_length=3)] | None = None
    overlap: Annotated[float, Field(ge=0, lt=1)] | None = None
    activation: Activation | None = None
    modalities: Annotated[tuple[str, ...], Field(min_length=1)] | None = None  # file-name suffixes
    channel_names: tuple[str, ...] | None = None  # what they are, where suffixes do not say
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    cases_at_once: Count | None = None

    def __post_init__(self) -> None:
        given = {key for key, value in vars(self).items() if value is not None}
        if len(kinds := given & set(_SETTINGS)) != 1:
            raise FedcrcError(
                "A model under data.networks needs exactly one of bundle, architecture "
                f"(with weights) and exported; it has {' and '.join(sorted(kinds)) or 'none'}."
            )
        (kind,) = kinds
        if stray := sorted(given - kinds - _ANY_KIND - _SETTINGS[kind]):
            raise FedcrcError(
                f"Under data.networks, {' and '.join(stray)} cannot go with {kind}. Leave it out."
            )
        if self.architecture is not None and self.weights is None:
            raise FedcrcError("Under data.networks, an architecture needs weights=FILE.")
        if kind != "bundle" and self.activation is None:
            raise FedcrcError(
                "Under data.networks, say how the model's outputs become probabilities: "
                "activation=sigmoid, softmax, or none if they already are."
            )
        if kind != "bundle" and self.preprocessing is None:
            raise FedcrcError(
                "Under data.networks, give the preprocessing that the model was trained with, "
                "as a list of MONAI transforms, or preprocessing=[] if it takes raw values."
            )
        if self.overlap is not None and self.window is None:
            raise FedcrcError("Under data.networks, overlap needs a window, such as [96,96,96].")
        if self.modalities:
            # YAML and Hydra read nnU-Net's unquoted 0000 as the number 0.
            names = tuple(n.zfill(4) if n.isdigit() else n for n in self.modalities)
            if len(set(names)) < len(names):
                raise FedcrcError(f"modalities={list(names)} names a channel twice.")
            object.__setattr__(self, "modalities", names)
            if self.channel_names and len(self.channel_names) != len(names):
                raise FedcrcError("Under data.networks, channel_names needs one name per modality.")
        # Workers may run in another folder.
        for key in ("weights", "exported"):
            if path := getattr(self, key):
                object.__setattr__(self, key, Path(path).expanduser().absolute())
        if self.bundle and (folder := Path(self.bundle).expanduser()).is_dir():
            object.__setattr__(self, "bundle", str(folder.absolute()))

    def __hash__(self) -> int:
        return hash((self.bundle, self.weights, self.exported))

    def __str__(self) -> str:
        return str(self.bundle or self.weights or self.exported)

    @property
    def channels(self) -> tuple[str, ...]:
        """What the input channels are, in order, as far as the settings say."""
        return self.channel_names or self.modalities or ()

    def open_bundle(self) -> Bundle | None:
        """The bundle, if this is one. A name is downloaded the first time."""
        if self.bundle is None:
            return None
        return find_bundle(self.bundle, self.version, self.url, self.checksum)

    def get_checkpoint(self, bundle: Bundle | None) -> Checkpoint:
        """Return the weights or exported model, which must exist. `bundle` is `open_bundle()`."""
        if bundle:
            checkpoint = find_checkpoint(bundle.config_file, bundle.config(), self.weights)
        else:
            checkpoint = Checkpoint(cast(Path, self.weights or self.exported))
        if not checkpoint.path.is_file():
            raise FedcrcError(
                f"The model's weights are not at {checkpoint.path}. Check data.networks."
            )
        return checkpoint

    def fingerprint(self) -> str:
        """A digest of all that decides the output, and of no path or device."""
        channels = canonical(self.channels)
        bundle = self.open_bundle()
        steps = [self.architecture, self.preprocessing, self.window, self.overlap, self.activation]
        checkpoint = self.get_checkpoint(bundle)
        with reading_files():
            weights_digest = file_digest(checkpoint.path)
            if checkpoint.key not in (None, "model") and _is_key_decisive(
                checkpoint, weights_digest
            ):
                weights_digest = digest(weights_digest, checkpoint.key)
            return digest(
                weights_digest,
                bundle.fingerprint() if bundle else None,
                json.dumps(steps, sort_keys=True),
                () if channels == ("0000",) else channels,  # nnU-Net's suffix for a lone channel
            )


@lru_cache(maxsize=32)
def _is_key_decisive(checkpoint: Checkpoint, _content_digest: str) -> bool:
    """Return whether the key selects other weights than the file alone would."""
    require_models_extra()
    from fedcrc.data.models.weights import is_key_decisive  # imports torch

    return is_key_decisive(checkpoint)


_SEQUENCES = {
    "t1": ("t1", "t1n", "t1w"),
    "t1c": ("t1c", "t1ce", "t1gd"),
    "t2": ("t2", "t2w"),
    "flair": ("flair", "t2f", "t2flair"),
}
_SPELLINGS = {spelling: name for name, spellings in _SEQUENCES.items() for spelling in spellings}


def canonical(names: Sequence[str]) -> tuple[str, ...]:
    """One spelling per channel, so that BraTS's t1ce and a bundle's T1c agree."""
    plain = [re.sub(r"[\W_]", "", name.casefold()) for name in names]
    return tuple(_SPELLINGS.get(name, name) for name in plain)


def check_order(given: Sequence[str], wanted: Sequence[str], model: str) -> None:
    """Refuse channels that are not known to be those that the model's metadata names."""
    have, want = canonical(given), canonical(wanted)
    # A lone channel is usually just called "image", and there is no order to get wrong.
    lone = len(want) == 1 and len(have) <= 1 and not {*have, *want} <= set(_SEQUENCES)
    if have == want or lone or len(set(want)) < len(want) or (len(want) == 1 and not have):
        return
    takes = f"{model} takes the channels {listed(wanted)}, in that order"
    if sorted(have) == sorted(want):
        order = ",".join(given[have.index(name)] for name in want)
        raise FedcrcError(
            f"{takes}, and is given {listed(given)}. Give them in the order [{order}]."
        )
    if given and len(have) != len(want):
        raise FedcrcError(
            f"{takes}, and is given {len(given)}: {listed(given)}. "
            "Correct modalities under data.networks."
        )
    raise FedcrcError(
        f"{takes}, and fedcrc cannot tell that {listed(given) or 'the images'} are those. Once you "
        f"have checked the order, say so with channel_names=[{','.join(wanted)}] under "
        "data.networks."
    )
