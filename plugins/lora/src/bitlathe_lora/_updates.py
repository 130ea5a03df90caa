"""What fine-tuning does to a weight. Each takes it in float32, and returns a new one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Update = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class LowRank:
    """W + scaling * B A, for one matrix [out, in] or a stack of them."""

    a: Tensor
    b: Tensor
    scaling: float
    magnitudes: Tensor | None = None
    """DoRA learns each row's length apart from its direction."""
    is_transposed: bool = False
    """Whether the weight is stored as [in, out]."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight as it is stored."""
        *stack, outputs, _ = self.b.shape
        inputs = self.a.shape[-1]
        return (*stack, inputs, outputs) if self.is_transposed else (*stack, outputs, inputs)

    def __call__(self, weight: Tensor) -> Tensor:
        merged = self.b.float() @ self.a.float() * self.scaling
        merged += weight.mT if self.is_transposed else weight
        if self.magnitudes is not None:
            merged *= (self.magnitudes.float().flatten() / merged.norm(dim=1))[:, None]
        return merged.mT if self.is_transposed else merged


@dataclass(frozen=True, eq=False)
class TokenRows:
    """Trained rows, which take the place of some tokens' own."""

    tokens: Sequence[int]
    rows: Tensor

    def __call__(self, weight: Tensor) -> Tensor:
        return weight.index_copy(0, torch.tensor(self.tokens), self.rows.float())


def in_turn(updates: Sequence[Update]) -> Update | None:
    """A single one stays itself, so that tied weights can be seen to share it."""
    if len(updates) <= 1:
        return next(iter(updates), None)

    def update(weight: Tensor) -> Tensor:
        for each in updates:
            weight = each(weight)
        return weight

    return update


def are_alike(table: Update, head: Update) -> bool:
    """Whether the updates of the embeddings and of the output layer come to the same."""
    if isinstance(table, TokenRows) and isinstance(head, TokenRows):
        return table.tokens == head.tokens and table.rows.equal(head.rows)
    if isinstance(table, LowRank) and isinstance(head, LowRank):
        is_plain = table.magnitudes is None and head.magnitudes is None
        is_mirrored = table.a.T.equal(head.b) and table.b.T.equal(head.a)
        return is_plain and is_mirrored and table.scaling == head.scaling
    return False
