"""Single weight files: safetensors, and PyTorch pickles through a weights-only load."""

import json
import pickle
import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bitlathe.contracts import TensorSpec
from bitlathe.errors import ModelError

DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "U32": torch.uint32,
    "BOOL": torch.bool,
}


def parse_header(header: dict[str, tuple[str, list[int]]]) -> dict[str, TensorSpec]:
    for name, (dtype, _) in header.items():
        if dtype not in DTYPES:
            raise ModelError(f"The tensor {name} has type {dtype}: use a 16- or 32-bit source.")
    return {
        name: TensorSpec(tuple(shape), DTYPES[dtype]) for name, (dtype, shape) in header.items()
    }


class SafetensorsFile:
    """Mapped anew for each read, because pages of a file that stays mapped count as memory."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def specs(self) -> dict[str, TensorSpec]:
        try:
            with safe_open(self.path, "pt") as file:
                slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
                return parse_header({k: (s.get_dtype(), s.get_shape()) for k, s in slices.items()})
        except (SafetensorError, OSError) as error:
            raise _damaged(self.path, error) from error

    def read(self, name: str) -> Tensor:
        # safe_open would parse the whole header again, which is quadratic in the number of experts.
        try:
            start, entries = self._header
            entry = entries[name]
            dtype, (first, last) = DTYPES[entry["dtype"]], entry["data_offsets"]
            if first == last:
                return torch.empty(entry["shape"], dtype=dtype)
            data = torch.from_numpy(
                np.memmap(self.path, np.uint8, "c", start + first, last - first)
            )
        except (SafetensorError, ValueError, OSError) as error:
            raise _damaged(self.path, error) from error
        is_aligned = (start + first) % dtype.itemsize == 0
        return (data if is_aligned else data.clone()).view(dtype).view(entry["shape"])

    @cached_property
    def _header(self) -> tuple[int, dict[str, Any]]:
        with safe_open(self.path, "pt"), self.path.open("rb") as file:  # the library validates it
            size = int.from_bytes(file.read(8), "little")
            return 8 + size, json.loads(file.read(size))


class PickleFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def specs(self) -> dict[str, TensorSpec]:
        return {name: TensorSpec(tuple(t.shape), t.dtype) for name, t in self._tensors().items()}

    def read(self, name: str) -> Tensor:
        return self._tensors()[name].detach()

    def _tensors(self) -> dict[str, Tensor]:
        return self._load(mmap=True) if zipfile.is_zipfile(self.path) else self._whole

    @cached_property
    def _whole(self) -> dict[str, Tensor]:
        # Files from before torch 1.6 cannot be mapped.
        return self._load(mmap=False)

    def _load(self, mmap: bool) -> dict[str, Tensor]:
        try:
            loaded = torch.load(self.path, map_location="cpu", weights_only=True, mmap=mmap)
        except pickle.UnpicklingError as error:
            raise ModelError(
                f"{self.path} is damaged or holds Python objects, which are not safe to load: "
                "use a safetensors copy of the model."
            ) from error
        except (RuntimeError, OSError, EOFError, LookupError) as error:
            raise _damaged(self.path, error) from error
        if not isinstance(loaded, dict) or not all(map(torch.is_tensor, loaded.values())):
            raise ModelError(f"{self.path} is not a table of tensors: save the model's state dict.")
        return loaded


def _damaged(path: Path, error: Exception) -> ModelError:
    reason = str(error).partition("\n")[0][:120]
    return ModelError(f"{path} is truncated or damaged ({reason}): download or copy it again.")
