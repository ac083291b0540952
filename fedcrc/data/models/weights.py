"""Opens checkpoints and exported models without running pickled code."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fedcrc.data.models import explained
from fedcrc.data.models.checkpoints import Checkpoint
from fedcrc.errors import FedcrcError, listed

_WRAPPERS = ("model", "state_dict", "model_state_dict", "network", "net")
# Anything else in a .pt2 file is a pickle or a compiled library, which torch would run.
_PLAIN_RECORD = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.+|models/model\.json"
    r"|data/sample_inputs/model\.pt|data/weights/(weight_\d+|model_weights_config\.json)"
    r"|data/constants/(tensor_\d+|model_constants_config\.json)"
)
_EXPORT_AGAIN = "Export the model in eval mode with torch.export.export and torch.export.save."


def _select_state_dict(content: Any, key: str | None) -> Any:
    """As MONAI's CheckpointLoader, take the entry under `key`; else the one under a usual key."""
    if not isinstance(content, Mapping):
        return content
    if key in content:
        return content[key]
    wrappers = [name for name in _WRAPPERS if isinstance(content.get(name), Mapping)]
    return content[wrappers[0]] if len(wrappers) == 1 else content


def _is_state_dict(entry: Any) -> bool:
    return isinstance(entry, Mapping) and any(map(torch.is_tensor, entry.values()))


def is_key_decisive(checkpoint: Checkpoint) -> bool:
    """Return whether `checkpoint.key` selects another state dict than the usual keys do."""
    content = _tensors(checkpoint.path, checkpoint.path)
    return _select_state_dict(content, checkpoint.key) is not _select_state_dict(content, None)


def load_weights(module: torch.nn.Module, path: Path, key: str | None = None) -> None:
    """Fill every parameter and buffer of `module`, from a state dict that holds no others."""
    content = _tensors(path, path)
    if key and isinstance(content, Mapping) and key not in content:
        candidates = [name for name, entry in content.items() if _is_state_dict(entry)]
        if len(candidates) > 1:
            raise FedcrcError(
                f"The bundle's config loads the key {key}, but {path} has {listed(candidates)}. "
                "Name one of those in the config's load_dict."
            )
    state = _select_state_dict(content, key)
    if not isinstance(state, dict):
        raise FedcrcError(f"{path} holds no state dict. Save model.state_dict() with torch.save.")
    if not any(name.startswith("module.") for name in module.state_dict()):
        # Training on several GPUs adds this prefix.
        torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, "module.")
    problem = f"{path} does not fit the network"
    remedy = "Give the weights and the settings that the model was trained with."
    with explained(problem, remedy):
        missing, unexpected = module.load_state_dict(state, strict=False)
    faults = [
        f"{fault} {listed(keys, 3)}"
        for fault, keys in (("it lacks", missing), ("it has unknown keys", unexpected))
        if keys
    ]
    if faults:
        raise FedcrcError(f"{problem}: {'; '.join(faults)}. {remedy}")


def load_exported(path: Path) -> torch.export.ExportedProgram:
    """Open a .pt2 file, once it is known to hold nothing that torch would unpickle."""
    from torch.export.pt2_archive import PT2ArchiveReader
    from torch.export.pt2_archive._package import load_pt2

    _refuse_torchscript(path)
    with explained(f"{path} is not an exported torch model", _EXPORT_AGAIN):
        content = path.read_bytes()  # once, so that what is checked is what is loaded
        with PT2ArchiveReader(io.BytesIO(content)) as archive:
            unsafe = [n for n in archive.get_file_names() if not _PLAIN_RECORD.fullmatch(n)]
            for kind in () if unsafe else ("weights", "constants"):
                listing = json.loads(archive.read_bytes(f"data/{kind}/model_{kind}_config.json"))
                unsafe += [name for name, item in listing["config"].items() if item["use_pickle"]]
            if unsafe:
                raise FedcrcError(
                    f"{path} holds pickled objects or compiled code ({listed(unsafe, 3)}), which "
                    f"fedcrc does not run. {_EXPORT_AGAIN}"
                )
            # torch unpickles these in full if the safe way fails.
            if samples := archive.read_bytes("data/sample_inputs/model.pt"):
                _tensors(io.BytesIO(samples), path)
        # Unlike torch.export.load, this does not fall back on an older, pickled format.
        program = load_pt2(io.BytesIO(content)).exported_programs["model"]
    if any(_is_training(node) for node in program.graph.nodes):
        raise FedcrcError(f"{path} was exported in training mode. {_EXPORT_AGAIN}")
    return program


def _is_training(node: torch.fx.Node) -> bool:
    """Whether a step drops activations at random, or ignores its stored batch statistics."""
    if (schema := getattr(node.target, "_schema", None)) is None:
        return False
    given = dict(zip((a.name for a in schema.arguments), node.args, strict=False))
    dropout = given.get("train") and given.get("p")
    return bool(dropout or (given.get("training") and given.get("running_mean") is not None))


def _tensors(source: Path | io.BytesIO, path: Path) -> Any:
    _refuse_torchscript(path)
    with explained(f"{path} is not a torch checkpoint", "Copy it again."):
        try:
            return torch.load(source, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise FedcrcError(
                f"{path} is not a file of plain tensors, and fedcrc does not run pickled code. "
                "Where the model was trained, save model.state_dict() with torch.save."
            ) from None


def _refuse_torchscript(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with explained(f"{path} is damaged", "Copy it again."), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise FedcrcError(
                f"{path} is TorchScript, which runs the file's own code as it loads. "
                f"Give the architecture and a state dict instead, or a .pt2 file. {_EXPORT_AGAIN}"
            )
