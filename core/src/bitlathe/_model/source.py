"""The tensors of a model to quantize, with block-scaled FP8 presented as bfloat16."""

import torch
from torch import Tensor

from bitlathe._model.files import ModelFiles
from bitlathe.contracts import TensorSpec
from bitlathe.errors import ModelError

_SCALE_SUFFIX = "_scale_inv"
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Source:
    def __init__(self, files: ModelFiles, convertible: bool = False) -> None:
        """`convertible` says whether a packer could read the model, should it be quantized."""
        self.files = files
        files.refuse_adapter()
        declared = files.config.get("quantization_config") or {}
        method = declared.get("quant_method", "an unnamed method") if declared else None
        self._block = declared.get("weight_block_size") if method == "fp8" else None
        if method and not self._block:
            converting = " `bitlathe convert` changes its format." if convertible else ""
            raise ModelError(
                f"{files.name} is already quantized ({method}), and quantizing twice compounds the "
                f"loss: start from the model it was made from.{converting}"
            )
        files.open_weights()
        self._scaled = {name for name, spec in files.tensors.items() if spec.dtype in _FP8}
        self.tensors = dict(files.tensors)
        for name in sorted(self._scaled):
            shape = files.tensors[name].shape
            scales = self.tensors.pop(name + _SCALE_SUFFIX, None)
            if not self._block or scales is None or scales.shape != self._scale_shape(shape):
                raise ModelError(
                    f"The FP8 tensor {name} has no block scales of the right shape "
                    f"({name}{_SCALE_SUFFIX}): use a 16-bit copy of the model."
                )
            self.tensors[name] = TensorSpec(shape, torch.bfloat16)

    def read(self, name: str) -> Tensor:
        tensor = self.files.read(name)
        if name not in self._scaled or not self._block:
            return tensor
        scales = self.files.read(name + _SCALE_SUFFIX).float()
        for axis, width in zip((-2, -1), self._block, strict=True):
            scales = scales.repeat_interleave(width, axis).narrow(axis, 0, tensor.shape[axis])
        return tensor.float().mul_(scales).bfloat16()

    def _scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        blocks = zip(shape[-2:], self._block or (), strict=False)
        return (*shape[:-2], *(-(-size // width) for size, width in blocks))
