"""bitsandbytes' checkpoints, decoded to the weights that it computes with.

4 bits: w = the code's value in a stored table * its block's largest magnitude.
8 bits: w = code / 127 * its row's largest magnitude.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options

_STATE = re.compile(r"(?P<weight>.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_ROW_SCALES = ".SCB"
# bitsandbytes turns these families' Conv1D layers, which are [in, out], into Linears.
_CONV1D_FAMILIES = ("gpt2", "openai-gpt")
_CONV1D = re.compile(r".*\.(c_attn|q_attn|c_proj|c_fc)\.weight")


@dataclass(eq=False)
class BnbSource:
    options: Options

    @hookimpl
    def bitlathe_decode_source(
        self, tensors: StoredTensors, config: Mapping[str, Any]
    ) -> StoredTensors | None:
        declared = config.get("quantization_config") or {}
        # Early releases of transformers named no method.
        is_loaded_so = declared.get("load_in_4bit") or declared.get("load_in_8bit")
        if declared.get("quant_method") != "bitsandbytes" and not is_loaded_so:
            return None
        return _Decoded(tensors, config)


class _FourBits:
    def __init__(self, stored: StoredTensors, name: str, state_name: str) -> None:
        self._stored, self._name = stored, name
        try:
            self._state = json.loads(stored.read(state_name).numpy().tobytes())
            dtype = getattr(torch, self._state["dtype"])
            self.spec = TensorSpec(tuple(self._state["shape"]), dtype)
        except (ValueError, KeyError, AttributeError) as error:
            raise _damaged(state_name) from error
        self._is_nested = "nested_offset" in self._state
        parts = ["absmax", "quant_map"]
        if self._is_nested:
            parts += ["nested_absmax", "nested_quant_map"]
        self.parts = [state_name, *(f"{name}.{part}" for part in parts)]

    def decode(self) -> Tensor:
        # For FSDP's sake, the bytes may be stored as floats.
        pairs = self._stored.read(self._name).flatten().view(torch.uint8)
        codes = torch.stack([pairs >> 4, pairs & 15], -1).flatten()[: math.prod(self.spec.shape)]
        absmax = self._part("absmax")
        if self._is_nested:  # double quantization: the scales are 8-bit codes in turn
            absmax = _scaled(
                self._part("nested_quant_map")[absmax.int()],
                self._part("nested_absmax"),
                self._state["nested_blocksize"],
            )
            absmax += self._state["nested_offset"]
        values = _scaled(self._part("quant_map")[codes.int()], absmax, self._state["blocksize"])
        return values.view(self.spec.shape).to(self.spec.dtype)

    def _part(self, part: str) -> Tensor:
        return self._stored.read(f"{self._name}.{part}")


class _EightBits:
    def __init__(self, stored: StoredTensors, module: str, dtype: torch.dtype) -> None:
        self._stored, self._module = stored, module
        specs = stored.specs()
        if f"{module}.weight" not in specs:
            raise _damaged(f"{module}.weight")
        self.spec = TensorSpec(specs[f"{module}.weight"].shape, dtype)
        self.parts = [module + _ROW_SCALES]
        if (order := f"{module}.weight_format") in specs:
            self.parts.append(order)
            if stored.read(order).item():
                raise ModelError(
                    f"{module} is stored in the tile order of one GPU: load the model with "
                    "transformers and save it again, or use its float original."
                )

    def decode(self) -> Tensor:
        codes = self._stored.read(f"{self._module}.weight")
        absmax = self._stored.read(self._module + _ROW_SCALES).float()
        return (codes * absmax[:, None] / 127).to(self.spec.dtype)


class _Decoded:
    def __init__(self, stored: StoredTensors, config: Mapping[str, Any]) -> None:
        self._stored, self._specs = stored, dict(stored.specs())
        dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float16")
        self._weights: dict[str, _FourBits | _EightBits] = {}
        for name in self._specs:
            if found := _STATE.fullmatch(name):
                self._weights[found["weight"]] = _FourBits(stored, found["weight"], name)
            elif name.endswith(_ROW_SCALES):
                module = name.removesuffix(_ROW_SCALES)
                self._weights[f"{module}.weight"] = _EightBits(stored, module, dtype)

        has_conv1d = config.get("model_type") in _CONV1D_FAMILIES
        self._transposed = set(filter(_CONV1D.fullmatch, self._weights)) if has_conv1d else set()
        for name, weight in self._weights.items():
            for part in (name, *weight.parts):
                if self._specs.pop(part, None) is None:
                    raise _damaged(part)
            shape = weight.spec.shape[::-1] if name in self._transposed else weight.spec.shape
            self._specs[name] = TensorSpec(shape, weight.spec.dtype)
        for name, spec in self._specs.items():
            if name.endswith(".weight") and not spec.dtype.is_floating_point:
                raise _damaged(f"What decodes {name}")

    def specs(self) -> dict[str, TensorSpec]:
        return self._specs

    def read(self, name: str) -> Tensor:
        if name not in self._weights:
            return self._stored.read(name)
        weight = self._weights[name].decode()
        return weight.T.contiguous() if name in self._transposed else weight


def _scaled(values: Tensor, absmax: Tensor, block_size: int) -> Tensor:
    """Blocks run across the ends of rows, and the last may be cut short."""
    return values.float() * absmax.float().repeat_interleave(block_size)[: len(values)]


def _damaged(what: str) -> ModelError:
    return ModelError(
        f"{what} is missing or damaged in this bitsandbytes checkpoint: download or save it "
        "again, or use its float original."
    )
