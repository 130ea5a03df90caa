"""The tables' gradients in a backward walk, for an allocator, on the rows of the tokens seen.

In the embeddings no other row has a gradient. In the head the others have a small share of it,
which a factor makes up for.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.network import Gradients, Network
from bitlathe._engine.stream import Call
from bitlathe._engine.tables import as_head, read_rows
from bitlathe._plan.blocks import BlockPlan
from bitlathe._plugins.selection import Plugins
from bitlathe.errors import RecipeError


@dataclass(frozen=True)
class TableUse:
    """Some rows of a table, as the head or as the embeddings. A tied table has both uses."""

    block: LoadedBlock
    """Its one layer has the head's name."""
    gradients: Callable[[int], dict[str, Tensor]]
    is_head: bool
    factor: float
    """What takes a loss on these rows to the whole table's."""


class TableGradients(ExitStack):
    """While it is open, it listens to the head."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self._network, layout = network, network.model.layout
        own = torch.cat([batch["input_ids"].flatten() for batch in network.batches]).unique()
        self._rows = torch.cat(network.world.gather(own)).unique()
        self._inputs: list[Tensor] = []
        self._slopes: list[Tensor] = []
        self._squares = torch.zeros(2, dtype=torch.float64)
        """Of the gradient in all the head's outputs, and in those of the chosen rows."""
        if layout.head:
            head = network.model.skeleton.get_submodule(layout.head)
            self.enter_context(head.register_forward_hook(self._hear_call))

    def uses(self, plan: BlockPlan, first: Gradients, plugins: Plugins) -> Iterator[TableUse]:
        """`first` is the walk at its end, which is the first block."""
        runner, layout = first.visit.runner, first.visit.runner.layout
        (spec,), head = plan.schemes, layout.layers[layout.head or ""]
        calls = [Call(head.name, (inputs,), {}) for inputs in self._inputs]
        streams = [first.visit.streams[0].with_calls(calls)]
        visit = replace(first.visit, name=head.name, streams=streams)
        is_head = spec.name == head.name
        (rows,) = read_rows(runner.model, head if is_head or plan.is_tied else spec, [self._rows])
        if not (is_head or plan.is_tied):
            rows = {head.weight.parameter: rows[spec.weight.parameter]}
        own = as_head(plan, head, len(self._rows))
        with runner.holding(rows), LoadedBlock(visit, own, plugins) as block:
            weight = block.layers[head.name].weight
            summed = partial(self._summed, head.name, weight)
            if is_head or plan.is_tied:
                whole, part = torch.stack(visit.world.gather(self._squares)).sum(0).tolist()
                yield TableUse(block, partial(summed, self._of_head), True, whole / (part or 1))
            if not is_head:
                of_lookup = partial(self._of_lookup, first, weight)
                yield TableUse(block, partial(summed, of_lookup), False, 1.0)

    def _hear_call(self, _module: Any, args: tuple[Tensor, ...], logits: Tensor) -> None:
        self._inputs.append(args[0].detach())
        logits.register_hook(self._hear_gradient)

    def _hear_gradient(self, gradient: Tensor) -> None:
        part = gradient.flatten(0, -2)[:, self._rows.to(gradient.device)]
        self._squares += torch.tensor([float(gradient.norm()), float(part.norm())]).square()
        self._slopes.append(part.to("cpu", torch.bfloat16))

    def _summed(
        self, name: str, weight: Tensor, of_batch: Callable[[int], Tensor], batch: int
    ) -> dict[str, Tensor]:
        """Over the processes, some of which may have fewer batches."""
        found = {name: of_batch(batch) if batch < len(self._inputs) else torch.zeros_like(weight)}
        self._network.world.add_up([found])
        return found

    def _of_head(self, batch: int) -> Tensor:
        inputs = self._inputs[batch].flatten(0, -2).float()
        return self._slopes[batch].to(inputs).T @ inputs

    def _of_lookup(self, first: Gradients, weight: Tensor, batch: int) -> Tensor:
        ids = self._network.batches[batch]["input_ids"].flatten()
        positions = torch.searchsorted(self._rows, ids).to(weight.device)
        looked_up = weight[positions]
        state = first.visit.streams[0].fetch(batch).tensors()[0].flatten(0, -2)
        if state.shape != looked_up.shape:
            raise RecipeError("A budget cannot measure these embeddings: give --embedding-bits.")
        # Some models multiply the embeddings by a constant.
        gain = (state * looked_up).sum() / looked_up.square().sum().clamp(min=1e-30)
        slopes = first.visit.runner.store.fetch(first.of_inputs()[batch]).flatten(0, -2)
        return torch.zeros_like(weight).index_add_(0, positions, gain * slopes)
