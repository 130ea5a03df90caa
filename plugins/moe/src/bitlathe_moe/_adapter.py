"""Describe each expert's slices of the fused 3-D parameters as layers of their own."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from bitlathe.contracts import LayerSpec, Layout, Slot
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_moe._forward import run_experts
from bitlathe_moe._other_forwards import keep_routing, run_batched_experts, run_stack

_NUMBERED_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_ROUTER_NAME = re.compile(r"(^|_)(gate|router)$")


@dataclass(eq=False)
class MixtureOfExperts:
    options: Options

    @hookimpl
    def bitlathe_describe_model(self, layout: Layout) -> None:
        for name, module in list(layout.model.named_modules()):
            if _is_fused_experts(module):
                _describe_experts(layout, name, module, module.is_transposed)
                module.forward = partial(run_experts, layout, name, module)
            elif _is_batched_experts(module):
                _describe_experts(layout, name, module, is_transposed=True)
                module.forward = partial(run_batched_experts, layout, name, module)
            elif stacks := _stacks_in(name, module):
                for stack in stacks:
                    _describe_stack(layout, stack)
                module.router.register_forward_hook(keep_routing)
                _spare_routers(layout, name)
                continue
            elif isinstance(module, nn.ModuleList) and name.endswith(".experts"):
                # The model has a module for each expert already; runtimes still fuse them all.
                for layer in layout.layers.values():
                    if layer.name.startswith(f"{name}."):
                        layer.fused_into = name
            elif not name.endswith(".experts"):
                continue
            _spare_routers(layout, name.rpartition(".")[0])


def _is_fused_experts(module: Any) -> bool:
    """Whether the module follows transformers' experts interface."""
    fused = getattr(getattr(module, "down_proj", None), "ndim", None) == 3
    return fused and hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def _is_batched_experts(module: Any) -> bool:
    """Whether it holds [experts, in, out] matrices, and leaves all routing to its caller."""
    matrices = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    is_fused = all(getattr(matrix, "ndim", None) == 3 for matrix in matrices)
    return is_fused and _arguments(module) == ["hidden_states"] and len(module._parameters) == 2


def _stacks_in(name: str, module: nn.Module) -> list[str]:
    """The children that each hold one matrix for every expert of the module's router."""
    return [
        f"{name}.{leaf}"
        for leaf, child in (module.named_children() if hasattr(module, "router") else ())
        if getattr(getattr(child, "weight", None), "ndim", None) == 3
        if _arguments(child) == ["inputs", "expert_size"]
    ]


def _arguments(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _describe_stack(layout: Layout, name: str) -> None:
    stack, on_disk = layout.model.get_submodule(name), layout.disk_spelling(name)
    experts, height, width = stack.weight.shape
    for expert in range(experts):
        layout.layers[f"{name}.{expert}.proj"] = LayerSpec(
            name=f"{name}.{expert}.proj",
            disk_name=f"{on_disk}.{expert}.proj",
            shape=(height, width),
            weight=Slot(f"{name}.weight", _part(expert, slice(None), False)),
            fused_into=name,
            is_expert=True,
        )
    stack.forward = partial(run_stack, layout, name)


def _describe_experts(layout: Layout, name: str, experts: Any, is_transposed: bool) -> None:
    whole = slice(None)
    parts = {"up_proj": ("up_proj", whole)}
    if getattr(experts, "has_gate", True):
        half = experts.gate_up_proj.shape[2 if is_transposed else 1] // 2
        # Halves, even where the model interleaves gate and up rows: auto-round joins them so.
        gate, up = slice(half), slice(half, None)
        parts = {"gate_proj": ("gate_up_proj", gate), "up_proj": ("gate_up_proj", up)}
    parts["down_proj"] = "down_proj", whole

    on_disk = _disk_name(layout, name)
    stored = {
        key for fused, _ in parts.values() for key in layout.sources.get(f"{name}.{fused}", ())
    }
    for expert in range(len(experts.down_proj)):
        for leaf, (fused, rows) in parts.items():
            weight = Slot(f"{name}.{fused}", _part(expert, rows, is_transposed))
            bias = Slot(f"{name}.{fused}_bias", _part(expert, rows, False))
            candidates = [f"{on_disk}.{expert}.{end}" for end in (leaf, _NUMBERED_NAMES[leaf])]
            merged = [c for c in candidates if f"{c}.weight" in stored] or [
                c for c in candidates if layout.destination(f"{c}.weight") == weight.parameter
            ]
            height, width = weight.view(getattr(experts, fused)).shape
            layout.layers[f"{name}.{expert}.{leaf}"] = LayerSpec(
                name=f"{name}.{expert}.{leaf}",
                disk_name=candidates[0],
                source_name=next(iter(merged), None),
                shape=(height, width),
                weight=weight,
                bias=bias if getattr(experts, "has_bias", False) else None,
                fused_into=name,
                is_expert=True,
            )


def _part(expert: int, rows: slice, transposed: bool) -> Callable[[Tensor], Tensor]:
    return lambda fused: (fused[expert].T if transposed else fused[expert])[rows]


def _disk_name(layout: Layout, name: str) -> str:
    parent, _, leaf = name.rpartition(".")
    # The experts' own tensors say it best: a router beside them may be stored one level deeper.
    for key in layout.sources.get(f"{name}.down_proj", ()):
        if f".{leaf}." in key:
            return f"{key.partition(f'.{leaf}.')[0]}.{leaf}"
    return f"{layout.disk_spelling(parent)}.{leaf}"


def _spare_routers(layout: Layout, mixture: str) -> None:
    """A rounding error in a router sends tokens elsewhere, and routers are tiny."""
    for leaf, child in layout.model.get_submodule(mixture).named_children():
        if not _ROUTER_NAME.search(leaf):
            continue
        for name, module in child.named_modules(prefix=f"{mixture}.{leaf}"):
            weight = getattr(module, "weight", None)
            if name not in layout.layers and isinstance(weight, Tensor) and weight.ndim == 2:
                # Declared although it is no Linear here, since some readers rebuild it as one.
                key = layout.sources.get(f"{name}.weight", [name])[0].removesuffix(".weight")
                layout.layers[name] = LayerSpec(
                    name=name,
                    disk_name=key,
                    shape=(weight.shape[0], weight.shape[1]),
                    weight=Slot(f"{name}.weight"),
                    kind=type(module).__name__,
                )
            if name in layout.layers:
                layout.layers[name].float_reason = "a router or expert gate"
