"""Load one block of a skeleton at a time, and run it with any weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from bitlathe._data.batches import Batch
from bitlathe._engine.device import precision, to_device
from bitlathe._engine.stacks import stacked_linear
from bitlathe._engine.store import Store
from bitlathe._engine.stream import Call, Stream, suspend
from bitlathe._engine.world import Machine
from bitlathe._model.activations import NO_ROUNDING, Rounding
from bitlathe._model.model import Model, assign
from bitlathe._support.heap import Heap
from bitlathe.contracts import LayerCall, LayerSpec, Slot, hadamard
from bitlathe.contracts._forks import watch_for_forks
from bitlathe.contracts._panels import most_at_once
from bitlathe.contracts._products import bfloat16_linear, linear

Listener = Callable[[Sequence[LayerCall], list[list[Tensor]] | None], None]
"""Hears layer calls twice: before they are computed, and again with their outputs."""
ReadUnit = Callable[[str | None], Mapping[str, Tensor]]
"""Gives the parameters of a block, of the head, or for None of the rest."""


class Runner(ExitStack):
    """While it is open, the skeleton's blocks and layers report to it."""

    def __init__(self, model: Model, machine: Machine, read: ReadUnit | None) -> None:
        super().__init__()
        self.model, self.layout, self.device = model, model.layout, machine.world.device
        self._read = read or (model.read_unit if self.device.type == "cpu" else self._read_to_send)
        # Another reader may talk to other processes, which a second thread must not.
        self._reads_ahead = read is None and self.device.type != "cpu"
        watch_for_forks()
        self.store = Store(self.device, machine.device_room, machine.memory, machine.spill)
        self.parameters: dict[str, Tensor] = {}
        """Those of the loaded block."""
        self._tensors: Mapping[str, Tensor] = {}
        self._listener: Listener | None = None
        self._rounding = NO_ROUNDING
        self._usual_linear = bfloat16_linear if machine.cpu_bfloat16 else linear
        self._linear = self._usual_linear
        self._mixed = False if machine.exact else None
        self._rotations = {(each.layer, each.side): each.size for each in self.layout.rotations}
        self._rotated: tuple[Tensor, int, Tensor] | None = None
        self._forwards: dict[str, Callable[..., Any]] = {}
        self._heap = Heap()
        self.callback(self._heap.release)
        self._reader = self.enter_context(ThreadPoolExecutor(1))
        self._prefetched: dict[str, Future[Mapping[str, Tensor]]] = {}

        model.layer_runner = self._run_layers
        self.callback(setattr, model, "layer_runner", None)
        for name, spec in self.layout.layers.items():
            if (spec.block or name == self.layout.head) and not spec.is_expert:
                self._intercept(name, partial(self._run_layer, name))
        for unit in filter(None, [*self.layout.blocks, self.layout.head]):
            self._intercept(unit, partial(suspend, unit))

    def start(self, batches: list[Batch], count: int) -> list[Stream]:
        """Run `count` streams up to the first block, then free what only that part needs."""
        skeleton, first = self.model.skeleton, self.layout.blocks[0]
        modules = list(skeleton.named_modules())
        towers = tuple(
            f"{name}."
            for name, module in modules
            if isinstance(module, PreTrainedModel) and name and not first.startswith(f"{name}.")
        )
        tables = tuple(f"{name}." for name, module in modules if isinstance(module, nn.Embedding))
        buffers = skeleton.named_buffers(remove_duplicate=False)
        assign(skeleton, {name: b.to(self.device) for name, b in buffers if not b.is_meta})
        empty = assign(skeleton, self._on_device(self._read(None)))
        self.callback(assign, skeleton, empty)  # a run that fails here may start again
        streams = [
            Stream(skeleton, batches, self.store, self.device, self._mixed) for _ in range(count)
        ]
        for stream in streams:
            self.callback(stream.close)
            stream.start()
        if not self.layout.task:  # which may have a second stack, with tables of its own
            assign(skeleton, {n: t for n, t in empty.items() if n.startswith(towers + tables)})
        return streams

    @contextmanager
    def loaded(self, unit: str, upcoming: str | None = None) -> Iterator[None]:
        """Hold a block's weights on the device. On a GPU, the next block is read meanwhile."""
        if unit == self.layout.head:
            self._heap.release()
        self._heap.release_if_grown()
        early = self._prefetched.pop(unit, None)
        with self.holding(early.result() if early else self._read(unit)):
            del early
            if upcoming and self._reads_ahead:
                self._prefetched[upcoming] = self._reader.submit(self._read, upcoming)
            yield

    @contextmanager
    def holding(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        """Put these in the skeleton. Those of the head may be any of its rows."""
        outer, parameters = self.parameters, self._on_device(parameters)
        self.parameters = parameters
        empty = assign(self.model.skeleton, parameters)
        try:
            yield
        finally:
            assign(self.model.skeleton, empty)
            self.parameters = outer

    def tensor(self, slot: Slot) -> Tensor:
        owner, _, leaf = slot.parameter.rpartition(".")
        return slot.view(getattr(self.model.skeleton.get_submodule(owner), leaf))

    def call(self, unit: str, stream: Stream, index: int) -> Any:
        """Run the loaded block on one waiting batch. Use it within `using`."""
        return self.compute(unit, stream.fetch(index))

    def compute(self, unit: str, call: Call) -> Any:
        args, kwargs = call.args, call.kwargs
        if unit in self.layout.layers:
            return self._run_layer(unit, *args)
        return self._forwards[unit](*args, **kwargs)

    @contextmanager
    def using(
        self,
        tensors: Mapping[str, Tensor],
        listener: Listener | None = None,
        mixed_precision: bool | None = None,
        rounding: Rounding = NO_ROUNDING,
    ) -> Iterator[None]:
        """Compute with `tensors` in place of the layers' weights and parameters of those names."""
        parameters = {name: t for name, t in tensors.items() if name not in self.layout.layers}
        self._tensors, self._listener, self._rounding = tensors, listener, rounding
        if mixed_precision is None:
            mixed_precision = self._mixed
        self._linear = self._usual_linear if mixed_precision is None else linear
        originals = assign(self.model.skeleton, parameters)
        try:
            with (
                precision(self.device, mixed_precision),
                rounding.intercept_caches(self.model.skeleton),
            ):
                yield
        finally:
            assign(self.model.skeleton, originals)
            self._tensors, self._listener, self._rounding = {}, None, NO_ROUNDING
            self._rotated = None

    def _intercept(self, name: str, replacement: Callable[..., Any]) -> None:
        module = self.model.skeleton.get_submodule(name)
        self._forwards.setdefault(name, module.forward)
        module.forward = replacement
        self.callback(vars(module).pop, "forward", None)

    def _on_device(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: to_device(tensor, self.device) for name, tensor in tensors.items()}

    def _read_to_send(self, unit: str | None) -> dict[str, Tensor]:
        tensors = self.model.read_compact(unit)
        # From pinned memory, a copy runs beside the card's work. The tables would pin too much.
        if self.device.type == "cuda" and unit in self.layout.blocks:
            return {name: tensor.pin_memory() for name, tensor in tensors.items()}
        return tensors

    def _run_layer(self, name: str, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        if size := self._rotations.get((name, "input")):
            # Layers that read one tensor must go on doing so, or the trace would part them.
            if self._rotated is None or self._rotated[0] is not inputs or self._rotated[1] != size:
                self._rotated = inputs, size, hadamard(inputs, size)
            inputs = self._rotated[2]
        output = self._run_layers([LayerCall((name,), inputs)], *args, **kwargs)[0][0]
        size = self._rotations.get((name, "output"))
        return hadamard(output, size) if size else output

    def _run_layers(self, calls: Sequence[LayerCall], *args: Any, **kwargs: Any) -> list[list[Any]]:
        if not self._rounding.inputs:
            return self._run_calls(calls, args, kwargs)
        # Each layer rounds for itself. Listeners hear the rounded inputs, so algorithms see them.
        singles = [replace(call, layers=(name,)) for call in calls for name in call.layers]
        inputs = {call.layers[0]: call.inputs for call in singles}
        rounded = self._rounding.of_all_inputs(inputs, together=self._stack_size(singles) > 1)
        singles = [replace(call, inputs=own) for call, own in zip(singles, rounded, strict=True)]
        outputs = iter(self._run_calls(singles, args, kwargs))
        return [[next(outputs)[0] for _ in call.layers] for call in calls]

    def _run_calls(self, calls: Sequence[LayerCall], args: Any, kwargs: Any) -> list[list[Any]]:
        if self._listener:
            self._listener(calls, None)  # may suspend this pass, and return with other weights
        if (most := self._stack_size(calls)) > 1:
            outputs = self._apply_stacked(calls, most)
        else:
            outputs = [
                [self._apply(n, call.inputs, args, kwargs) for n in call.layers] for call in calls
            ]
        if self._listener:
            self._listener(calls, outputs)
        return outputs

    def _stack_size(self, calls: Sequence[LayerCall]) -> int:
        """How many of these calls one product should serve."""
        if len(calls) < 2:
            return 1
        specs = [[self.layout.layers[name] for name in call.layers] for call in calls]
        most = most_at_once(specs[0][0], self.device, sum(spec.size for spec in specs[0]))
        forms = {tuple((spec.shape, spec.kind) for spec in own) for own in specs}
        has_bias = {bool(spec.bias) for own in specs for spec in own}
        are_alike = len(forms) == len(has_bias) == 1 and specs[0][0].kind == "Linear"
        return most if are_alike and all(call.inputs.ndim == 2 for call in calls) else 1

    def _apply_stacked(self, calls: Sequence[LayerCall], most: int) -> list[list[Tensor]]:
        specs = [[self.layout.layers[name] for name in call.layers] for call in calls]
        weights = [[self._weight(spec) for spec in own] for own in specs]
        biases = [[self.tensor(spec.bias) for spec in own if spec.bias] for own in specs]
        inputs = [call.inputs for call in calls]
        return stacked_linear(inputs, weights, biases if biases[0] else None, most)

    def _weight(self, spec: LayerSpec) -> Tensor:
        return self._tensors[spec.name] if spec.name in self._tensors else self.tensor(spec.weight)

    def _apply(self, name: str, inputs: Tensor, args: Any, kwargs: Any) -> Any:
        spec, weight = self.layout.layers[name], self._tensors.get(name)
        if spec.kind in ("Linear", "Conv1D"):
            bias = self.tensor(spec.bias) if spec.bias else None
            return self._linear(inputs, self._weight(spec), bias)
        # A router or a subclass does more than multiply, so its own forward must run.
        changed = {} if weight is None else {spec.weight.parameter: spec.weight.view(weight)}
        original = assign(self.model.skeleton, changed)
        try:
            return self._forwards[name](inputs, *args, **kwargs)
        finally:
            assign(self.model.skeleton, original)
