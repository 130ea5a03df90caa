"""Matrix products, by the fastest route that the device has."""

from typing import Any

import torch
from torch import Tensor

# torch sends float32 products to MKL, which leaves half of a recent AMD core idle. oneDNN does not.
# Without AVX-512, MKL is the faster.
_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
_ONEDNN_LEAST_WORK = 1 << 24


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T` for two matrices, summed in float32 and returned as float32.

    On CUDA, two 16-bit operands are multiplied on the tensor cores.
    """
    if left.is_cuda and left.dtype == right.dtype != torch.float32:
        return torch.mm(left, right.T, out_dtype=torch.float32)
    left, right = left.float(), right.float()
    if _suits_onednn(left, right):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
        return result
    return left @ right.T


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, with `product` in both directions where that is faster."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if torch.is_autocast_enabled(inputs.device.type) or not _suits_onednn(rows, weight):
        return torch.nn.functional.linear(inputs, weight, bias)
    outputs: Tensor = _Product.apply(rows, weight).unflatten(0, inputs.shape[:-1])
    return outputs if bias is None else outputs + bias


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    # It compiles a kernel for each new shape, which odd sizes (an expert's tokens) never repay.
    regular = all(size % 32 == 0 for size in (*left.shape, len(right)))
    return _ONEDNN and left.is_cpu and regular and left.numel() * len(right) >= _ONEDNN_LEAST_WORK


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return product(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if for_rows else None,
            product(gradient.T, rows.T) if for_weight else None,
        )
