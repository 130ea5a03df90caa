"""MXFP4 as gpt-oss publishes it: w = the code's FP4 value * 2^(its group's exponent - 127)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options

_CODES, _EXPONENTS = "_blocks", "_scales"
_MAGNITUDES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_VALUES = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
_BYTES_PER_GROUP = 16


@dataclass(eq=False)
class Mxfp4Source:
    options: Options

    @hookimpl
    def bitlathe_decode_source(
        self, tensors: StoredTensors, config: Mapping[str, Any]
    ) -> StoredTensors | None:
        declared = config.get("quantization_config") or {}
        return _Decoded(tensors) if declared.get("quant_method") == "mxfp4" else None


class _Decoded:
    def __init__(self, stored: StoredTensors) -> None:
        self._stored, self._specs = stored, dict(stored.specs())
        self._packed = {key.removesuffix(_CODES) for key in self._specs if key.endswith(_CODES)}
        for name in sorted(self._packed):
            codes = self._specs.pop(name + _CODES)
            exponents = self._specs.pop(name + _EXPONENTS, None)
            is_paired = exponents and codes.shape == (*exponents.shape, _BYTES_PER_GROUP)
            if not is_paired or len(codes.shape) != 4 or codes.dtype != torch.uint8:
                raise ModelError(
                    f"{name}{_CODES} and {name}{_EXPONENTS} are no MXFP4 codes and their "
                    "exponents: download the model again, or use a 16-bit copy."
                )
            experts, outputs, groups, _ = codes.shape
            inputs = 2 * _BYTES_PER_GROUP * groups
            self._specs[name] = TensorSpec((experts, inputs, outputs), torch.bfloat16)

    def specs(self) -> dict[str, TensorSpec]:
        return self._specs

    def read(self, name: str) -> Tensor:
        if name not in self._packed:
            return self._stored.read(name)
        codes, exponents = self._stored.read(name + _CODES), self._stored.read(name + _EXPONENTS)
        weights = torch.empty(self._specs[name].shape, dtype=torch.bfloat16)
        for expert, pairs in enumerate(codes):
            nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
            powers = exponents[expert].view(torch.uint8).int()[..., None] - 127
            weights[expert] = _VALUES[nibbles.int()].ldexp(powers).flatten(1).T
        return weights
