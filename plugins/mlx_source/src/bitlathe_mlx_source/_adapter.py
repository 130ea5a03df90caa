"""mlx-lm's checkpoints, on which most of its LoRAs are trained: w = code * scale + bias."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options

_ORIGINAL = "use the model that it was converted from"


@dataclass(eq=False)
class MlxSource:
    options: Options

    @hookimpl
    def bitlathe_decode_source(
        self, tensors: StoredTensors, config: Mapping[str, Any]
    ) -> StoredTensors | None:
        declared = config.get("quantization_config") or {}
        # mlx-lm names no method.
        if "quant_method" in declared or not {"bits", "group_size"} <= declared.keys():
            return None
        if not any(spec.dtype == torch.uint32 for spec in tensors.specs().values()):
            return None
        return _Decoded(tensors, declared)


class _Decoded:
    def __init__(self, stored: StoredTensors, declared: Mapping[str, Any]) -> None:
        self._stored, self._specs = stored, dict(stored.specs())
        self._bits: dict[str, int] = {}
        for name, spec in stored.specs().items():
            # It stacks experts and turns convolutions round, and shifts those models' norms too.
            if len(spec.shape) > 2:
                raise ModelError(f"{name} is stored in mlx-lm's own layout: {_ORIGINAL}.")
            if spec.dtype == torch.uint32:
                self._add(name, declared)

    def specs(self) -> dict[str, TensorSpec]:
        return self._specs

    def read(self, name: str) -> Tensor:
        if name not in self._bits:
            return self._stored.read(name)
        module, spec = name.removesuffix(".weight"), self._specs[name]
        scales, biases = (self._stored.read(f"{module}.{part}") for part in ("scales", "biases"))
        codes = _unpack(self._stored.read(name), self._bits[name])
        groups = codes.view(*scales.shape, -1).float()
        groups.mul_(scales[..., None]).add_(biases[..., None])
        return groups.view(spec.shape).to(spec.dtype)

    def _add(self, name: str, declared: Mapping[str, Any]) -> None:
        module = name.removesuffix(".weight")
        scales, biases = (self._specs.pop(f"{module}.{p}", None) for p in ("scales", "biases"))
        if scales is None or biases is None:
            raise ModelError(f"{name} is not in MLX's affine mode, which is decoded: {_ORIGINAL}.")
        override = declared.get(module)
        scheme = {**declared, **override} if isinstance(override, Mapping) else declared
        rows, words = self._specs[name].shape
        columns = scales.shape[1] * scheme["group_size"]
        if columns * scheme["bits"] != 32 * words:
            raise ModelError(f"{name} is not packed as config.json says: {_ORIGINAL}.")
        self._bits[name] = scheme["bits"]
        self._specs[name] = TensorSpec((rows, columns), scales.dtype)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """A row is one stream of bits, the lowest first. So `bits` bytes hold eight codes."""
    runs = words.view(torch.uint8).unflatten(1, (-1, bits))
    codes = []
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        code = runs[..., byte] >> shift
        if shift + bits > 8:
            code |= runs[..., byte + 1] << (8 - shift)
        codes.append(code & (2**bits - 1))
    return torch.stack(codes, -1).flatten(1)
