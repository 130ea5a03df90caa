"""Choose the device, and the precision of products on it."""

import os
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts._products import has_bfloat16, is_mixed
from bitlathe.errors import RecipeError


def choose_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name.lower())
    except RuntimeError:
        raise RecipeError(f"--device {name} is not a device such as cpu, cuda or cuda:1.") from None
    present = accelerator is not None and accelerator.type == device.type
    if device.type != "cpu" and not (
        present and (device.index or 0) < torch.accelerator.device_count()
    ):
        raise RecipeError(f"This machine's torch has no device {name}: use --device cpu.")
    return device


def precision(device: torch.device, mixed: bool | None = None) -> AbstractContextManager[Any]:
    """Weights and the residual stream are always float32. On a GPU, products are bfloat16."""
    if mixed is None:
        mixed = is_mixed(device)
    return torch.autocast(device.type, torch.bfloat16, enabled=mixed)


def uses_cpu_bfloat16(device: torch.device) -> bool:
    """Whether the user has asked the CPU to multiply by the layers' weights in bfloat16."""
    asked = os.environ.get("BITLATHE_CPU_BFLOAT16", "0")
    if asked not in ("0", "1"):
        raise RecipeError(f"BITLATHE_CPU_BFLOAT16 is {asked!r}: set it to 0 or 1.")
    if asked == "1" and not (device.type == "cpu" and has_bfloat16(device)):
        raise RecipeError("BITLATHE_CPU_BFLOAT16=1 needs a run on a CPU with bfloat16: unset it.")
    return asked == "1"


def free_memory(device: torch.device) -> int:
    """The bytes that an accelerator has to give. Nothing, for a CPU."""
    if device.type == "mps":
        return max(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory(), 0)
    backend: Any = getattr(torch, device.type, None)
    if not hasattr(backend, "mem_get_info"):
        return 0
    backend.empty_cache()  # what an earlier run of this process left counts as used
    return int(backend.mem_get_info(device)[0])


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """As float32, having travelled in its own type."""
    moved = tensor.to(device, non_blocking=device.type == "cuda")
    return moved.float() if moved.is_floating_point() else moved
