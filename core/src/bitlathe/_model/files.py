"""A model's folder, local or on the Hub: its config, its tensors and its side files."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NoReturn

from torch import Tensor

from bitlathe._model import hub, side_files
from bitlathe._model.tensor_files import PickleFile, SafetensorsFile, parse_header
from bitlathe._support.text import is_utf8, read_text, some
from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_FILE = "adapter_config.json"
WORK_FOLDER = ".bitlathe-work"


Location = str | os.PathLike[str]
"""A folder or a Hub id."""


@dataclass(frozen=True)
class Access:
    """The user's terms for opening a model."""

    trust_remote_code: bool = False
    disabled: Sequence[str] = ()
    """The adapters and listeners to leave out."""


class OnlyAnAdapter(ModelError):
    """The folder holds a fine-tune without its base."""


class ModelFiles:
    """Opening reads only the config, and `specs` only the tensor headers."""

    _CONFIG = "config.json"
    _ENTRIES: Sequence[str] = (
        *(SINGLE_FILE, INDEX_FILE),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    )
    base: "ModelFiles | None" = None
    """The model that these files are merged into, if they are an adapter's."""
    unrounded: frozenset[str] = frozenset()
    """Computed tensors that `read` gives in float32, whatever type they are stored in."""

    def __init__(self, model: Location, access: Access, revision: str | None = None) -> None:
        self.access = access
        path = Path(model).expanduser()
        self.on_hub = not path.exists() and hub.looks_like_hub_id(str(model))
        if self.on_hub:
            self.name = str(model)
            self.folder = hub.fetch(self.name, revision, [self._CONFIG])
        elif not path.is_dir():
            raise ModelError(f"{model} is not a folder: pass a model's folder or its Hub id.")
        elif not is_utf8(path.resolve()):
            raise ModelError(f"The path {str(model)!a} is not UTF-8: rename the folder.")
        elif revision:
            raise ModelError(f"--revision applies to Hub models, and {model} is a folder.")
        else:
            self.folder = path.resolve()
            self.name = str(self.folder)
        self.notes: list[str] = []
        """What the user should know about the files."""
        self._names = self._list_names()
        if self._CONFIG not in self._names:
            self._refuse_without_config()
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._watch([self._CONFIG])
        self.config = read_json(self.folder / self._CONFIG)
        if "auto_map" in self.config:
            self._fetch([name for name in self._names if name.endswith(".py")])

        self.index: dict[str, str] = {}
        self.tensors: dict[str, TensorSpec] = {}
        self.location: dict[str, str] = {}
        self.unindexed: list[str] = []
        """Files of further tensors, which transformers does not look in."""
        self._entry = ""
        self._further_parts: list[str] = []
        self._files: dict[str, StoredTensors] = {}

    @property
    def has_adapter(self) -> bool:
        """transformers would load it on top, so the weights alone are another model."""
        return ADAPTER_FILE in self._names

    @property
    def has_weights(self) -> bool:
        return any(name in self._names for name in self._ENTRIES)

    @property
    def own_folders(self) -> list[Path]:
        """Those of the user's that it is read from."""
        return [self.folder]

    def _refuse_without_config(self) -> NoReturn:
        if self.has_adapter:
            raise OnlyAnAdapter(f"{self.name} holds a PEFT adapter, and no whole model.")
        if (self.folder / WORK_FOLDER).is_dir():
            raise ModelError(
                f"The run in {self.name} is unfinished. If it has stopped, repeat its command."
            )
        raise ModelError(f"{self.name} has no config.json: pass a transformers model.")

    def open_container(
        self, name: str, pattern: str | None, opener: Callable[[Path], StoredTensors]
    ) -> None:
        """Open the file `name`, or else the first that `pattern` matches."""
        parts = [own for own in self._names if "/" not in own and fnmatch(own, pattern or name)]
        parts = [name] if name in self._names else parts
        if not parts:
            raise ModelError(f"{self.name} lacks {pattern or name}: download or copy it again.")
        self._fetch(parts)
        self._open_only(parts[0], opener)
        # The folder may hold other models too. A split file's parts differ only in their numbers.
        stems = [re.sub(r"-\d+-of-\d+", "", part) for part in parts]
        self._further_parts = [parts[n] for n in range(1, len(parts)) if stems[n] == stems[0]]

    def _open_only(self, name: str, opener: Callable[[Path], StoredTensors]) -> None:
        self._files = {name: opener(self.folder / name)}
        self.tensors = self._files[name].specs()
        self.location = dict.fromkeys(self.tensors, name)

    def specs(self) -> dict[str, TensorSpec]:
        if not self._files:
            self._open_weights()
        return self.tensors

    def _open_weights(self) -> None:
        self.index = self._find_index()
        self._files = {name: self._reader(name) for name in self._weight_files()}
        self._watch(self._files)
        with ThreadPoolExecutor(8 if self.on_hub else 1) as pool:
            for file, specs in zip(self._files, pool.map(self._specs, self._files), strict=True):
                self._add_tensors(file, specs)
        for name, file in self.index.items():
            if name not in self.tensors:
                raise ModelError(
                    f"The index of {self.name} puts {name} in {file}, which lacks it: "
                    "download or copy the model again."
                )
        for file in filter(side_files.is_draft_head, self._names):
            # A file that repeats a tensor's name is another copy of the model.
            if file not in self._files and self.tensors.keys().isdisjoint(
                specs := self._specs(file)
            ):
                self._files[file] = self._reader(file)
                self.unindexed.append(file)
                self._add_tensors(file, specs)

    def read(self, name: str) -> Tensor:
        """A tensor as it is stored. It maps its file for as long as it lives."""
        file = self.location[name]
        if self.on_hub:  # a decoder may need values in order to tell the shapes
            self._fetch([file])
        self._require_same(file)
        return self._files[file].read(name)

    def require_unchanged(self) -> None:
        for name in self._stamps:
            self._require_same(name)

    def side_files(self) -> list[str]:
        return side_files.side_files(self.folder, self._names)

    def has_tokenizer(self) -> bool:
        return any(map(side_files.is_vocabulary, self._names))

    def end_tokens(self) -> set[int]:
        """Those at which transformers stops: the generation settings', or else the config's."""
        path = self.folder / "generation_config.json"
        declared = (read_json(path) if path.exists() else self.config).get("eos_token_id")
        tokens = declared if isinstance(declared, list) else [declared]
        return {token for token in tokens if token is not None}

    def other_files(self) -> list[str]:
        """The files that are no part of the model."""
        own = {self._CONFIG, self._entry, *self._files, *self.side_files()}
        visible = (name for name in self._names if "/." not in f"/{name}")
        return [name for name in visible if name not in own and "__pycache__" not in name]

    def download(self, *, weights: bool) -> None:
        fetched: list[str] = []
        while (names := self.side_files()) != fetched:  # which may lead to further ones
            self._fetch([name for name in names if not side_files.is_document(name)])
            fetched = names
        self._fetch(list(self._files) if weights else [])
        documents = [name for name in fetched if side_files.is_document(name)]
        try:
            self._fetch(documents)
        except ModelError:
            absent = [name for name in documents if not (self.folder / name).exists()]
            self._names = [name for name in self._names if name not in absent]
            self.notes.append(f"Left out, as they cannot be read: {some(absent)}.")

    def weight_bytes(self) -> int:
        return sum((self.folder / n).stat().st_size for n in [*self._files, *self._further_parts])

    def bytes_to_download(self) -> int:
        absent = {name for name in self._files if not (self.folder / name).exists()}
        return sum(spec.nbytes for k, spec in self.tensors.items() if self.location[k] in absent)

    def revision(self) -> str:
        """The Hub commit, or else a digest of the config and weights."""
        if self.on_hub:
            return self.folder.name
        names = [name for name in [self._CONFIG, *self._files] if name not in self.unindexed]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return f"sha256:{hashlib.sha256(b''.join(pool.map(self._digest, names))).hexdigest()}"

    def side_digest(self) -> str:
        return hashlib.sha256(b"".join(map(self._digest, self.side_files()))).hexdigest()

    def _digest(self, name: str) -> bytes:
        with (self.folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    def _list_names(self) -> list[str]:
        if self.on_hub and (listed := hub.list_files(self.name, self.folder.name)):
            return listed
        names = list_folder(self.folder)
        if self.on_hub:
            if ADAPTER_FILE not in names and not any(map(side_files.is_vocabulary, names)):
                raise ModelError(
                    f"The Hub does not list the files of {self.name}, and the cache lacks its "
                    "tokenizer: try again when the Hub can be reached."
                )
            self.notes.append("The Hub does not list the model's files, so the cached ones serve.")
        return names

    def _fetch(self, names: list[str]) -> None:
        if missing := [name for name in names if not (self.folder / name).exists()]:
            if not self.on_hub:
                path = self.folder / missing[0]
                raise ModelError(f"{path} is gone, or is a broken link: restore it.")
            hub.fetch(self.name, self.folder.name, missing)
        self._watch(names)

    def _watch(self, names: Iterable[str]) -> None:
        # A Hub commit cannot change.
        for name in () if self.on_hub else names:
            self._stamps.setdefault(name, _stamp(self.folder / name))

    def _require_same(self, name: str) -> None:
        if name in self._stamps and self._stamps[name] != _stamp(self.folder / name):
            raise ModelError(
                f"{self.folder / name} changed during the run, which would mix two models: run "
                "again once nothing writes to it."
            )

    def _add_tensors(self, file: str, specs: dict[str, TensorSpec]) -> None:
        self.tensors |= specs
        self.location |= dict.fromkeys(specs, file)

    def _find_index(self) -> dict[str, str]:
        self._entry = next((name for name in self._ENTRIES if name in self._names), "")
        if not self._entry:
            raise ModelError(
                f"{self.name} has no model.safetensors, pytorch_model.bin or index of them: "
                "pass a model saved by transformers, with its weights downloaded."
            )
        if not self._entry.endswith(".json"):
            return {}
        self._fetch([self._entry])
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
        if self.on_hub and not (self.folder / name).exists():
            if name.endswith(".safetensors"):
                return parse_header(hub.read_header(self.name, self.folder.name, name))
            self._fetch([name])  # a pickle has no separate header
        return self._reader(name).specs()


def copy_files(source: Path, names: Iterable[str], folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, folder / name)


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
