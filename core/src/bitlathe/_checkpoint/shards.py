"""The output's safetensors files, laid out before the run and filled in place.

The plan knows every tensor's size, so no block waits in memory and nothing is merged at the end.
The safetensors library can only write a whole file at once, hence the header is written here.
"""

import json
import os
import shutil
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe._checkpoint.folder import sync, write_json
from bitlathe._model.files import INDEX_FILE, SINGLE_FILE, read_json
from bitlathe._model.tensor_files import DTYPES, SafetensorsFile
from bitlathe._support.tensors import in_pieces
from bitlathe.contracts import TensorSpec
from bitlathe.errors import ModelError

MAX_SHARD_BYTES = 4 * 10**9
_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Shards:
    def __init__(self, folder: Path, tensors: Mapping[str, TensorSpec]) -> None:
        self.folder, self._tensors = folder, tensors
        self._places: dict[str, tuple[str, int]] = {}
        self._headers: dict[str, bytes] = {}
        self.sizes: dict[str, int] = {}
        self._touched: set[str] = set()
        groups = _split(tensors)
        for number, names in enumerate(groups, 1):
            numbered = f"model-{number:05}-of-{len(groups):05}.safetensors"
            self._lay_out(numbered if len(groups) > 1 else SINGLE_FILE, names)
        self._readers = {name: SafetensorsFile(folder / name) for name in self.sizes}

    def specs(self) -> dict[str, TensorSpec]:
        return dict(self._tensors)

    def create(self) -> None:
        self.folder.mkdir(parents=True)
        for name in self.sizes:
            with (self.folder / name).open("wb") as file:
                file.truncate(self.sizes[name])
                if hasattr(os, "posix_fallocate"):
                    # Claims the space now, so that a full disk shows before the work is done.
                    os.posix_fallocate(file.fileno(), 0, self.sizes[name])
        self.write_headers()

    def write_headers(self) -> None:
        for name, header in self._headers.items():
            with (self.folder / name).open("rb+") as file:
                file.write(header)
        if len(self.sizes) > 1:
            total = sum(spec.nbytes for spec in self._tensors.values())
            weight_map = {name: file for name, (file, _) in sorted(self._places.items())}
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            write_json(self.folder / INDEX_FILE, index)

    def migrate(self) -> None:
        """Take over the tensors of files that were laid out otherwise. Safe to repeat.

        Release 0.1.0 kept the tables in float until a container was written.
        """
        former = self.folder.with_name(f"{self.folder.name}.former")
        if not former.exists():
            if self.is_intact() or not _readers_by_tensor(self.folder):
                return
            self.folder.rename(former)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.create()
        for name, reader in _readers_by_tensor(former).items():
            if name in self._tensors:
                self.write(name, reader.read(name))
        self.sync()
        former.rename(spent := former.with_suffix(".spent"))
        shutil.rmtree(spent)

    def is_intact(self) -> bool:
        paths = {self.folder / name: size for name, size in self.sizes.items()}
        return all(path.is_file() and path.stat().st_size == size for path, size in paths.items())

    def write(self, name: str, tensor: Tensor, start: int = 0) -> None:
        """Write a tensor, or a run of its elements from `start` on."""
        file_name, offset = self._places[name]
        with (self.folder / file_name).open("rb+") as file:
            file.seek(offset + start * tensor.dtype.itemsize)
            # A single element counts as contiguous whatever its stride.
            flat = tensor.contiguous().as_strided([tensor.numel()], [1])
            file.write(flat.view(torch.uint8).numpy().data)
        self._touched.add(file_name)

    def write_all(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self.write(name, tensor)

    def read(self, name: str) -> Tensor:
        return self._readers[self._places[name][0]].read(name).clone()

    def checksum(self, names: Iterable[str], start: int) -> int:
        """The CRC-32 of these tensors' bytes as they are on disk, going on from `start`."""
        checksum = start
        for name in sorted(names):
            for _, piece in in_pieces(self._readers[self._places[name][0]].read, name):
                checksum = zlib.crc32(piece.view(torch.uint8).numpy().data, checksum)
        return checksum

    def sync(self) -> None:
        while self._touched:
            sync(self.folder / self._touched.pop())

    def _lay_out(self, file_name: str, names: list[str]) -> None:
        entries: dict[str, Any] = {}
        end = 0
        # Wider types first keeps every tensor aligned, with no gaps.
        for name in sorted(names, key=lambda name: -self._tensors[name].dtype.itemsize):
            spec = self._tensors[name]
            span = [end, end + spec.nbytes]
            entries[name] = {
                "dtype": _DTYPE_NAMES[spec.dtype],
                "shape": spec.shape,
                "data_offsets": span,
            }
            end = span[1]
        text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":"))
        text += " " * (-len(text) % 8)
        header = len(text).to_bytes(8, "little") + text.encode()
        self._headers[file_name], self.sizes[file_name] = header, len(header) + end
        for name, entry in entries.items():
            self._places[name] = file_name, len(header) + entry["data_offsets"][0]


def _readers_by_tensor(folder: Path) -> dict[str, SafetensorsFile]:
    """Nothing, if a file is damaged or missing."""
    readers = [SafetensorsFile(path) for path in folder.glob("*.safetensors")]
    try:
        found = {name: reader for reader in readers for name in reader.specs()}
        listed = (
            read_json(folder / INDEX_FILE)["weight_map"]
            if (folder / INDEX_FILE).exists()
            else found
        )
    except ModelError:
        return {}
    return found if found.keys() == listed.keys() else {}


def _split(tensors: Mapping[str, TensorSpec]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    size = 0
    for name, spec in tensors.items():
        if groups[-1] and size + spec.nbytes > MAX_SHARD_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += spec.nbytes
    return groups
