"""Have the allocator measure each block, last to first, and then choose the schemes."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe._data.batches import Batch
from bitlathe._engine.block import LoadedBlock
from bitlathe._engine.runner import Runner, hidden_state
from bitlathe._engine.store import tensors_in
from bitlathe._engine.stream import Stream
from bitlathe._plan.budget import as_rules
from bitlathe._plan.job import Job
from bitlathe._plan.memory import MEASURED_SEQUENCES
from bitlathe.contracts import Rule, Scheme
from bitlathe.errors import ModelError, PluginError

Losses = dict[str, Mapping[Scheme, float]]


@torch.no_grad()
def allocate(job: Job, sequences: list[Batch], spill: Path) -> list[Rule]:
    budget, world = job.budget, job.world
    assert budget
    sequences = sequences[: max(MEASURED_SEQUENCES, world.size)]
    job.plugins.notice(f"Measuring each layer's sensitivity on {len(sequences)} sequences.")
    losses = _measure(job, world.share(sequences), spill)
    schemes = world.on_leader(
        lambda: job.plugins.call(
            "allocate", choices=budget.choices, losses=losses, budget=budget.size
        )
    )
    sizes = [c.sizes.get(scheme) for c, scheme in zip(budget.choices, schemes or (), strict=False)]
    if len(schemes or ()) != len(budget.choices) or None in sizes:
        raise PluginError(f"The {_allocator(job)} failed: it chose schemes that were not offered.")
    if sum(filter(None, sizes)) > budget.size:
        raise PluginError(f"The {_allocator(job)} failed: its schemes are over the budget.")
    return as_rules(job.plan, budget.choices, schemes)


def _allocator(job: Job) -> str:
    return next(str(plugin) for plugin in job.plugins.selected if plugin.kind == "allocator")


def _measure(job: Job, batches: list[Batch], spill: Path) -> Losses:
    assert job.budget
    recipe, blocks = job.plan.recipe, job.model.layout.blocks
    offered = {name: list(choice.sizes) for choice in job.budget.choices for name in choice.layers}
    with Runner(
        job.model, job.plan.device, job.memory, spill, recipe.offload_activations
    ) as runner:
        (stream,) = runner.start(batches, 1)
        snapshots, outputs = {}, {}
        for unit in blocks:
            snapshots[unit] = stream.snapshot()
            with runner.loaded(unit):
                for index in stream.waiting_at(unit):
                    with runner.using({}):
                        output = runner.call(unit, stream, index)
                    if unit == blocks[-1]:
                        outputs[index] = _kept(runner, output)
                    else:
                        stream.advance(index, output)
        generator = torch.Generator().manual_seed(recipe.seed * 100_003 + job.world.rank)
        upstream = _gradients_at_the_head(runner, stream, outputs, generator)

        losses: Losses = {}
        for unit in reversed(blocks):
            snapshot = snapshots.pop(unit)
            with (
                runner.loaded(unit),
                closing(LoadedBlock(job, runner, [snapshot], unit, recipe.seed)) as block,
            ):
                backward = _Backward(job, runner, snapshot, block, upstream)
                if schemes := {name: offered[name] for name in block.layers}:
                    losses |= job.plugins.call(
                        "measure_block",
                        block=block,
                        schemes=schemes,
                        gradients=backward.gradients,
                        calibrated=job.streams > 0,
                    )
                upstream = backward.finish()
            del block, backward
    return losses


def _gradients_at_the_head(
    runner: Runner, stream: Stream, outputs: dict[int, Any], generator: torch.Generator
) -> dict[int, Tensor]:
    if not (head := runner.layout.head):
        raise ModelError("This model has no output layer, so a budget cannot be measured.")
    gradients = {}
    with runner.loaded(head), torch.enable_grad():
        for index in list(outputs):
            output = runner.store.fetch(outputs.pop(index))
            state = hidden_state(output).detach().requires_grad_()
            stream.advance(index, state if isinstance(output, Tensor) else (state, *output[1:]))
            with runner.using({}):
                logits = runner.call(head, stream, index)
            logits = stream.advance(index, logits).logits.flatten(0, -2).float()
            # With the model's own samples as labels, squared gradients measure KL divergence.
            slopes = logits.detach().softmax(-1)
            draws = torch.rand(len(slopes), 1, generator=generator).to(slopes.device)
            labels = torch.searchsorted(slopes.cumsum(-1), draws).clamp_(max=slopes.shape[1] - 1)
            slopes.scatter_(1, labels, slopes.gather(1, labels) - 1)
            gradients[index] = _kept(runner, torch.autograd.grad(logits, state, slopes)[0])
    return gradients


class _Backward:
    """Takes the gradients of one block's outputs to its weights and its inputs."""

    def __init__(
        self,
        job: Job,
        runner: Runner,
        stream: Stream,
        block: LoadedBlock,
        upstream: dict[int, Tensor],
    ) -> None:
        self._job, self._runner, self._stream, self._block = job, runner, stream, block
        self._upstream, self._batches = upstream, stream.waiting_at(block.name)
        self._downstream: dict[int, Tensor] = {}

    def gradients(self, batch: int) -> dict[str, Tensor]:
        weights = {name: layer.weight for name, layer in self._block.layers.items()}
        found = self._run(self._batches[batch], weights) if batch < len(self._batches) else {}
        self._job.world.add_up([found])
        return {n: found[n] if n in found else torch.zeros_like(w) for n, w in weights.items()}

    def finish(self) -> dict[int, Tensor]:
        for index in self._batches:
            if index not in self._downstream:
                self._run(index, {})
        return self._upstream | self._downstream

    def _run(self, index: int, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        runner, call = self._runner, self._stream.fetch(index)
        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        state = call.tensors()[0].detach().requires_grad_()
        with torch.enable_grad(), runner.using(leaves):
            output = hidden_state(runner.compute(call.unit, call.with_state(state)))
        upstream = runner.store.fetch(self._upstream[index])
        inputs = [state, *leaves.values()]
        first, *rest = torch.autograd.grad(output, inputs, upstream, allow_unused=True)
        self._downstream[index] = _kept(runner, first)
        return {name: part for name, part in zip(leaves, rest, strict=True) if part is not None}


def _kept(runner: Runner, value: Any) -> Any:
    for tensor in tensors_in(value):
        runner.store.keep(tensor)
    return value
