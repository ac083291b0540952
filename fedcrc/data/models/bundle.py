"""A MONAI bundle's files: where they are, and which of them decide the output."""

import hashlib
import json
import os
import re
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from fedcrc.data.models import explained, require_models_extra
from fedcrc.errors import FedcrcError
from fedcrc.storage import cache_folder, digest, file_digest

ZOO = "https://raw.githubusercontent.com/Project-MONAI/model-zoo/dev/models/model_info.json"

_ENTRIES = ("imports", "preprocessing", "network", "network_def", "inferer", "postprocessing")
_SITES_OWN = ("bundle_root", "device", "output_dir")
_NOT_READ = ("docs", "eval", "__pycache__")
_CONFIG_ENDINGS = (".json", ".yaml", ".yml")
_downloading = threading.Lock()


@dataclass(frozen=True)
class Bundle:
    folder: Path
    config_file: Path

    def config(self) -> dict[str, Any]:
        return _read(self.config_file)

    def metadata(self) -> dict[str, Any]:
        path = self.folder / "configs" / "metadata.json"
        return _read(path) if path.is_file() else {}

    def fingerprint(self) -> str:
        """A digest of the entries that inference uses, the scripts, and the files they name.

        A site may point the bundle's data and output folders anywhere without changing it.
        """
        config = {**self.config(), "_meta_": self.metadata()}
        files = set(self._files()) - {self.config_file}
        used_files = {path for path in files if path.suffix == ".py"}
        used = {key: config[key] for key in _ENTRIES if key in config}
        text = ""
        while text != (text := _text(used, used_files)):
            keys = set(re.findall(r"[@%](\w+)", text)) & set(config) - set(_SITES_OWN)
            used |= {key: config[key] for key in keys}
            used_files |= {path for path in files if path.name in text}
        contents = [(p.relative_to(self.folder).as_posix(), file_digest(p)) for p in used_files]
        return digest(json.dumps(used, sort_keys=True, default=str), sorted(contents))

    def _files(self) -> Iterator[Path]:
        for parent, folders, names in os.walk(self.folder, followlinks=True):
            folders[:] = [f for f in folders if f not in _NOT_READ and not f.startswith(".")]
            yield from (Path(parent, name) for name in names if not name.startswith("."))


def find_bundle(bundle: str, version: str | None, url: str | None, checksum: str | None) -> Bundle:
    """Open a folder, or a name. Only a name with a version is fetched, so a typo stays local."""
    folder = Path(bundle)
    if not folder.is_dir():
        if version is None or not re.fullmatch(r"\w[\w.-]*", bundle):
            raise FedcrcError(
                f"The bundle {bundle} is not a folder. To download one from MONAI, "
                "give its name as bundle, and its version, under data.networks."
            )
        folder = cache_folder("bundles") / f"{bundle}-{digest(version, url, checksum)[:12]}"
        with _downloading:
            if not folder.is_dir():
                _download(bundle, version, url, checksum, folder)
    for ending in _CONFIG_ENDINGS:
        if (config_file := folder / "configs" / f"inference{ending}").is_file():
            return Bundle(folder, config_file)
    raise FedcrcError(
        f"{folder} is not a MONAI bundle: it has no configs/inference.json or .yaml. "
        "Give the folder that holds configs/ and models/."
    )


def _download(name: str, version: str, url: str | None, checksum: str | None, folder: Path) -> None:
    require_models_extra()
    from monai.bundle import download

    remedy = "Check its name and version, or fetch it elsewhere and give its folder as bundle."
    with (
        tempfile.TemporaryDirectory(dir=folder.parent) as draft,
        explained(f"The bundle {name} {version} could not be downloaded", remedy),
    ):
        if url is None:
            url, checksum = _in_the_zoo(name, version, checksum)
        if url is None:
            download(name=name, version=version, bundle_dir=draft, progress=False)
        else:
            _unpack(url, checksum, Path(draft))
        fetched = Bundle(Path(draft, name), Path(draft))
        if (found := fetched.metadata().get("version")) not in (None, version):
            raise FedcrcError(
                f"The download of {name} is version {found}, and not {version}. "
                "Check version and url under data.networks."
            )
        try:
            fetched.folder.rename(folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process was quicker
                raise


def _in_the_zoo(name: str, version: str, checksum: str | None) -> tuple[str | None, str | None]:
    """Its zip file and that file's SHA-1. Versions on Hugging Face have neither."""
    import httpx

    entry = (
        httpx.get(ZOO, follow_redirects=True).raise_for_status().json().get(f"{name}_v{version}")
    )
    if not entry:
        raise FedcrcError(f"MONAI's model zoo lists no version {version} of {name}. Check both.")
    if entry["source"].endswith(".zip"):
        return entry["source"], checksum or entry["checksum"] or None
    if checksum:
        raise FedcrcError(
            f"{name} {version} is no zip file, so it has no checksum. Leave that out."
        )
    return None, None


def _unpack(url: str, checksum: str | None, folder: Path) -> None:
    import httpx

    archive, sha1 = folder / "bundle.zip", hashlib.sha1()  # the zoo's choice of hash
    with (
        httpx.stream("GET", url, follow_redirects=True, timeout=60) as response,
        archive.open("wb") as file,
    ):
        for block in response.raise_for_status().iter_bytes():
            sha1.update(block)
            file.write(block)
    if checksum and sha1.hexdigest() != checksum.lower():
        raise FedcrcError(
            f"{url} has the checksum {sha1.hexdigest()}, and should have {checksum}. It is "
            "damaged, or another file. Try again, or fetch it elsewhere and give its folder."
        )
    with zipfile.ZipFile(archive) as packed:
        packed.extractall(folder)


def _text(entries: dict[str, Any], files: set[Path]) -> str:
    """All the text in which a further entry or file may be named."""
    sources = [p for p in sorted(files) if p.suffix in (".py", *_CONFIG_ENDINGS)]
    texts = [path.read_text("utf-8", errors="replace") for path in sources]
    return "\n".join([json.dumps(entries, sort_keys=True, default=str), *texts])


def _read(path: Path) -> dict[str, Any]:
    with explained(f"{path} cannot be read"):
        values = _parse(path.read_bytes(), path.suffix)
    if not isinstance(values, dict):
        raise FedcrcError(f"{path} must hold keys and values.")
    return values


@lru_cache(maxsize=32)
def _parse(content: bytes, ending: str) -> Any:
    return json.loads(content) if ending == ".json" else yaml.safe_load(content)
