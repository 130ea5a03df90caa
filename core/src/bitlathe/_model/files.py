"""A model's folder, local or on the Hub: its config, its tensors and its side files."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from torch import Tensor

from bitlathe._model import hub
from bitlathe._model.tensor_files import PickleFile, SafetensorsFile, parse_header
from bitlathe._text import read_text
from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_ENTRY_FILES = [SINGLE_FILE, INDEX_FILE, "pytorch_model.bin", "pytorch_model.bin.index.json"]
_WEIGHT_ENDINGS = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".ot"),
    *(".onnx", ".onnx_data", ".tflite", ".mlmodel", ".index.json"),
)


class ModelFiles:
    """Opening reads only the config, and `open_weights` only the tensor headers."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        path = Path(model).expanduser()
        self.on_hub = not path.exists() and hub.looks_like_hub_id(str(model))
        if self.on_hub:
            self.name = str(model)
            small = ["config.json", "*.py", "*.index.json"]
            self.folder = hub.fetch(self.name, revision, small, globs=True)
        elif not path.is_dir():
            raise ModelError(f"{model} is not a folder: pass a model's folder or its Hub id.")
        elif revision:
            raise ModelError(f"--revision applies to Hub models, and {model} is a folder.")
        else:
            self.folder = path.resolve()
            self.name = str(self.folder)
        if not (self.folder / "config.json").is_file():
            raise ModelError(f"{self.name} has no config.json: pass a transformers model.")
        self.config = read_json(self.folder / "config.json")
        remote = hub.list_files(self.name, self.folder.name) if self.on_hub else None
        self._names = remote or list_folder(self.folder)

        self.index: dict[str, str] = {}
        self.tensors: dict[str, TensorSpec] = {}
        self.location: dict[str, str] = {}
        self._files: dict[str, StoredTensors] = {}

    def open_container(self, name: str, opener: Callable[[Path], StoredTensors]) -> None:
        if name not in self._names:
            raise ModelError(f"{self.name} lacks {name}: download or copy it again.")
        if not (self.folder / name).exists():
            hub.fetch(self.name, self.folder.name, [name])
        self._files = {name: opener(self.folder / name)}
        self.tensors = self._files[name].specs()
        self.location = dict.fromkeys(self.tensors, name)

    def open_weights(self) -> None:
        self.index = self._find_index()
        self._files = {name: self._reader(name) for name in self._weight_files()}
        with ThreadPoolExecutor(8 if self.on_hub else 1) as pool:
            for file, specs in zip(self._files, pool.map(self._specs, self._files), strict=True):
                self.tensors |= specs
                self.location |= dict.fromkeys(specs, file)
        for name, file in self.index.items():
            if name not in self.tensors:
                raise ModelError(
                    f"The index of {self.name} puts {name} in {file}, which lacks it: "
                    "download or copy the model again."
                )

    def read(self, name: str) -> Tensor:
        """A tensor as it is stored. It maps its file for as long as it lives."""
        return self._files[self.location[name]].read(name)

    def side_files(self) -> list[str]:
        """Everything but the config, weights of any kind, and the subfolders that hold those."""
        names = [name for name in self._names if "/." not in f"/{name}" and name != "config.json"]
        weighty = {n.split("/")[0] for n in names if n.endswith(_WEIGHT_ENDINGS)}
        weighty |= self._files.keys()
        return [n for n in names if n.split("/")[0] not in weighty and "__pycache__" not in n]

    def download(self, *, weights: bool) -> None:
        wanted = [*self.side_files(), *(self._files if weights else ())]
        if missing := [name for name in wanted if not (self.folder / name).exists()]:
            if not self.on_hub:
                raise ModelError(
                    f"{self.folder / missing[0]} is a broken link: restore its target."
                )
            hub.fetch(self.name, self.folder.name, missing)

    def bytes_to_download(self) -> int:
        absent = {name for name in self._files if not (self.folder / name).exists()}
        return sum(spec.nbytes for k, spec in self.tensors.items() if self.location[k] in absent)

    def revision(self) -> str:
        """The Hub commit, or else a digest of the config and weights."""
        if self.on_hub:
            return self.folder.name
        digest = hashlib.sha256()
        for name in ["config.json", *self._files]:
            with (self.folder / name).open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{digest.hexdigest()}"

    def _find_index(self) -> dict[str, str]:
        self._entry = next((name for name in _ENTRY_FILES if name in self._names), "")
        if not self._entry:
            raise ModelError(
                f"{self.name} has no model.safetensors, pytorch_model.bin or index of them: "
                "pass a model saved by transformers, with its weights downloaded."
            )
        if not self._entry.endswith(".json"):
            return {}
        index = read_json(self.folder / self._entry).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(v, str) for v in index.values()):
            raise ModelError(f"{self.folder / self._entry} has no weight_map: download it again.")
        return index

    def _weight_files(self) -> Iterable[str]:
        for name in sorted(set(self.index.values())) or [self._entry]:
            paths = PurePosixPath(name), PureWindowsPath(name)
            if any(path.anchor or ".." in path.parts for path in paths):
                raise ModelError(f"The index of {self.name} points outside its folder: {name}.")
            if not (self.folder / name).is_file() and not (self.on_hub and name in self._names):
                raise ModelError(f"{self.name} lacks the shard {name}: download or copy it again.")
            yield name

    def _reader(self, name: str) -> StoredTensors:
        kind = SafetensorsFile if name.endswith(".safetensors") else PickleFile
        return kind(self.folder / name)

    def _specs(self, name: str) -> dict[str, TensorSpec]:
        if not (self.folder / name).exists():
            if name.endswith(".safetensors"):
                return parse_header(hub.read_header(self.name, self.folder.name, name))
            hub.fetch(self.name, self.folder.name, [name])  # a pickle has no separate header
        return self._files[name].specs()


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path))
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not readable JSON ({error}): restore it.") from error
    if not isinstance(document, dict):
        raise ModelError(f"{path} is not a JSON object: restore it.")
    return document


def list_folder(folder: Path) -> list[str]:
    names = []
    for parent, subfolders, files in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        names += [(Path(parent) / name).relative_to(folder).as_posix() for name in files]
    return sorted(names)
