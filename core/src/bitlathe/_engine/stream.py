"""The model's own forward pass, run for every batch and suspended before each block.

Each block thus gets exactly the arguments that the model would give it, whatever code runs
before or between blocks.
"""

import copy
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from bitlathe._data.batches import Batch, count_tokens
from bitlathe._engine.device import precision
from bitlathe._engine.store import Store, tensors_in
from bitlathe._model.skeleton import quiet_transformers


@dataclass(frozen=True)
class Call:
    """A block call that is waiting for its result."""

    unit: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        return tensors_in([self.args, list(self.kwargs.values())])

    def with_state(self, state: Tensor) -> "Call":
        """The same call on another hidden state, which is the first of its tensors."""
        old = self.tensors()[0]
        args = tuple(state if value is old else value for value in self.args)
        return Call(self.unit, args, {k: state if v is old else v for k, v in self.kwargs.items()})


@dataclass(frozen=True)
class Bridge:
    """The graph of the code that a model runs between two blocks."""

    output: Tensor
    next_input: Tensor

    def back(self, gradient: Tensor) -> Tensor:
        return torch.autograd.grad(self.next_input, self.output, gradient)[0]


def hidden_state(output: Any) -> Tensor:
    state: Tensor = output if isinstance(output, Tensor) else output[0]
    return state


def suspend(unit: str, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a block's forward."""
    return getcurrent().parent.switch(Call(unit, args, kwargs))


class Stream:
    def __init__(
        self, model: Any, batches: list[Batch], store: Store, device: Any, mixed: bool | None
    ) -> None:
        self._store, self._device, self._mixed = store, device, mixed
        self._passes: list[greenlet] = []
        self._calls: list[Call | None] = [None] * len(batches)
        self._held: list[list[weakref.ref[Tensor]]] = [[] for _ in batches]
        self._model, self._batches = model, batches

    def start(self) -> None:
        embedded: list[Tensor] = []
        embeddings = self._model.get_input_embeddings()
        hook = embeddings.register_forward_hook(lambda _, __, output: embedded.append(output))
        with hook, quiet_transformers():
            for index, batch in enumerate(self._batches):
                inputs = {name: tensor.to(self._device) for name, tensor in batch.items()}
                self._passes.append(greenlet(partial(self._model, **inputs, use_cache=False)))
                self._resume(index, (), embedded)
                embedded.clear()

    def waiting_at(self, unit: str) -> list[int]:
        return [index for index, call in enumerate(self._calls) if call and call.unit == unit]

    def tokens(self, index: int) -> int:
        return count_tokens([self._batches[index]])

    def length(self, index: int) -> int:
        batch = self._batches[index]
        return max((t.shape[-1] for n, t in batch.items() if n.endswith("input_ids")), default=0)

    def fetch(self, index: int) -> Call:
        call = self._calls[index]
        assert call is not None
        fetch = self._store.fetch
        return Call(call.unit, fetch(call.args), {k: fetch(v) for k, v in call.kwargs.items()})

    def snapshot(self) -> "Stream":
        """The calls that are waiting now, to run again later. It cannot advance."""
        calls = []
        for call in self._calls:
            if call:
                state = self._store.fetch(call.tensors()[0]).clone()
                self._store.keep(state)
                call = call.with_state(state)
            calls.append(call)
        return self.with_calls(calls)

    def with_calls(self, calls: Sequence[Call | None]) -> "Stream":
        """The same batches, waiting at these calls. It cannot advance."""
        frozen = copy.copy(self)
        frozen._passes, frozen._calls = [], list(calls)
        return frozen

    def advance(self, index: int, output: Any) -> Any:
        """Give a batch its block's output. Returns the model's output if that ends the pass."""
        return self._resume(index, (output,), [])

    def advance_with_graph(self, index: int, output: Any) -> Bridge | None:
        """`advance` to the next block or the head. None if that gets the output as it is."""
        leaf = hidden_state(output).detach().requires_grad_()
        with torch.enable_grad():
            sent = leaf.clone()  # which the model may change in place
            unchanged = sent.grad_fn
            self.advance(index, sent if isinstance(output, Tensor) else (sent, *output[1:]))
        call = self._calls[index]
        assert call is not None
        received = call.tensors()[0]
        if received.grad_fn is not unchanged:
            return Bridge(leaf, received)
        self._store.keep(received.detach_())
        return None

    def close(self) -> None:
        for suspended in self._passes:
            suspended.throw()
        self._calls.clear()

    def _resume(self, index: int, sent: tuple[Any, ...], also_held: list[Tensor]) -> Any:
        held = [tensor for ref in self._held[index] if (tensor := ref()) is not None]
        self._calls[index] = None
        with self._store.restored(held), precision(self._device, self._mixed):
            reply = self._passes[index].switch(*sent)
        if not isinstance(reply, Call):
            return reply
        self._held[index] = [weakref.ref(tensor) for tensor in held]
        del held  # so that the last block's input is freed before the next one is counted
        self._calls[index] = reply
        first = self._calls[0] if index else None
        twins = first.tensors() if first else []
        for position, tensor in enumerate([*reply.tensors(), *also_held]):
            is_state = position == 0 or position >= len(twins)
            if is_state or not self._store.share(tensor, twins[position]):
                self._store.keep(tensor)
            if not any(ref() is tensor for ref in self._held[index]):
                self._held[index].append(weakref.ref(tensor))
        return None
