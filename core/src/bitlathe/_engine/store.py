"""Keep activations on the device, then in RAM, then on disk, as the budgets allow."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakTensorKeyDictionary


@dataclass
class Budget:
    free: int

    def take(self, size: int) -> bool:
        fits = size <= self.free
        self.free -= size * fits
        return fits

    def give(self, size: int) -> None:
        self.free += size


class Store:
    """Suspended forward passes hold their own tensors, so a moved tensor is left empty in place."""

    def __init__(self, device: torch.device, on_device: int, in_ram: int, folder: Path) -> None:
        self._device, self._folder = device, folder
        self._ram = Budget(in_ram)
        self.working = self._ram if device.type == "cpu" else Budget(on_device)
        """The budget for tensors that stay where they are computed."""
        self._places: Any = WeakTensorKeyDictionary()
        self._numbers = itertools.count()

    def keep(self, tensor: Tensor) -> None:
        """Take charge of `tensor` for as long as it lives. From now on, read it by `fetch`."""
        if tensor in self._places or tensor.requires_grad:  # a graph must stay whole
            return
        size = tensor.nbytes
        place: Tensor | Path | None = None
        if self.working.take(size):
            weakref.finalize(tensor, self.working.give, size)
        elif self.working is not self._ram and self._ram.take(size):
            weakref.finalize(tensor, self._ram.give, size)
            place = tensor.detach().cpu()
        else:
            self._folder.mkdir(exist_ok=True)
            path = self._folder / f"{next(self._numbers)}.pt"
            weakref.finalize(tensor, path.unlink, missing_ok=True)
            with path.open("wb") as file:
                torch.save(tensor.detach().to("cpu", copy=True), file)
            place = path
        self._places[tensor] = place
        self._empty_out(tensor)

    def keep_all(self, value: Any) -> Any:
        for tensor in tensors_in(value):
            self.keep(tensor)
        return value

    def share(self, tensor: Tensor, twin: Any) -> bool:
        """Let `tensor` use the memory of `twin` if they are equal, as batches' masks often are."""
        if tensor in self._places or not isinstance(twin, Tensor) or twin.dtype != tensor.dtype:
            return False
        if self._places.get(twin) is not None or not torch.equal(tensor, twin):
            return False
        tensor.data = twin.data
        self._places[tensor] = None
        return True

    def fetch(self, value: Any) -> Any:
        """`value` with each moved tensor in it replaced by a loaded copy."""
        if all(self._places.get(leaf) is None for leaf in tensors_in(value)):
            return value
        return tree_map_only(Tensor, self._load, value, is_leaf=_is_opaque)

    @contextmanager
    def restored(self, tensors: Iterable[Tensor]) -> Iterator[None]:
        """Fill moved tensors in again, for the code that holds them."""
        moved = [tensor for tensor in tensors if self._places.get(tensor) is not None]
        for tensor in moved:
            tensor.data = self._load(tensor)
        yield
        for tensor in moved:
            self._empty_out(tensor)

    def _empty_out(self, tensor: Tensor) -> None:
        if self._places[tensor] is not None:
            tensor.data = tensor.new_empty(0)

    def _load(self, tensor: Tensor) -> Tensor:
        place = self._places.get(tensor)
        if place is None:
            return tensor
        loaded: Tensor = torch.load(place, weights_only=True) if isinstance(place, Path) else place
        return loaded.to(self._device)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value, _is_opaque) if isinstance(leaf, Tensor)]


def _is_opaque(value: Any) -> bool:
    # Blocks may pass state to each other by writing into a dict, which must not be copied.
    return isinstance(value, dict)
