"""Read a .gguf file, ours or another tool's, under transformers' names."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitlathe.contracts import TensorSpec
from bitlathe.errors import ModelError
from bitlathe_gguf import _config, _metadata
from bitlathe_gguf._architecture import ARCHITECTURES, Architecture, module_of, transform
from bitlathe_gguf._types import BLOCK_TYPES
from bitlathe_gguf._writing import FLOATS, ROUNDED_KEY, SUFFIX


@dataclass(frozen=True)
class _Matrix:
    """A tensor of the file, or one expert's slice of a stack."""

    role: str
    shape: tuple[int, ...]
    type: Type
    offset: int
    is_packed: bool
    """If not, and its type is no float, the gguf package decodes it."""

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, self.type))


@dataclass(frozen=True)
class _Header:
    tensors: dict[str, tuple[tuple[int, ...], Type, int]]
    """Each one's shape, type and offset."""
    rounded: list[str]
    model_config: dict[str, Any]


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{path} cannot be read. {error}") from None
    except (ValueError, LookupError, OSError) as error:
        raise ModelError(
            f"{path} is no GGUF model, or is truncated or damaged ({error}): copy it again."
        ) from error


def _header(path: Path) -> _Header:
    with _explained(path):
        status = path.stat()
        return _parse_header(path, (status.st_ino, status.st_size, status.st_mtime_ns))


# A large vocabulary takes the gguf package many seconds, and a run opens its file several times.
@lru_cache(1)
def _parse_header(path: Path, _stamp: object) -> _Header:
    reader = gguf.GGUFReader(path)
    if "split.count" in reader.fields and reader.fields["split.count"].contents() > 1:
        raise ModelError("It is one of several parts: join them with llama-gguf-split --merge.")
    tensors = {
        tensor.name: (tuple(tensor.shape.tolist()[::-1]), tensor.tensor_type, tensor.data_offset)
        for tensor in reader.tensors
    }
    rounded = reader.fields[ROUNDED_KEY].contents() if ROUNDED_KEY in reader.fields else []
    return _Header(tensors, rounded, _metadata.read_config(reader))


def describe(path: Path) -> dict[str, Any]:
    header = _header(path)
    architecture = ARCHITECTURES[header.model_config["model_type"]]
    types = {
        module: matrices[0].type.name
        for module, _, _, matrices in _modules(path, header, architecture)
        if matrices[0].is_packed
    }
    return header.model_config | {"quantization_config": _config.config_of(types)}


def _modules(
    path: Path, header: _Header, architecture: Architecture
) -> Iterator[tuple[str, int | None, str, list[_Matrix]]]:
    """Each module, its expert, the kind of parameter, and the matrices that hold its rows."""
    for name in header.tensors:
        owner, _, leaf = name.rpartition(".")
        if owner.startswith("rope_"):
            continue
        if not (found := module_of(owner, architecture)):
            raise ModelError(f"{path} holds {name}, which a {architecture.name} model lacks.")
        module, place = found
        if owner != place.names[0]:
            continue
        shape = header.tensors[name][0]
        for expert in range(shape[0]) if "*" in module else [None]:
            with _explained(path):
                matrices = [_matrix(header, f"{own}.{leaf}", expert) for own in place.names]
            yield module, expert, leaf, matrices


def _matrix(header: _Header, name: str, expert: int | None) -> _Matrix:
    shape, kind, offset = header.tensors[name]
    if expert is not None:
        shape = shape[1:]
        offset += expert * math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
    is_packed = kind.name in BLOCK_TYPES and name not in header.rounded
    return _Matrix(name.split(".")[-2], shape, kind, offset, is_packed)


class Container:
    def __init__(self, path: Path, config: Mapping[str, Any], model_config: Any) -> None:
        self._path, self._config = path, model_config
        if self._config.model_type not in ARCHITECTURES:
            raise ModelError(f"GGUF holds no {self._config.model_type} model, so {path} is none.")
        self._matrices: dict[str, list[_Matrix]] = {}
        architecture = ARCHITECTURES[self._config.model_type]
        for module, expert, leaf, matrices in _modules(path, _header(path), architecture):
            suffix = SUFFIX if matrices[0].is_packed else leaf
            self._matrices[f"{module.replace('*', str(expert))}.{suffix}"] = matrices
            # Several types take the same bytes, so shapes would not show a mistake.
            if matrices[0].is_packed and not expert:
                declared = _config.declared_type(config, module)
                if any(matrix.type.name != declared for matrix in matrices):
                    raise ModelError(f"config.json declares {module} as {declared}, unlike {path}.")
        self._last: tuple[str, Any] = ("", None)

    def specs(self) -> dict[str, TensorSpec]:
        return {key: _spec(matrices) for key, matrices in self._matrices.items()}

    def read(self, name: str) -> Tensor:
        # A large table is asked for again and again, once for each piece that is checked or copied.
        if self._last[0] != name:
            self._last = ("", None)
            parts = [self._load(matrix) for matrix in self._matrices[name]]
            self._last = name, torch.cat(parts) if parts[1:] else parts[0]
        return self._last[1]

    def _load(self, matrix: _Matrix) -> Tensor:
        data = np.fromfile(self._path, np.uint8, math.prod(matrix.byte_shape), offset=matrix.offset)
        tensor = torch.from_numpy(data).view(matrix.byte_shape)
        if matrix.type in FLOATS:
            tensor = tensor.view(FLOATS[matrix.type])
        elif not matrix.is_packed:
            try:
                tensor = torch.from_numpy(gguf.dequantize(tensor.numpy(), matrix.type))
            except NotImplementedError:
                message = f"{self._path} holds the type {matrix.type.name}, which is not read."
                raise ModelError(message) from None
        return transform(tensor, matrix.role, self._config, to_gguf=False)


def _spec(matrices: list[_Matrix]) -> TensorSpec:
    first = matrices[0]
    rows, *rest = first.byte_shape if first.is_packed else first.shape
    dtype = torch.uint8 if first.is_packed else FLOATS.get(first.type, torch.float32)
    return TensorSpec((rows * len(matrices), *rest), dtype)
