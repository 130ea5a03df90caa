"""Fold the rotations into one parameter at a time.

With x R for the rotated stream, a layer that reads it through a norm of gains g becomes (W g) R,
and one that writes it becomes R^T W. The norm is left with gains of 1.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from bitlathe.contracts import LayerSpec, Layout, Rotation, hadamard
from bitlathe_rotate._orthogonal import Orthogonal
from bitlathe_rotate._structure import Stream, ValueHeads

Read = Callable[[str], Tensor]
Transform = Callable[[Tensor], Tensor]
_FLOATS_AT_ONCE = 2**22


class Folding:
    def __init__(
        self,
        layout: Layout,
        stream: Stream,
        rotation: Orthogonal,
        values: Sequence[tuple[ValueHeads, Orthogonal]],
        online: Sequence[Rotation],
    ) -> None:
        self._layout, self._stream, self._rotation = layout, stream, rotation
        self._of_inputs: dict[str, list[Transform]] = defaultdict(list)
        self._of_outputs: dict[str, list[Transform]] = defaultdict(list)
        for name in stream.readers:
            self._of_inputs[name].append(rotation)
        for name in stream.writers:
            self._of_outputs[name].append(rotation)
        for heads, own in values:
            self._of_inputs[heads.consumer].append(own)
            self._of_outputs[heads.producer].append(partial(_rotate_some, own, heads.rows))
        for each in online:
            side = self._of_inputs if each.side == "input" else self._of_outputs
            side[each.layer].append(partial(hadamard, size=each.size))

        self._layers_in: dict[str, list[LayerSpec]] = defaultdict(list)
        for name in dict.fromkeys([*self._of_inputs, *self._of_outputs]):
            layer = layout.layers[name]
            for slot in filter(None, [layer.weight, layer.bias]):
                self._layers_in[slot.parameter].append(layer)
        # A norm's bias moves into its readers' biases, unless one of them has none.
        self._biases_kept = {n for k, n in stream.readers.items() if not layout.layers[k].bias}

    def rewrite(self, name: str, read: Read) -> Tensor | None:
        module, _, leaf = name.rpartition(".")
        if module in self._stream.shifts:
            return self._norm_parameter(module, leaf, read)
        if module in self._stream.embeddings:
            return _in_place(read(name), [self._rotation])
        if name not in self._layers_in:
            return None
        whole = read(name)
        for layer in self._layers_in[name]:
            if layer.weight.parameter == name:
                self._fold_weight(layer, layer.weight.view(whole), read)
            elif layer.bias:
                self._fold_bias(layer, layer.bias.view(whole), read)
        return whole

    def _fold_weight(self, layer: LayerSpec, weight: Tensor, read: Read) -> None:
        if norm := self._stream.readers.get(layer.name):
            weight.mul_(self._gains(norm, read))
        _in_place(weight, self._of_inputs[layer.name])
        _in_place(weight.T, self._of_outputs[layer.name])

    def _fold_bias(self, layer: LayerSpec, bias: Tensor, read: Read) -> None:
        norm = self._stream.readers.get(layer.name)
        if f"{norm}.bias" in self._layout.sources and norm not in self._biases_kept:
            bias.addmv_(layer.weight.view(read(layer.weight.parameter)), read(f"{norm}.bias"))
        _in_place(bias[None], self._of_outputs[layer.name])

    def _norm_parameter(self, norm: str, leaf: str, read: Read) -> Tensor:
        gains = self._gains(norm, read)
        if leaf == "weight":
            return torch.full_like(gains, 1 - self._stream.shifts[norm])
        if norm in self._biases_kept:
            return self._rotation(read(f"{norm}.bias") / gains)
        return torch.zeros_like(gains)

    def _gains(self, norm: str, read: Read) -> Tensor:
        return read(f"{norm}.weight") + self._stream.shifts[norm]


def _in_place(rows: Tensor, transforms: Sequence[Transform]) -> Tensor:
    """A part at a time, since an embedding may take gigabytes."""
    for part in rows.split(max(_FLOATS_AT_ONCE // rows.shape[1], 1)):
        for transform in transforms:
            part.copy_(transform(part.contiguous()))
    return rows


def _rotate_some(rotation: Orthogonal, channels: Tensor, rows: Tensor) -> Tensor:
    return rows.index_copy(1, channels, rotation(rows[:, channels]))
