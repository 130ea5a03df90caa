"""A checkpoint as an ordinary transformers model, with its weights dequantized.

It rotates and rounds activations and the KV cache as a server would.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._model.activations import Rounding
from bitlathe._model.describe import tied_parameters
from bitlathe._model.model import Model, assign
from bitlathe._model.skeleton import build_skeleton, quiet_transformers
from bitlathe.contracts import LayerCall, Layout, Slot, hadamard


def materialize(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None = None
) -> Any:
    return fill(_rounding_skeleton(checkpoint), checkpoint.model, device, dtype)


def fill(
    skeleton: Any, model: Model, device: torch.device, dtype: torch.dtype | None = None
) -> Any:
    """Give a skeleton all of the model's weights."""
    dtype = dtype or (torch.float32 if device.type == "cpu" else model.dtype)
    for name in (
        dict(skeleton.named_children()).keys() - dict(model.skeleton.named_children()).keys()
    ):
        setattr(skeleton, name, None)  # as an adapter has, for want of its weights
    parameters = dict(skeleton.named_parameters(remove_duplicate=False))
    ties, stored = tied_parameters(skeleton), model.layout.sources
    loaded: dict[str, torch.Tensor] = {}
    for name in (name for names in model.contents.values() for name in names):
        partner = ties.get(name, "")
        if partner in loaded and not (name in stored and partner in stored):
            loaded[name] = loaded[partner]
            continue
        is_parameter = name in parameters
        tensor = model.read([name], dtype if is_parameter else torch.float32)[name]
        loaded[name] = torch.nn.Parameter(tensor.to(device), False) if is_parameter else tensor
    assign(skeleton, loaded)
    skeleton.config.dtype = dtype
    # The file may be absent, or hold settings that transformers no longer accepts.
    with suppress(OSError, ValueError), quiet_transformers():
        skeleton.generation_config = GenerationConfig.from_pretrained(model.files.folder)
    return skeleton.to(device)


def _rounding_skeleton(checkpoint: Checkpoint) -> Any:
    layout, rounding = checkpoint.model.layout, checkpoint.rounding
    modules = [name for name in rounding.inputs if not layout.layers[name].is_expert]
    if len(modules) == len(rounding.inputs):
        # A fresh one, because adapters have rewired the checkpoint's own.
        model = build_skeleton(checkpoint.files, checkpoint.plugins, runnable=True)
    else:
        # Only that rewiring shows each expert's inputs.
        model = checkpoint.model.skeleton
        checkpoint.model.layer_runner = partial(_run_experts, layout, rounding)
    for rotation in layout.rotations:
        module = model.get_submodule(rotation.layer)
        if rotation.side == "input":
            module.register_forward_pre_hook(partial(_rotate_inputs, rotation.size))
        else:
            module.register_forward_hook(partial(_rotate_outputs, rotation.size))
    for name in modules:
        hook = partial(_round_inputs, rounding, name)
        model.get_submodule(name).register_forward_pre_hook(hook)
    rounding.intercept_caches(model)  # and it stays open
    return model


def _rotate_inputs(size: int, _module: Any, args: Any) -> Any:
    return hadamard(args[0], size), *args[1:]


def _rotate_outputs(size: int, _module: Any, _args: Any, output: Tensor) -> Tensor:
    return hadamard(output, size)


def _round_inputs(rounding: Rounding, name: str, _module: Any, args: Any) -> Any:
    return rounding.of_inputs(name, args[0]), *args[1:]


def _run_experts(
    layout: Layout, rounding: Rounding, calls: Sequence[LayerCall]
) -> list[list[Tensor]]:
    def part(slot: Slot) -> Tensor:
        return slot.view(layout.model.get_parameter(slot.parameter))

    def output(name: str, inputs: Tensor) -> Tensor:
        spec = layout.layers[name]
        bias = part(spec.bias) if spec.bias else None
        return torch.nn.functional.linear(rounding.of_inputs(name, inputs), part(spec.weight), bias)

    return [[output(name, call.inputs) for name in call.layers] for call in calls]
