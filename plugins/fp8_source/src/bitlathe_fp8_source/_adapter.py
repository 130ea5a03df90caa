"""Block-scaled FP8, as DeepSeek and Qwen publish it: w = code * the scale of its block."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options

_SCALE_SUFFIX = "_scale_inv"
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass(eq=False)
class Fp8Source:
    options: Options

    @hookimpl
    def bitlathe_decode_source(
        self, tensors: StoredTensors, config: Mapping[str, Any]
    ) -> StoredTensors | None:
        declared = config.get("quantization_config") or {}
        if declared.get("quant_method") != "fp8" or not declared.get("weight_block_size"):
            return None
        return _Decoded(tensors, declared["weight_block_size"])


class _Decoded:
    def __init__(self, stored: StoredTensors, block: Sequence[int]) -> None:
        self._stored, self._block = stored, block
        self._specs = dict(stored.specs())
        self._scaled = {name for name, spec in self._specs.items() if spec.dtype in _FP8}
        for name in sorted(self._scaled):
            shape = self._specs[name].shape
            scales = self._specs.pop(name + _SCALE_SUFFIX, None)
            if scales is None or scales.shape != self._scale_shape(shape):
                raise ModelError(
                    f"The FP8 tensor {name} has no block scales of the right shape "
                    f"({name}{_SCALE_SUFFIX}): use a 16-bit copy of the model."
                )
            self._specs[name] = TensorSpec(shape, torch.bfloat16)

    def specs(self) -> dict[str, TensorSpec]:
        return self._specs

    def read(self, name: str) -> Tensor:
        tensor = self._stored.read(name)
        if name not in self._scaled:
            return tensor
        scales = self._stored.read(name + _SCALE_SUFFIX).float()
        for axis, width in zip((-2, -1), self._block, strict=True):
            # The last block of an axis may be cut short.
            scales = scales.repeat_interleave(width, axis).narrow(axis, 0, tensor.shape[axis])
        return tensor.float().mul_(scales).bfloat16()

    def _scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        blocks = zip(shape[-2:], self._block, strict=False)
        return (*shape[:-2], *(math.ceil(size / width) for size, width in blocks))
