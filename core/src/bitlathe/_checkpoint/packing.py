"""Pack a quantized weight, and prove that it unpacks to the same weight."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._plan.contents import PackedLayer
from bitlathe._plan.target import Target
from bitlathe.contracts import QuantizedWeight, TensorSpec
from bitlathe.errors import PluginError


def pack_layer(target: Target, layer: PackedLayer, weight: QuantizedWeight) -> dict[str, Tensor]:
    """The layer's tensors, by their full names."""
    name, weight = layer.spec.name, weight.to("cpu")
    tensors = target.plugins.call(
        hooks.bitlathe_pack, weight=weight, limits=target.plan.limits, config=target.config
    )
    specs = {suffix: TensorSpec(tuple(t.shape), t.dtype) for suffix, t in tensors.items()}
    if specs != layer.tensors:
        raise PluginError(f"The {target.packer} failed: {name} is not packed as it described.")
    if not same_weight(unpack_layer(target, layer, tensors), weight):
        raise PluginError(f"The {target.packer} failed: {name} does not unpack to what was packed.")
    return {f"{layer.stored_name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def unpack_layer(
    target: Target, layer: PackedLayer, tensors: Mapping[str, Tensor]
) -> QuantizedWeight:
    return target.plugins.call(
        hooks.bitlathe_unpack,
        tensors=tensors,
        shape=layer.spec.shape,
        scheme=layer.scheme,
        config=target.config,
    )


def same_weight(one: QuantizedWeight, other: QuantizedWeight) -> bool:
    pairs = [(one.codes, other.codes), (one.column_groups(), other.column_groups())]
    # A subclass may decode the same codes to other values.
    if type(one) is not type(other):
        pairs.append((one.dequantize(), other.dequantize()))
    return one.grid.equal(other.grid) and all(torch.equal(*pair) for pair in pairs)
