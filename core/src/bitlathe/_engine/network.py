"""Every walk over a model's blocks, forward and backward, with one block in memory at a time."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from bitlathe._data.batches import Batch
from bitlathe._engine.runner import Listener, ReadUnit, Runner
from bitlathe._engine.stream import Bridge, Stream, hidden_state
from bitlathe._engine.world import Machine, World
from bitlathe._model.activations import NO_ROUNDING, Rounding
from bitlathe._model.model import Model
from bitlathe.contracts import LayerCall
from bitlathe.errors import ModelError

Item = TypeVar("Item")
Loss = Callable[[int, Tensor], Tensor]
"""Takes a batch's number and its logits, and gives a scalar."""


@dataclass(frozen=True)
class Visit:
    """A loaded block, and the streams whose batches wait at it."""

    name: str
    runner: Runner
    streams: Sequence[Stream]
    world: World
    rounding: Rounding = NO_ROUNDING
    """What happens to the first stream's activations."""


class Network:
    """A model and this process's batches. Walks share a skeleton, so a new one ends the last."""

    def __init__(self, model: Model, batches: list[Batch], machine: Machine) -> None:
        self.model, self.batches, self.world = model, batches, machine.world
        self._machine = machine
        self._walk: Generator[Any, None, None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end_walk()

    def visit(
        self, blocks: Sequence[str], streams: int, tables: Sequence[str] = ()
    ) -> Iterator[Visit]:
        """Load each block in turn. The caller takes the batches through it.

        Tables follow, and are too large to be loaded whole.
        """
        return self._begin(self._visit(blocks, streams, None, tables))

    def forward(
        self,
        read: ReadUnit | None = None,
        rounding: Rounding = NO_ROUNDING,
        watch: Callable[[str, Tensor], None] | None = None,
    ) -> Iterator[Tensor]:
        """Each batch's logits, or for a model without any its last states.

        `read` replaces the parameters, and `watch` sees the blocks' outputs.
        """
        return self._begin(self._forward(read, rounding, watch))

    def backward(
        self, loss: Loss, read: ReadUnit | None = None, rounding: Rounding = NO_ROUNDING
    ) -> Iterator["Gradients"]:
        """Run the batches to the end, then load each block again, from the last to the first."""
        return self._begin(self._backward(loss, read, rounding))

    def _begin(self, walk: Generator[Item, None, None]) -> Iterator[Item]:
        self._end_walk()
        self._walk = walk
        return walk

    def _end_walk(self) -> None:
        if self._walk:
            self._walk.close()

    def _runner(self, read: ReadUnit | None) -> Runner:
        return Runner(self.model, self._machine, read)

    @torch.no_grad()
    def _visit(
        self, units: Sequence[str], count: int, read: ReadUnit | None, tables: Sequence[str] = ()
    ) -> Generator[Visit, None, None]:
        with self._runner(read) as runner:
            streams = runner.start(self.batches, count) if count else []
            yield from self._load_each(units, runner, streams)
            yield from (Visit(name, runner, streams, self.world) for name in tables)

    def _load_each(
        self, units: Sequence[str], runner: Runner, streams: Sequence[Stream]
    ) -> Generator[Visit, None, None]:
        for unit, upcoming in zip_longest(units, units[1:]):
            with runner.loaded(unit, upcoming):
                yield Visit(unit, runner, streams, self.world)

    @torch.no_grad()
    def _forward(
        self, read: ReadUnit | None, rounding: Rounding, watch: Callable[[str, Tensor], None] | None
    ) -> Generator[Tensor, None, None]:
        layout = self.model.layout
        units = [*layout.blocks, *filter(None, [layout.head])]
        with closing(self._visit(units, 1, read)) as visits:
            for visit in visits:
                for index, output in _outputs(replace(visit, rounding=rounding)):
                    if watch and visit.name != layout.head:
                        watch(visit.name, hidden_state(output))
                    output = visit.streams[0].advance(index, output)
                    if output is not None:
                        yield output.get("logits", output[0]).float()
                    del output

    @torch.no_grad()
    def _backward(
        self, loss: Loss, read: ReadUnit | None, rounding: Rounding
    ) -> Generator["Gradients", None, None]:
        blocks, head = self.model.layout.blocks, self.model.layout.head
        if not head:
            raise ModelError("This model has no output layer, so it has no loss to go back from.")
        with self._runner(read) as runner:
            (stream,) = runner.start(self.batches, 1)
            inputs: dict[str, Stream] = {}
            bridges: dict[tuple[str, int], Bridge | None] = {}
            last_outputs: dict[int, Any] = {}
            for visit in self._load_each(blocks, runner, [stream]):
                inputs[visit.name] = stream.snapshot()
                for index, output in _outputs(replace(visit, rounding=rounding)):
                    if visit.name == blocks[-1]:
                        # The final norm's graph is built later, for one batch at a time.
                        last_outputs[index] = runner.store.keep_all(output)
                    else:
                        bridges[visit.name, index] = stream.advance_with_graph(index, output)

            upstream = {}
            with runner.loaded(head):
                visit = Visit(head, runner, [stream], self.world, rounding)
                for index in list(last_outputs):
                    output = runner.store.fetch(last_outputs.pop(index))
                    gradient = _through_head(visit, index, output, loss)
                    upstream[index] = runner.store.keep_all(gradient)

            for unit in reversed(blocks):
                for index, gradient in upstream.items():
                    if bridge := bridges.pop((unit, index), None):
                        gradient = bridge.back(runner.store.fetch(gradient))
                        upstream[index] = runner.store.keep_all(gradient)
                with runner.loaded(unit):
                    visit = Visit(unit, runner, [inputs.pop(unit)], self.world, rounding)
                    gradients = Gradients(visit, upstream)
                    yield gradients
                    upstream = gradients.of_inputs()
                    del gradients, visit


class Gradients:
    """Takes the gradients of one block's outputs to its weights and its inputs."""

    def __init__(self, visit: Visit, upstream: dict[int, Tensor]) -> None:
        self.visit, self._upstream = visit, upstream
        self._batches = visit.streams[0].waiting_at(visit.name)
        self._downstream: dict[int, Tensor] = {}

    def of_weights(self, weights: Mapping[str, Tensor], batch: int) -> dict[str, Tensor]:
        """By layer, summed over the processes."""
        found = self._run(self._batches[batch], weights) if batch < len(self._batches) else {}
        self.visit.world.add_up([found])
        unreached = {
            name: torch.zeros_like(weights[name]) for name in weights.keys() - found.keys()
        }
        return {name: found[name] if name in found else unreached[name] for name in weights}

    def of_own_batches(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By layer or vector, summed over this process's batches, for those that they reach."""
        totals: dict[str, Tensor] = {}
        for index in self._batches:
            for name, gradient in self._run(index, tensors).items():
                totals[name] = totals[name] + gradient if name in totals else gradient
        return totals

    def hear_outputs(self, layers: Collection[str], hear: Callable[[str, Tensor], None]) -> None:
        """Pass `hear` the gradient in these layers' outputs, for each of this process's batches."""

        def listen(calls: Sequence[LayerCall], outputs: list[list[Tensor]] | None) -> None:
            for call, own in zip(calls, outputs or (), strict=False):
                for name, output in zip(call.layers, own, strict=True):
                    if name in layers and isinstance(output, Tensor) and output.requires_grad:
                        output.register_hook(partial(hear, name))

        for index in self._batches:
            self._run(index, {}, listen)

    def of_inputs(self) -> dict[int, Tensor]:
        for index in self._batches:
            if index not in self._downstream:
                self._run(index, {})
        return self._upstream | self._downstream

    def _run(
        self, index: int, weights: Mapping[str, Tensor], listener: Listener | None = None
    ) -> dict[str, Tensor]:
        runner, call = self.visit.runner, self.visit.streams[0].fetch(index)
        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        state = call.tensors()[0].detach().requires_grad_()
        with torch.enable_grad(), runner.using(leaves, listener, rounding=self.visit.rounding):
            output = hidden_state(runner.compute(call.unit, call.with_state(state)))
        upstream = runner.store.fetch(self._upstream[index])
        inputs = [state, *leaves.values()]
        first, *rest = torch.autograd.grad(output, inputs, upstream, allow_unused=True)
        self._downstream[index] = runner.store.keep_all(first)
        return {name: part for name, part in zip(leaves, rest, strict=True) if part is not None}


def _outputs(visit: Visit) -> Iterator[tuple[int, Any]]:
    """What the block, as it is loaded, gives for each batch that waits at it."""
    runner, stream = visit.runner, visit.streams[0]

    def output(index: int) -> Any:
        with runner.using({}, rounding=visit.rounding):
            return runner.call(visit.name, stream, index)

    return ((index, output(index)) for index in stream.waiting_at(visit.name))


@torch.enable_grad()
def _through_head(visit: Visit, index: int, output: Any, loss: Loss) -> Tensor:
    """The loss's gradient in the last block's output."""
    runner, stream = visit.runner, visit.streams[0]
    state = hidden_state(output).detach().requires_grad_()
    stream.advance(index, state if isinstance(output, Tensor) else (state, *output[1:]))
    with runner.using({}, rounding=visit.rounding):
        logits = runner.call(visit.name, stream, index)
    logits = stream.advance(index, logits).logits.float()
    # This also fills `grad` of any parameter after the blocks that asks for it.
    loss(index, logits).backward()
    assert state.grad is not None
    return state.grad
