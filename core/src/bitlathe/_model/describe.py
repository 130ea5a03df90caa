"""The layout that any transformers decoder has before adapters refine it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from bitlathe import hooks
from bitlathe._model.activations import cache_argument
from bitlathe._model.conversion import Conversion
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import LayerSpec, Layout, Slot, TensorSpec
from bitlathe.errors import ModelError


def describe(
    model: Any,
    conversion: Conversion,
    tensors: Mapping[str, TensorSpec],
    run_layers: Callable[..., Any],
    adapters: Plugins,
) -> Layout:
    modules = dict(model.named_modules())
    head = next((n for n, m in modules.items() if m is model.get_output_embeddings()), None)
    block_names = _find_blocks(model, modules)
    layout = Layout(
        model=model,
        blocks=block_names,
        layers={
            name: _describe_layer(name, module, conversion)
            for name, module in modules.items()
            if isinstance(module, nn.Linear | Conv1D)
        },
        head=head,
        sources=conversion.sources,
        destination=conversion.destination,
        unloaded=[
            key.removesuffix(".weight")
            for key in conversion.unused
            if key.endswith(".weight") and len(tensors[key].shape) == 2
        ],
        run_layers=run_layers,
        attentions=_find_attentions(modules, block_names),
    )
    adapters.collect(hooks.bitlathe_describe_model, layout=layout)
    if not layout.blocks:
        raise ModelError(
            f"{type(model).__name__} has no list of decoder blocks: it needs an adapter."
        )

    described = {name for layer in layout.layers.values() for name in layer.spellings}
    layout.unloaded = [name for name in layout.unloaded if name not in described]
    blocks, depth = set(layout.blocks), layout.blocks[0].count(".") + 1
    for layer in layout.layers.values():
        prefix = ".".join(layer.name.split(".")[:depth])
        layer.block = prefix if prefix in blocks else None
        if layer.block is None and layer.name != head:
            layer.fused_into = None
            layer.float_reason = layer.float_reason or "outside the decoder blocks"
    if head in layout.layers and f"{head}.weight" in tied_parameters(model):
        layout.layers[head].float_reason = "tied to the embeddings"
        layout.is_tied = True
    layout.embeddings = layout.embeddings or _describe_embeddings(model, modules, conversion)
    order = {block: position for position, block in enumerate(layout.blocks)}
    ordered = sorted(
        layout.layers.values(), key=lambda spec: order.get(spec.block or "", len(order))
    )
    layout.layers = {layer.name: layer for layer in ordered}
    return layout


def tied_parameters(model: Any) -> dict[str, str]:
    """Each tied parameter's partner, in both directions."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}
    return {**{source: target for target, source in ties.items()}, **ties}


def _find_blocks(model: Any, modules: Mapping[str, nn.Module]) -> list[str]:
    """The largest module list, preferring one that is as long as the config's depth."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = {name: m for name, m in modules.items() if isinstance(m, nn.ModuleList) and len(m)}
    if not lists:
        return []
    outermost = [name for name in lists if not any(part.isdigit() for part in name.split("."))]
    name = max(
        outermost,
        key=lambda n: (len(lists[n]) == depth, sum(p.numel() for p in lists[n].parameters())),
    )
    return [f"{name}.{index}" for index in range(len(lists[name]))]


def _find_attentions(modules: Mapping[str, nn.Module], blocks: list[str]) -> list[str]:
    """The innermost attention modules that take a cache. Recurrent ones keep no keys in it."""
    inside = tuple(f"{block}." for block in blocks)
    found = [
        name
        for name, module in modules.items()
        if "Attention" in type(module).__name__ and name.startswith(inside)
        if cache_argument(module) and not any(isinstance(m, nn.Conv1d) for m in module.children())
    ]
    parents = {name.rpartition(".")[0] for name in found}
    return [name for name in found if name not in parents]


def _describe_embeddings(
    model: Any, modules: Mapping[str, nn.Module], conversion: Conversion
) -> LayerSpec | None:
    table = model.get_input_embeddings()
    if not isinstance(table, nn.Embedding):
        return None
    name = next(name for name, module in modules.items() if module is table)
    return replace(_describe_layer(name, table, conversion), kind="Embedding", float_reason=None)


def _describe_layer(name: str, module: Any, conversion: Conversion) -> LayerSpec:
    parameter = f"{name}.weight"
    weight = (
        Slot(parameter, lambda stored: stored.T) if isinstance(module, Conv1D) else Slot(parameter)
    )
    direct = conversion.is_direct(parameter)
    source_name = conversion.sources[parameter][0].removesuffix(".weight") if direct else None
    rows, columns = weight.view(module.weight).shape
    return LayerSpec(
        name=name,
        disk_name=source_name or name,
        source_name=source_name,
        shape=(rows, columns),
        weight=weight,
        bias=None if getattr(module, "bias", None) is None else Slot(f"{name}.bias"),
        kind=type(module).__name__,
        float_reason=None if direct else "not stored as a tensor of its own",
    )
