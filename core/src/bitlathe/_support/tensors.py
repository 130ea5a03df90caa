"""Checks and measures of plain tensors, which need no second copy of them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from bitlathe.errors import ModelError

_PIECE_BYTES = 32 * 2**20


def is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    # The extremes carry any NaN or infinity, and need no temporary as large as the tensor.
    return bool(torch.stack(tensor.aminmax()).isfinite().all())


def require_finite(tensor: Tensor, what: str) -> None:
    if not is_finite(tensor):
        raise ModelError(f"{what} holds NaN or infinity, so the result would be broken.")


class FiniteCheck:
    """`require_finite` for many tensors, with one wait for the device in place of one each."""

    def __init__(self) -> None:
        self._ends: list[Tensor] = []
        self._names: list[str] = []

    def watch(self, tensor: Tensor, what: str) -> None:
        if tensor.numel():
            self._ends += tensor.aminmax()
            self._names.append(what)

    def require(self) -> None:
        ends, names, self._ends, self._names = self._ends, self._names, [], []
        if ends and not is_finite(pairs := torch.stack(ends).view(-1, 2).cpu()):
            for pair, what in zip(pairs, names, strict=True):
                require_finite(pair, what)


def relative_error(tensor: Tensor, original: Tensor) -> float:
    return float(torch.dist(tensor, original) / original.norm().clamp(min=1e-30))


def in_pieces(read: Callable[[str], Tensor], name: str) -> Iterator[tuple[int, Tensor]]:
    """Runs of a stored tensor's elements, and where each starts. Only one is mapped at a time."""
    whole = read(name)
    count, step = whole.numel(), _PIECE_BYTES // whole.element_size()
    for start in range(0, count, step):
        yield start, whole.reshape(-1)[start : start + step]
        if start + step < count:
            whole = read(name)
