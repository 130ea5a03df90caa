"""A forward pass over all processes' batches, which each process sees as one batch.

All get the same output and the same gradients, so an algorithm that branches on them stays in step.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from bitlathe._engine.world import World

Forward = Callable[[Mapping[str, Tensor]], Tensor | None]
"""This process's part of the output, or None if it has no such batch."""


def joined_forward(world: World, forward: Forward, tensors: Mapping[str, Tensor]) -> Tensor:
    """With several processes the output is [1, tokens, width]."""
    if world.size == 1:
        output = forward(tensors)
        assert output is not None
        return output
    return _Joined.apply(world, forward, list(tensors), *tensors.values())


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, world: World, forward: Forward, names: list[str], *tensors: Tensor
    ) -> Tensor:
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
        with torch.set_grad_enabled(any(leaf.requires_grad for leaf in leaves)):
            output = forward(dict(zip(names, leaves, strict=True)))
            rows = None if output is None else output.flatten(0, -2).float()
        joined, ctx.own = world.join_rows(None if rows is None else rows.detach())
        ctx.world, ctx.names, ctx.leaves, ctx.rows = world, names, leaves, rows
        return joined[None]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        leaves = {n: t for n, t in zip(ctx.names, ctx.leaves, strict=True) if t.requires_grad}
        found: dict[str, Tensor] = {}
        if ctx.rows is not None and ctx.rows.requires_grad:
            own = gradient[0, ctx.own]
            parts = torch.autograd.grad(ctx.rows, list(leaves.values()), own, allow_unused=True)
            found = {n: part for n, part in zip(leaves, parts, strict=True) if part is not None}
        ctx.world.add_up([found])
        return None, None, None, *(found.get(name) for name in ctx.names)
