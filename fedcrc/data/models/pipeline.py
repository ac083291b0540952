"""Builds the parts of a model from its settings: pre-processing, network, inferer, activation."""

import copy
import importlib
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.inferers import SimpleInferer, SlidingWindowInferer

from fedcrc.data.models import explained
from fedcrc.data.models.bundle import Bundle
from fedcrc.data.models.network import Activation, Network
from fedcrc.data.models.weights import load_exported, load_weights
from fedcrc.errors import FedcrcError

# fedcrc reads the images itself, channels first, and so stands in for these.
_READING = (
    transforms.LoadImage,
    transforms.LoadImaged,
    transforms.EnsureChannelFirst,
    transforms.EnsureChannelFirstd,
)
_KEEP_LOGITS = (
    transforms.Invertd,
    transforms.EnsureTyped,
    transforms.ToTensord,
    transforms.ToDeviced,
)


@dataclass(frozen=True)
class Pipeline:
    steps: tuple[Any, ...]
    module: torch.nn.Module
    inferer: Any
    activation: Activation
    on_dictionaries: bool = False  # whether every step takes one, as a bundle's do
    key: str = "image"  # under which dictionary transforms find the image
    channels: int | None = None  # input channels, where the model states them
    channel_names: tuple[str, ...] = ()
    width_first: bool = False  # how it takes pictures; MONAI's LoadImage turns them so

    def replica(self) -> Pipeline:
        """A copy that shares the weights. MONAI's objects keep state, so each thread needs one."""
        tensors = [*self.module.parameters(), *self.module.buffers()]
        shared: dict[int, Any] = {id(tensor): tensor for tensor in tensors}
        if isinstance(self.module, torch.fx.GraphModule):  # an exported graph keeps none
            shared[id(self.module)] = self.module
        return copy.deepcopy(self, shared)


def build(network: Network, device: torch.device) -> Pipeline:
    bundle = network.open_bundle()
    checkpoint = network.get_checkpoint(bundle)
    with (
        explained(f"The model {network} cannot be built", "Check its settings."),
        warnings.catch_warnings(action="ignore", category=FutureWarning),  # about MONAI's API
    ):
        if bundle:
            with _importing_from(bundle.folder):
                pipeline = _from_bundle(bundle, network, device)
        else:
            pipeline = _from_settings(network, device)
        if not network.exported:
            load_weights(pipeline.module, checkpoint.path, checkpoint.key)
            pipeline.module.to(device).eval()
    for step in pipeline.steps:
        if isinstance(step, transforms.RandomizableTrait):
            raise FedcrcError(
                f"The preprocessing of {network} is random ({type(step).__name__}), so its maps "
                "could not be repeated. Leave training augmentations out."
            )
    return replace(pipeline, steps=tuple(s for s in pipeline.steps if not isinstance(s, _READING)))


def _from_settings(network: Network, device: torch.device) -> Pipeline:
    assert network.activation and network.preprocessing is not None
    steps = _flat(transforms.Compose([*map(_instantiate, network.preprocessing)]))
    if network.exported:
        from torch.export.passes import move_to_device_pass

        module = move_to_device_pass(load_exported(network.exported), device).module()
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        channels = inputs[0].meta["val"].shape[1]
    else:
        assert network.architecture is not None
        module = _instantiate(network.architecture)
        channels = network.architecture.get("in_channels")
    inferer = SimpleInferer()
    if network.window:
        overlap = 0.25 if network.overlap is None else network.overlap
        inferer = SlidingWindowInferer(network.window, overlap=overlap)
    return Pipeline(
        tuple(steps),
        module,
        inferer,
        network.activation,
        channels=channels if isinstance(channels, int) else None,
        width_first=_width_first(steps, network),
    )


def _instantiate(config: dict[str, Any]) -> Any:
    if "_target_" not in config:
        raise FedcrcError(
            f"Under data.networks, {config} needs _target_: the name of a MONAI class."
        )
    return ConfigParser({"item": copy.deepcopy(config)}).get_parsed_content("item")


def _from_bundle(bundle: Bundle, network: Network, device: torch.device) -> Pipeline:
    config, metadata = copy.deepcopy((bundle.config(), bundle.metadata()))
    network_key = "network" if "network" in config else "network_def"
    for key in ("preprocessing", network_key, "inferer"):
        if key not in config:
            raise FedcrcError(
                f"{bundle.config_file} has no entry called {key}. Add it, or give the model's "
                "architecture and weights under data.networks."
            )
    evaluator = config["evaluator"] if isinstance(config.get("evaluator"), dict) else {}
    for key in ("network", "inferer", "postprocessing"):
        if evaluator.get(key, f"@{key}") not in (f"@{key}", f"@{key}_def"):
            raise FedcrcError(
                f"The evaluator in {bundle.config_file} does not use the entry called {key}, "
                f"which fedcrc would run. Move its {key} there."
            )
    config |= {"bundle_root": str(bundle.folder), "device": device, "_meta_": metadata}
    _drop_itk_reader(config, network)
    parser = ConfigParser(config)
    steps = _flat(parser.get_parsed_content("preprocessing"))
    after = _flat(parser.get_parsed_content("postprocessing")) if "postprocessing" in config else []
    loaded = [key for s in steps if isinstance(s, transforms.LoadImaged) for key in s.keys]
    if len(inputs := [key for key in loaded if key != "label"]) != 1:
        raise FedcrcError(
            f"The preprocessing in {bundle.config_file} must read one key with LoadImaged, and "
            f"reads {len(inputs)}. Give the model's architecture and weights instead."
        )
    described = metadata.get("network_data_format", {}).get("inputs", {})
    image: dict[str, Any] = described.get(inputs[0]) or next(iter(described.values()), {})
    names = {str(index): str(name) for index, name in image.get("channel_def", {}).items()}
    return Pipeline(
        tuple(steps),
        parser.get_parsed_content(network_key),
        parser.get_parsed_content("inferer"),
        _activation(after, network),
        on_dictionaries=True,
        key=inputs[0],
        channels=image.get("num_channels"),
        channel_names=tuple(names[str(i)] for i in range(len(names)) if str(i) in names),
        width_first=_width_first(steps, network),
    )


def _drop_itk_reader(item: Any, network: Network) -> None:
    """MONAI would need `itk` to build a reader that fedcrc then stands in for."""
    if isinstance(item, dict) and str(item.get("_target_")).endswith("LoadImaged"):
        reader = item.get("reader")
        options = {**item, **reader} if isinstance(reader, dict) else item
        name = reader.get("_target_") if isinstance(reader, dict) else reader
        if re.fullmatch(r"\$?(monai\.[\w.]+\.)?itkreader(\(\))?", str(name).lower()):
            if options.get("reverse_indexing") or options.get("affine_lps_to_ras") is False:
                raise _own_reader(network, "ITKReader")
            del item["reader"]
    elif isinstance(item, dict | list):
        for inner in item.values() if isinstance(item, dict) else item:
            _drop_itk_reader(inner, network)


def _own_reader(network: Network, kind: str) -> FedcrcError:
    return FedcrcError(
        f"{network} reads images with its own {kind} settings, which fedcrc does not "
        "follow. Express them as transforms, or calibrate on its saved maps."
    )


def _flat(transform: Any, lazy: bool | None = None) -> list[Any]:
    """Unwrap each Compose. As in MONAI, the outermost `lazy` that is not None rules its steps."""
    if type(transform) is not transforms.Compose:
        if isinstance(transform, transforms.LazyTransform) and lazy is not None:
            transform.lazy = lazy
        return [] if transform is None else [transform]
    lazy = transform.lazy if lazy is None else lazy
    is_nested = any(type(step) is transforms.Compose for step in transform.transforms)
    if lazy is not False and (transform.overrides or is_nested):
        raise FedcrcError(
            "fedcrc does not follow a lazy Compose with overrides or a nested Compose. Set "
            "lazy=false in a copy of the config, or calibrate on the model's saved maps."
        )
    return [step for inner in transform.transforms for step in _flat(inner, lazy)]


def _activation(postprocessing: list[Any], network: Network) -> Activation:
    """The activation that the bundle applies to its raw outputs, or else the user's."""
    first = next((s for s in postprocessing if not isinstance(s, _KEEP_LOGITS)), None)
    own: Activation | None = None
    if isinstance(first, transforms.Activationsd) and first.other[0] is None:
        own = "sigmoid" if first.sigmoid[0] else "softmax" if first.softmax[0] else None
    if own is None and any(isinstance(s, transforms.Activationsd) for s in postprocessing):
        raise FedcrcError(
            f"The postprocessing of {network} does more than a sigmoid or softmax to make "
            "probabilities. Save its probability maps with MONAI, and calibrate on those."
        )
    if own and network.activation not in (None, own):
        raise FedcrcError(
            f"{network} applies a {own}, but activation={network.activation}. Leave activation out."
        )
    if (activation := own or network.activation) is None:
        raise FedcrcError(
            f"{network} does not say how its outputs become probabilities. Under data.networks, "
            "give activation=sigmoid, softmax, or none if they already are."
        )
    return activation


def _width_first(steps: list[Any], network: Network) -> bool:
    """Follow the axis order of the model's reading step, or refuse what fedcrc would not copy."""
    for step in steps:
        loader = step._loader if isinstance(step, transforms.LoadImaged) else step
        if isinstance(loader, transforms.LoadImage):
            return _follow(loader, network)
    return False


def _follow(loader: transforms.LoadImage, network: Network) -> bool:
    width_first = True
    for reader in loader.readers:
        kind, settings = type(reader).__name__, vars(reader)
        unusual = ["converter", "as_closest_canonical"]
        if kind == "PILReader":
            width_first = reader.reverse_indexing
        else:
            unusual.append("reverse_indexing")
        if (
            not type(reader).__module__.startswith("monai.")
            or any(settings.get(option) for option in unusual)
            or settings.get("affine_lps_to_ras") is False
            or settings.get("index_order") == "C"
        ):
            raise _own_reader(network, kind)
    return width_first


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Let a bundle import its scripts, then forget them: every bundle calls them `scripts`."""
    before, writes_none = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = writes_none
        own = {path.stem for path in folder.iterdir() if path.is_dir() or path.suffix == ".py"}
        for name in set(sys.modules) - before:
            if name.partition(".")[0] in own:
                del sys.modules[name]
