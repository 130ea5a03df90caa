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


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies it natively. A T4, a V100 and most CPUs only emulate it."""
    if device.type == "cpu":
        features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    if device.type == "cuda" and not torch.version.hip:
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return True


def is_mixed(device: torch.device) -> bool:
    """Whether a model's products are bfloat16 there by default."""
    return device.type == "cuda" and has_bfloat16(device)


def _has_wide_sums(tensor: Tensor) -> bool:
    """Whether a product of 16-bit operands can come back in float32. ROCm's cannot."""
    return tensor.is_cuda and not torch.version.hip


def product(left: Tensor, right: Tensor, add_to: Tensor | None = None) -> Tensor:
    """`left @ right.T` for two matrices or two stacks of them, summed and returned in float32.

    With `add_to`, a matrix is added to that one in place. On CUDA, two 16-bit operands are
    multiplied on the tensor cores.
    """
    if _has_wide_sums(left) and left.dtype == right.dtype != torch.float32:
        multiply = torch.mm if left.ndim == 2 else torch.bmm
        result = multiply(left, right.mT, out_dtype=torch.float32)
    elif _suits_onednn(left := left.float(), right := right.float()):
        # On a slice of a matrix's columns, oneDNN is hundreds of times slower.
        right = right if right.T.is_contiguous() else right.contiguous()
        result = torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
    else:
        return left @ right.mT if add_to is None else add_to.addmm_(left, right.T)
    return result if add_to is None else add_to.add_(result)


def operand(matrix: Tensor) -> Tensor:
    """`matrix` as `product` takes it fastest, which pays when it enters several products.

    It may gain columns of zeros, so both sides of a product must come from here.
    """
    # Cards without bfloat16 keep float32, as sums of squares would overflow float16.
    is_narrow = _has_wide_sums(matrix) and has_bfloat16(matrix.device)
    if not (is_narrow or (matrix.is_cpu and _ONEDNN)):
        return matrix
    # The zeros add nothing, and spare the product a new shape for every expert.
    width, dtype = matrix.shape[-1], torch.bfloat16 if is_narrow else torch.float32
    padded = matrix.new_empty(*matrix.shape[:-1], width + -width % 64, dtype=dtype)
    padded[..., :width], padded[..., width:] = matrix, 0
    return padded


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear`, with `product` in both directions where that is faster."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    if torch.is_autocast_enabled(inputs.device.type) or not _suits_onednn(rows, weight):
        return torch.nn.functional.linear(inputs, weight, bias)
    outputs: Tensor = _Product.apply(rows, weight).unflatten(0, inputs.shape[:-1])
    return outputs if bias is None else outputs + bias


def bfloat16_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`linear` for a CPU that has bfloat16. Only the product is in that type, if it is large."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    count = len(rows)
    # Each new shape has a kernel compiled for it, so an expert's tokens are rounded up.
    height = count + -count % 32
    if height * weight.numel() < _ONEDNN_LEAST_WORK:
        return linear(inputs, weight, bias)
    padded = torch.nn.functional.pad(rows.bfloat16(), (0, 0, 0, height - count))
    outputs = torch.nn.functional.linear(padded, weight.bfloat16())[:count].float()
    outputs = outputs.unflatten(0, inputs.shape[:-1])
    return outputs if bias is None else outputs + bias


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    # It compiles a kernel for each new shape, which odd sizes (an expert's tokens) never repay.
    regular = left.ndim == 2 and all(size % 32 == 0 for size in (*left.shape, len(right)))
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
