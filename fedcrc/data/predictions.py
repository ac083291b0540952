"""One case's maps, from saved files or from networks, on one grid."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcrc.core.case import Held, Inputs
from fedcrc.data import formats
from fedcrc.data.dicom.series import Series
from fedcrc.data.formats.stored import Known, Regions, Stored, once
from fedcrc.data.geometry import Volume, lined_up, three_axes
from fedcrc.data.maps import FEW, channels_last, checked_map, hard_map, softmax, sum_of_channels
from fedcrc.data.masks import label_key, mask_of, regions_of
from fedcrc.data.models import require_models_extra
from fedcrc.data.models.network import Network
from fedcrc.errors import FedcrcError

_COLOUR_MAPS = ("viridis", "plasma", "inferno", "magma", "cividis", "jet", "turbo", "coolwarm")


@dataclass(frozen=True)
class Source:
    """Where one model's map of a case comes from: a saved file, or images and a network."""

    paths: tuple[Path, ...]
    network: Network | None = None
    given: Stored | None = None  # an array, which its path only names
    own: bool = False  # it holds one structure alone
    series: tuple[Series, ...] = ()  # its case's; DICOM objects are drawn on the first

    def files(self) -> tuple[Path, ...]:
        """Every file that is read."""
        if self.given:
            return ()
        if self.network:
            slices = {one.path: one.files for one in self.series}
            return tuple(file for path in self.paths for file in slices.get(path, (path,)))
        companion = formats.companion_of(self.paths[0])
        return (*self.paths, companion) if companion else self.paths


@dataclass(frozen=True)
class Predicted:
    """Maps with three axes. The first source's file sets their grid."""

    volumes: tuple[Volume, ...]
    stored: Stored | None  # the first source's file, if it is a saved map
    shape: tuple[int, ...]  # of that file's spatial axes
    held: tuple[Held, ...]  # per model


def decoded(
    file: Path | Stored,
    shared: Known,
    own: bool = False,
    series: Sequence[Series] = (),
    grid: Volume | None = None,
) -> Stored:
    """Once for all of a case's structures. A file that is one's `own` is not kept."""
    if isinstance(file, Stored):
        return file
    return once({} if own else shared, file, lambda: formats.read(file, series, grid))


def predicted(
    sources: tuple[Source, ...], inputs: Inputs, region: bool, shared: Known
) -> Predicted:
    """Read or compute every map. `region` says that the channels are a named region's."""
    first = _one(sources[0], inputs, region, shared)
    grid, path = first.volumes[0], sources[0].paths[0]
    others, held = [], first.held
    for source in sources[1:]:
        one = _one(source, inputs, region, shared)
        volume, held = one.volumes[0], held + one.held
        others.append(lined_up(volume, source.paths[0], grid, path))
        if grid.affine is None and volume.array.shape == grid.array.shape:
            grid = replace(grid, affine=volume.affine)  # so that the rest are turned to match it
    return replace(first, volumes=(grid, *others), held=held)


def _one(source: Source, inputs: Inputs, region: bool, shared: Known) -> Predicted:
    held = Held()
    if source.network is not None:
        require_models_extra()
        from fedcrc.data.models.runner import predict  # imports torch

        stored, name = None, f"the network's output for {source.paths[0]}"
        run = source.network, source.paths, source.series
        volume = once(shared, run, lambda: predict(*run))
        array = _picked(volume.array, inputs, region, name)
        array = checked_map(array, "probabilities", name)
    else:
        stored = decoded(source.given or source.paths[0], shared, source.own, source.series)
        name = str(source.paths[0])
        volume = stored.volume
        if stored.named and not inputs.hard:
            array, held = _fractions(stored, inputs)
        elif inputs.hard:
            array, held = _hard(stored, inputs, source.own)
        else:
            layers = _layers(stored, inputs, region, source.own)
            array = _soft(stored, layers, inputs, region, source.own)
            held = Held(channels=layers.shape[-1] if layers.shape[-1] > 1 and not source.own else 0)
        if stored.named and inputs.prediction_labels:
            held = replace(held, is_imported=_is_clinicians_file(stored.named, inputs))
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        array = array.copy(order="K")  # frees the other channels
    if (spatial := three_axes(array)) is None:
        raise FedcrcError(f"{name} has the shape {volume.array.shape}. Save one 2-D or 3-D case.")
    return Predicted((replace(volume, array=spatial),), stored, array.shape, (held,))


def _hard(stored: Stored, inputs: Inputs, own: bool) -> tuple[NDArray[Any], Held]:
    if stored.kind == "nnunet" or (stored.named and stored.named.fractional):
        raise FedcrcError(f"{stored.path} holds probabilities. Leave out data.values=labels.")
    mask, held = mask_of(stored, inputs.predicted, hard=True, slices=inputs.slices, own=own)
    return hard_map(mask.array), held


def _is_clinicians_file(named: Regions, inputs: Inputs) -> bool:
    """Return whether a file with the model's ROI also has the reference, or manual ROIs."""
    reference_names = set(map(label_key, inputs.listed or ()))
    reference_names -= set(map(label_key, inputs.predicted or ()))
    has_reference = any(label_key(region.name) in reference_names for region in named.regions)
    return has_reference or len({region.automatic for region in named.regions}) > 1


def _fractions(stored: Stored, inputs: Inputs) -> tuple[NDArray[Any], Held]:
    assert stored.named
    if not stored.named.fractional:
        raise FedcrcError(f"{stored.path} holds hard masks, among probabilities. Give one kind.")
    chosen, held = regions_of(stored.named, inputs.predicted, predicted=True)
    return checked_map(stored.named.voxels(chosen), inputs.values, str(stored.path)), held


def _layers(stored: Stored, inputs: Inputs, region: bool, own: bool) -> NDArray[Any]:
    """With a last axis of channels."""
    array, name = stored.volume.array, str(stored.path)
    if inputs.prediction_labels and not own:
        raise FedcrcError(
            f"data.prediction_labels has no effect on the probabilities in {name}. Choose their "
            "channel with data.channels; or, for hard masks, add data.values=labels."
        )
    if stored.segments:
        raise FedcrcError(f"{name} holds labels, not probabilities. Add data.values=labels.")
    if stored.colour and (stored.indices is not None or not inputs.channels or _is_mapped(array)):
        raise FedcrcError(
            f"{name} is in colour (shape {array.shape}). If a colour map such as viridis made it, "
            "save the probabilities as grey. If the colours are labels, add data.values=labels. "
            "If each band holds a class's probabilities, choose one with data.channels=[...]."
        )
    if region and stored.kind == "nnunet":
        raise FedcrcError(f"{name} has nnU-Net's own channel order. Add data.channels=[...].")
    alone = own and (region or min(array.shape[0], array.shape[-1]) > FEW)  # so it has no channels
    return channels_last(
        array, stored.axes, None if alone else inputs.channels, name, inputs.slices
    )


def _soft(
    stored: Stored, layers: NDArray[Any], inputs: Inputs, region: bool, own: bool
) -> NDArray[Any]:
    shape, name = stored.volume.array.shape, str(stored.path)
    shown = f"{name} (shape {shape[::-1] if stored.kind == 'nnunet' else shape})"
    values = inputs.values
    if inputs.activation == "softmax":
        activated = once(stored.known, ("softmax", layers.shape), lambda: softmax(layers, name))
        return checked_map(_picked(activated, inputs, region, shown), "probabilities", name)
    if own and layers.shape[-1] == 1:
        return checked_map(layers[..., 0], values, name)
    if values == "logits" and layers.shape[-1] > 1:
        if not inputs.activation:
            raise FedcrcError(
                f"{shown} holds {layers.shape[-1]} channels of logits. Say what the model was "
                "trained with: data.activation=softmax or data.activation=sigmoid."
            )
        if len(inputs.channels or ()) > 1:
            raise FedcrcError("Sigmoid channels do not add up. Choose one in data.channels.")
    return checked_map(_picked(layers, inputs, region, shown), values, name)


def _is_mapped(rgb: NDArray[Any]) -> bool:
    """Whether the colours lie on one of the usual colour maps, so that no band is a probability."""
    from matplotlib import colormaps

    pixels = rgb.reshape(-1, 3)
    sample = pixels[:: len(pixels) // 256 + 1] / np.iinfo(rgb.dtype).max
    ramps = (colormaps[name](np.linspace(0, 1, 256))[:, :3] for name in _COLOUR_MAPS)
    distances = (np.abs(sample[:, None] - ramp).max(axis=2).min(axis=1) for ramp in ramps)
    # Black is the start of some, and the background of any picture.
    return bool(np.median(sample.max(axis=1))) and any(np.mean(d < 0.04) > 0.95 for d in distances)


def _picked(array: NDArray[Any], inputs: Inputs, region: bool, name: str) -> NDArray[Any]:
    count = array.shape[-1]
    if count == 1 and len(inputs.models) > 1:  # the channels are meant for another model
        return array[..., 0]
    if region and count not in (1, 3):
        raise FedcrcError(
            f"{name} has {count} channels, but data.region expects three: core, whole tumour and "
            "enhancing. Add data.channels=[...]."
        )
    return sum_of_channels(array, inputs.channels, name)
