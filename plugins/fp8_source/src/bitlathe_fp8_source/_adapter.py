"""FP8 as models are published in it: w = code * the scale of its block, row or tensor."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options

_METHODS = ("fp8", "mxfp8", "fbgemm_fp8")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Both multiply the codes, whatever the first one's name suggests.
_SCALE_SUFFIXES = ("_scale_inv", "_scale")
# These round a layer's inputs or the cache, and a float model has no use for them.
_ACTIVATION_SCALE = re.compile(
    r".*(_proj_activation|\.activation|_proj\.(input|output)|\.(k|v|kv))_scale"
)
_EXPONENT_BIAS = 127


@dataclass(eq=False)
class Fp8Source:
    options: Options

    @hookimpl
    def bitlathe_decode_source(
        self, tensors: StoredTensors, config: Mapping[str, Any]
    ) -> StoredTensors | None:
        declared = config.get("quantization_config") or {}
        if declared.get("quant_method") not in _METHODS:
            return None
        return _Decoded(tensors, declared.get("weight_block_size") or (None, None))


@dataclass(frozen=True)
class _Scales:
    name: str
    shape: tuple[int, ...]
    """With as many axes as the weight."""
    block: tuple[int, ...]
    """The rows and columns that share one."""


class _Decoded:
    def __init__(self, stored: StoredTensors, block: Sequence[int | None]) -> None:
        self._stored = stored
        specs = stored.specs()
        self._scales = {
            name: _find_scales(name, specs, block)
            for name, spec in specs.items()
            if spec.dtype in _FP8
        }
        used = {scales.name for scales in self._scales.values()}
        self._specs = {
            name: TensorSpec(spec.shape, torch.bfloat16) if name in self._scales else spec
            for name, spec in specs.items()
            if name not in used and not _ACTIVATION_SCALE.fullmatch(name)
        }
        if stray := next((name for name in self._specs if name.endswith("_scale_inv")), None):
            raise ModelError(f"{stray} scales a tensor that is not FP8: use a 16-bit copy.")

    def specs(self) -> dict[str, TensorSpec]:
        return self._specs

    def read(self, name: str) -> Tensor:
        tensor = self._stored.read(name)
        if name not in self._scales:
            return tensor
        layout = self._scales[name]
        scales = self._stored.read(layout.name).reshape(layout.shape)
        if scales.dtype == torch.uint8:  # E8M0, which is an exponent alone
            scales = torch.exp2(scales.float() - _EXPONENT_BIAS)
        scales = scales.float()
        for axis, width in zip((-2, -1), layout.block, strict=True):
            # The last block of an axis may be cut short.
            scales = scales.repeat_interleave(width, axis).narrow(axis, 0, tensor.shape[axis])
        return tensor.float().mul_(scales).bfloat16()


def _find_scales(
    name: str, specs: Mapping[str, TensorSpec], declared: Sequence[int | None]
) -> _Scales:
    shape = specs[name].shape
    for key in (name + suffix for suffix in _SCALE_SUFFIXES if name + suffix in specs):
        # A scale for each tensor, expert or row may be stored without the further axes.
        counts = specs[key].shape + (1,) * (len(shape) - len(specs[key].shape))
        if len(counts) != len(shape) or len(shape) < 2:
            continue
        block = tuple(map(_block_width, shape[-2:], counts[-2:], declared))
        if all(block) and (counts[:-2] == shape[:-2] or math.prod(counts) == 1):
            return _Scales(key, counts, block)
    raise ModelError(
        f"The FP8 tensor {name} has no scales of a fitting shape ({name}{_SCALE_SUFFIXES[0]}): "
        "use a 16-bit copy of the model."
    )


def _block_width(size: int, count: int, declared: int | None) -> int:
    """Along one axis, or 0 if `count` scales cannot cover it. Some layers have their own width."""
    if declared and math.ceil(size / declared) == count:
        return declared
    return size // count if count and size % count == 0 else 0
