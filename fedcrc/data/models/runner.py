"""Runs a loaded model on one image at a time, from many threads."""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from monai import transforms
from numpy.typing import NDArray

from fedcrc.data.dicom.series import Series
from fedcrc.data.geometry import Volume
from fedcrc.data.models import explained
from fedcrc.data.models.images import Image, read_image
from fedcrc.data.models.network import Network, check_order
from fedcrc.data.models.pipeline import Pipeline, build
from fedcrc.data.models.preprocessing import prepare, restore
from fedcrc.errors import FedcrcError
from fedcrc.parallel import cores

_BYTES_PER_WINDOW_VOXEL = 500  # about what a 16-filter SegResNet needs
_ROUNDING = 1e-4
_NEED_GEOMETRY = (
    transforms.Spacing,
    transforms.Spacingd,
    transforms.Orientation,
    transforms.Orientationd,
)


_CUDNN = {"benchmark": False, "deterministic": True, "allow_tf32": False}
_settings_lock = threading.Lock()
_hosts_settings: list[tuple[int, dict[str, bool]]] = []  # once for each case under way


@contextmanager
def _repeatable() -> Iterator[None]:
    """A calibration must meet the same probabilities again when it is applied.

    Sums round differently when torch splits them, so cores go to cases instead. The last case
    to end puts back the settings that the first one found.
    """
    with _settings_lock:
        found = torch.get_num_threads(), {key: getattr(torch.backends.cudnn, key) for key in _CUDNN}
        _hosts_settings.append(found)
        _configure(1, _CUDNN)
    try:
        yield
    finally:
        with _settings_lock:
            found = _hosts_settings.pop()
            if not _hosts_settings:
                _configure(*found)


def _configure(threads: int, cudnn: dict[str, bool]) -> None:
    torch.set_num_threads(threads)
    for key, value in cudnn.items():
        setattr(torch.backends.cudnn, key, value)


class Runner:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.device = _device(network.device)
        self.pipeline = build(network, self.device)
        self._idle: deque[Pipeline] = deque()
        # Only the network waits here, so other cases are read and scored meanwhile.
        self._turns = threading.Semaphore(network.cases_at_once or self._cases_at_once())

    def __call__(self, paths: tuple[Path, ...], series: Sequence[Series] = ()) -> Volume:
        image = read_image(paths, self.pipeline.channels, self.pipeline.width_first, series)
        self._check(image)
        problem = (
            f"The model {self.network} failed on {image.path}, of shape {image.grid.array.shape}"
        )
        remedy = "Check its window and preprocessing, and the images."
        with explained(problem, remedy), _repeatable(), torch.no_grad():
            try:
                pipeline = self._idle.pop()
            except IndexError:
                pipeline = self.pipeline.replica()
            probabilities = self._run(pipeline, image)
        self._idle.append(pipeline)
        return image.on_grid(probabilities)

    def _check(self, image: Image) -> None:
        network, pipeline = self.network, self.pipeline
        if pipeline.channel_names and not image.is_colour:
            check_order(network.channels, pipeline.channel_names, str(network))
        # torch would take a 2-D batch for a single 3-D image.
        if image.array.ndim == 3 and any(p.ndim == 5 for p in pipeline.module.parameters()):
            raise FedcrcError(f"{network} is 3-D, and {image.path} is 2-D. Check the images.")
        if image.affine is None and any(isinstance(s, _NEED_GEOMETRY) for s in pipeline.steps):
            raise FedcrcError(
                f"{image.path} has no spacing or orientation, which the preprocessing of "
                f"{network} needs. Use a format that keeps them, such as NIfTI."
            )

    def _run(self, pipeline: Pipeline, image: Image) -> NDArray[Any]:
        prepared = prepare(pipeline, image)
        if pipeline.channels not in (None, len(prepared)):
            raise FedcrcError(
                f"{self.network} takes {pipeline.channels} input channel(s), and is given "
                f"{len(prepared)}. Check the images, and modalities under data.networks."
            )
        with self._turns:
            batch = prepared.as_tensor()[None].to(self.device, torch.float32)
            outputs = pipeline.inferer(batch, pipeline.module)
            if not isinstance(outputs, torch.Tensor) or outputs.shape[2:] != batch.shape[2:]:
                raise ValueError("its output is not one tensor on the grid of its input")
            probabilities = _activate(outputs[0].float(), pipeline.activation).cpu()
        return restore(pipeline, probabilities, prepared, image)

    def _cases_at_once(self) -> int:
        """One on a GPU; else one per core, as far as half the memory holds their windows."""
        if self.device.type == "cuda":
            return 1
        window = getattr(self.pipeline.inferer, "roi_size", None)
        if not isinstance(window, list | tuple) or not hasattr(os, "sysconf"):
            return cores()
        voxels = math.prod(max(side or 1, 1) for side in window)
        voxels *= getattr(self.pipeline.inferer, "sw_batch_size", 1)
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        return max(1, min(cores(), int(memory / 2 / (voxels * _BYTES_PER_WINDOW_VOXEL))))


def _activate(outputs: torch.Tensor, activation: str) -> torch.Tensor:
    low, high = (float(value) for value in torch.aminmax(outputs))
    if math.isnan(low) or math.isinf(low) or math.isinf(high):
        raise ValueError("its outputs are not finite")
    if activation == "sigmoid":
        return outputs.sigmoid()
    if activation == "softmax":
        if len(outputs) == 1:
            raise FedcrcError("A softmax over one output is always 1. Use activation=sigmoid.")
        return outputs.softmax(0)
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise FedcrcError(
            f"The model gives values from {low:.3g} to {high:.3g}, which are not probabilities. "
            "Under data.networks, give activation=sigmoid or softmax."
        )
    return outputs


def _device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise FedcrcError(f"device={name}, but torch finds no such GPU. Use device=auto.")
    return device


_loading = threading.Lock()


def predict(network: Network, images: tuple[Path, ...], series: Sequence[Series] = ()) -> Volume:
    """Float32 probabilities on the first image's grid, with a last axis of channels.

    `images` follow `network.modalities`. Safe to call from many threads, with the same result.
    """
    fingerprint = network.fingerprint()
    with _loading:
        runner = _runner(network, fingerprint)
    return runner(images, series)


@lru_cache(maxsize=16)  # the largest ensemble
def _runner(network: Network, fingerprint: str) -> Runner:
    """A loaded model. The fingerprint is in the key so that changed files are loaded again."""
    return Runner(network)
