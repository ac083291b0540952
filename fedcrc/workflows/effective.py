"""Refuses settings that the user gave explicitly and that would change nothing."""

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from fedcrc.core.loss import Loss
from fedcrc.data.settings import Files
from fedcrc.data.structures import READ_BY
from fedcrc.data.tabled import Losses
from fedcrc.errors import FedcrcError

if TYPE_CHECKING:
    from fedcrc.workflows.settings import Settings


def validate_explicit_keys(settings: Settings, keys: Collection[str]) -> None:
    """Raise unless each of `keys` takes effect in `settings`.

    Args:
        settings: The configuration that will run.
        keys: What was given on the command line or as keywords, spelled as in `data.labels`. A
            file of settings is not checked: its run-level values are defaults for its structures.
    """
    for key, cause in _find_ineffective_keys(settings, keys):
        raise FedcrcError(f"{key} has no effect: {cause}.")


def _find_ineffective_keys(settings: Settings, keys: Collection[str]) -> Iterator[tuple[str, str]]:
    structures = settings.aims
    first_name = next(iter(structures))

    def describe_override(key: str) -> str:
        return f"every structure sets its own. Remove it, or set structures.{first_name}.{key}"

    if "alpha" in keys and all(s.alpha != settings.alpha for s in structures.values()):
        yield "alpha", describe_override("alpha")
    names_loss = not {"loss", "loss._target_"}.isdisjoint(keys)
    for field in ("name", "cover", "min_voxels", "limit"):
        key, value = f"loss.{field}".removesuffix(".name"), getattr(settings.loss, field)
        is_explicit = key in keys or (names_loss and value != getattr(Loss, field))
        if is_explicit and all(getattr(s.loss, field) != value for s in structures.values()):
            yield key, describe_override(key)
    for field in READ_BY if isinstance(settings.sites, Files) else ():
        value = getattr(settings.sites, field)
        overrides = (s.reading.get(field, value) != value for s in structures.values())
        if f"data.{field}" in keys and value and all(overrides):
            yield f"data.{field}", describe_override(field)
    if isinstance(settings.sites, Losses):
        for key in keys:
            if key.partition(".")[0] in ("sets", "grid", "empty"):
                yield key, "a table of losses has its own thresholds and no empty cases. Remove it"
    if "dial" in keys and settings.dial and not settings.partition:
        yield "dial", "it needs a partition. Remove it, or add one"
    if "dial" in keys and settings.dial and settings.min_cases:
        yield "dial", "there is none with min_cases. Remove either"
