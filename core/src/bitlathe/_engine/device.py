"""Choose the device, and the precision of products on it."""

from contextlib import AbstractContextManager
from typing import Any

import torch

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
        mixed = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.autocast(device.type, torch.bfloat16, enabled=mixed)


def device_budget(device: torch.device) -> int:
    """The bytes of an accelerator that activations may take."""
    backend = getattr(torch, device.type, None)
    return int(0.4 * backend.mem_get_info(device)[0]) if hasattr(backend, "mem_get_info") else 0  # type: ignore[union-attr]
