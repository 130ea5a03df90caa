"""Experts get different numbers of tokens. Padded into a few stacks, they share their launches."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

# Padding may make a stack this much larger than its real rows.
_MOST_PADDING = 1.5
# A stack this low costs no more than its launch, so any padding will do.
_TRIFLING_HEIGHT = 32


class Stacks:
    """Turns rows that are sorted by expert into stacks of [experts, tokens, ...], and back."""

    def __init__(self, counts: Sequence[int], most: int, device: torch.device) -> None:
        self.members = _by_height(counts, most)
        """Each stack's experts, of which the first has the most tokens."""
        self._shapes = [(len(members), counts[members[0]]) for members in self.members]
        order = [number for members in self.members for number in members]
        heights = [height for count, height in self._shapes for _ in range(count)]
        padded_starts = dict(zip(order, accumulate(heights, initial=0), strict=False))
        starts = list(accumulate(counts, initial=0))
        shifts = [padded_starts[number] - starts[number] for number in range(len(counts))]
        self._places = torch.arange(sum(counts), device=device) + per_row(shifts, counts, device)

    def pad(self, rows: Tensor) -> list[Tensor]:
        sizes = [count * height for count, height in self._shapes]
        padded = rows.new_zeros(sum(sizes), *rows.shape[1:]).index_copy_(0, self._places, rows)
        parts = zip(padded.split(sizes), self._shapes, strict=True)
        return [part.unflatten(0, shape) for part, shape in parts]

    def unpad(self, stacks: Sequence[Tensor]) -> Tensor:
        return torch.cat([stack.flatten(0, 1) for stack in stacks]).index_select(0, self._places)


def stacked_linear(
    inputs: Sequence[Tensor],
    weights: Sequence[Sequence[Tensor]],
    biases: Sequence[Sequence[Tensor]] | None,
    most: int,
) -> list[list[Tensor]]:
    """For each expert, its input through each of its layers."""
    counts = [len(rows) for rows in inputs]
    stacks = Stacks(counts, most, inputs[0].device)
    products = []
    for members, rows in zip(stacks.members, stacks.pad(torch.cat(list(inputs))), strict=True):
        product = torch.bmm(rows, _stacked(weights, members).mT)
        if biases:
            product += _stacked(biases, members)[:, None]
        products.append(product)
    by_layer = stacks.unpad(products).split([len(weight) for weight in weights[0]], 1)
    return [list(own) for own in zip(*(part.split(counts) for part in by_layer), strict=True)]


def per_row(values: Sequence[int], counts: Sequence[int], device: torch.device) -> Tensor:
    """Each value, `counts` times over. The host does not wait for a CUDA card."""
    table = torch.tensor([values, counts])
    if device.type == "cuda":
        table = table.pin_memory()
    table = table.to(device, non_blocking=device.type == "cuda")
    return table[0].repeat_interleave(table[1], output_size=sum(counts))


def _by_height(counts: Sequence[int], most: int) -> list[list[int]]:
    stacks: list[list[int]] = []
    height = filled = 0
    for number in sorted(range(len(counts)), key=counts.__getitem__, reverse=True):
        size = len(stacks[-1]) + 1 if stacks else most + 1
        filled += counts[number]
        is_wasteful = height > _TRIFLING_HEIGHT and size * height > _MOST_PADDING * filled
        if size > most or is_wasteful:
            stacks.append([])
            height = filled = counts[number]
        stacks[-1].append(number)
    return stacks


def _stacked(tensors: Sequence[Sequence[Tensor]], members: Sequence[int]) -> Tensor:
    rows = torch.cat([tensor for number in members for tensor in tensors[number]])
    return rows.unflatten(0, (len(members), -1))
