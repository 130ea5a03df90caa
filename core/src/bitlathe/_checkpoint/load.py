"""A checkpoint as an ordinary transformers model, with its weights dequantized."""

from contextlib import suppress
from typing import Any

import torch
from transformers import GenerationConfig

from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._model.describe import tied_parameters
from bitlathe._model.model import assign
from bitlathe._model.skeleton import build_skeleton, quiet_transformers


def materialize(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None = None
) -> Any:
    dtype = dtype or (torch.float32 if device.type == "cpu" else checkpoint.model.dtype)
    # A fresh skeleton, because adapters have rewired the checkpoint's own.
    model = build_skeleton(checkpoint.files, runnable=True)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    ties, stored = tied_parameters(model), checkpoint.model.layout.sources
    loaded: dict[str, torch.Tensor] = {}
    for name in (name for names in checkpoint.model.contents.values() for name in names):
        partner = ties.get(name, "")
        if partner in loaded and not (name in stored and partner in stored):
            loaded[name] = loaded[partner]
            continue
        is_parameter = name in parameters
        tensor = checkpoint.model.read([name], dtype if is_parameter else torch.float32)[name]
        loaded[name] = torch.nn.Parameter(tensor.to(device), False) if is_parameter else tensor
    assign(model, loaded)
    model.config.dtype = dtype
    # The file may be absent, or hold settings that transformers no longer accepts.
    with suppress(OSError, ValueError), quiet_transformers():
        model.generation_config = GenerationConfig.from_pretrained(checkpoint.files.folder)
    return model.to(device)
