"""Choose the rotations that no weight can absorb, and that a runtime must therefore apply."""

import math
from collections.abc import Sequence
from typing import Literal

import regex

from bitlathe.contracts import LayerSpec, Layout, Rotation
from bitlathe.errors import RecipeError
from bitlathe_rotate import RotateOptions

_SECONDS_PER_NAME = 1.0


def online_rotations(layout: Layout, options: RotateOptions) -> list[Rotation]:
    inside = tuple(f"{block}." for block in layout.blocks)
    layers = [
        layer
        for layer in layout.layers.values()
        if layer.name.startswith(inside) and layer.kind == "Linear"
        if not (layer.is_expert or layer.float_reason or _matches(layer, options.ignore))
        if not options.targets or _matches(layer, options.targets)
    ]
    rotations = []
    if options.online_inputs != "none":
        chosen = [own for own in layers if options.online_inputs == "all" or _ends_mlp(layout, own)]
        rotations += _rotations(chosen, "input", options.block_size)
    if options.online_outputs:
        rotations += _rotations(layers, "output", options.block_size)
    taken = {(each.layer, each.side) for each in layout.rotations}
    if any((each.layer, each.side) in taken for each in rotations):
        raise RecipeError("Two steps rotate one side of a layer at run time: keep one.")
    return rotations


def _rotations(
    layers: Sequence[LayerSpec], side: Literal["input", "output"], asked: int | None
) -> list[Rotation]:
    common = math.gcd(*(layer.shape[side == "input"] for layer in layers))
    size = asked or common & -common
    if not layers or size < 2:
        raise RecipeError(f"The step rotate finds no dense layer whose {side}s it can rotate.")
    if size.bit_count() != 1 or common % size:
        raise RecipeError(
            f"A rotation at run time needs a power of two that divides every layer's {side}s: "
            f"set the step's block_size, or a recipe's transform_block_size, to {common & -common}."
        )
    return [Rotation(layer.name, side, size) for layer in layers]


def _ends_mlp(layout: Layout, layer: LayerSpec) -> bool:
    hidden = layout.model.config.get_text_config().hidden_size
    in_attention = layer.name.startswith(tuple(f"{name}." for name in layout.attentions))
    return layer.shape[0] == hidden and not (in_attention or layer.fused_into)


def _matches(layer: LayerSpec, patterns: Sequence[str]) -> bool:
    pairs = ((pattern, name) for pattern in patterns for name in layer.spellings)
    try:
        return any(regex.search(*pair, timeout=_SECONDS_PER_NAME) for pair in pairs)
    except (regex.error, TimeoutError) as error:
        raise RecipeError(f"The step rotate cannot match its patterns: {error}.") from None
