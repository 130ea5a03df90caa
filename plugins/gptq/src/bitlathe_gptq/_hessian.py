"""H = sum of x x^T over tokens, and its single Cholesky factor."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Block, Sample, Statistics, operand, product
from bitlathe.errors import ModelError
from bitlathe_gptq._batches import Group

_MOST_DAMPING = 1000.0


class Hessian(Statistics):
    """Only the lower triangle is computed, in bands of rows."""

    def __init__(self, group: Group) -> None:
        weight = group[0].weight
        self.totals = {
            "hessian": weight.new_zeros(weight.shape[1], weight.shape[1]),
            "tokens": torch.tensor(0),
        }

    def add(self, sample: Sample) -> None:
        self.add_columns(self.columns(sample.inputs, sample), len(sample.inputs))

    def add_columns(self, columns: Tensor, tokens: int) -> None:
        for start, stop in _bands(len(columns)):
            product(columns[start:stop], columns[:stop], self.totals["hessian"][start:stop, :stop])
        self.totals["tokens"] += tokens

    @staticmethod
    def columns(rows: Tensor, sample: Sample) -> Tensor:
        """[tokens, n] as [n, tokens], each token weighted as its router weighs it."""
        weights = sample.token_weights
        return operand((rows if weights is None else rows * weights[:, None]).T)


@dataclass(frozen=True)
class Factor:
    """For a batch of Hessians: H[order][:, order] + damping = lower @ lower^T.

    Columns are visited from the last in `order` to the first. That way round, the factor itself
    says how each error moves the columns still to come, and no inverse is needed.
    """

    order: Tensor
    lower: Tensor
    damping: Tensor
    """[batch, columns]: what was added to each diagonal, in the columns' own order."""

    def arrange(self, matrices: Tensor) -> Tensor:
        """[batch, rows, columns] as [batch, columns in `order`, rows]."""
        arranged = matrices.new_empty(len(matrices), matrices.shape[2], matrices.shape[1])
        for matrix, order, out in zip(matrices, self.order, arranged, strict=True):
            out[order.argsort()] = matrix.T
        return arranged

    def restore(self, arranged: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        matrices = arranged.new_empty(len(arranged), arranged.shape[2], arranged.shape[1])
        for matrix, order, out in zip(arranged, self.order, matrices, strict=True):
            out.copy_(matrix[order.argsort()].T)
        return matrices

    def divide(self, matrices: Tensor) -> Tensor:
        """`matrices` [batch, rows, columns] times the inverse of the damped Hessians."""
        half = torch.linalg.solve_triangular(self.lower, self.arrange(matrices), upper=False)
        return self.restore(torch.linalg.solve_triangular(self.lower.mT, half, upper=True))


def factorize(
    block: Block, hessians: Mapping[Group, Hessian], damp: float, reorder: bool, skew: float = 0
) -> Factor:
    """Damp and factor the Hessians, which are used up. `reorder` visits large inputs first.

    The damping is shared among the columns as the diagonal to the power of `skew`.
    """

    def one(group: Group) -> tuple[Tensor, Tensor, Tensor]:
        totals, name = hessians[group].totals, group[0].name
        hessian, tokens = totals.pop("hessian"), int(totals["tokens"])
        order = torch.arange(len(hessian), device=hessian.device)
        if reorder:
            order = hessian.diagonal().argsort(descending=True, stable=True)
        order = order.flip(0)
        hessian = _permuted(hessian, order)
        # With fewer tokens than columns, most directions are unseen, not unimportant.
        least = 1 - tokens / len(hessian)
        if tokens and least > damp:
            block.note("fewer calibration tokens than columns, so damping was raised", name)
        lower, damping = _damped_factor(block, name, hessian, max(damp, least), skew)
        return order, lower, damping[order.argsort()]

    if len(hessians) == 1:  # waiting for another process's factor would save nothing
        return Factor(*(part[None] for part in one(next(iter(hessians)))))
    return Factor(*map(torch.stack, zip(*block.map(one, list(hessians)), strict=True)))


def _permuted(triangle: Tensor, order: Tensor) -> Tensor:
    for start, stop in _bands(len(triangle)):
        triangle[:start, start:stop] = triangle[start:stop, :start].T
    result = torch.empty_like(triangle)
    for start, stop in _bands(len(triangle)):
        torch.index_select(triangle[order[start:stop]], 1, order, out=result[start:stop])
    return result


def _damped_factor(
    block: Block, name: str, hessian: Tensor, asked: float, skew: float
) -> tuple[Tensor, Tensor]:
    diagonal = hessian.diagonal().clone()
    mean = float(diagonal.mean()) or 1.0
    # A column that calibration left at zero is coupled to no other, so it is simply rounded.
    floor = (diagonal == 0) * (0.01 * mean)
    shares, damp = (diagonal + floor) ** skew, asked
    while damp < _MOST_DAMPING:
        damping = floor + damp * mean * (shares / shares.mean())
        hessian.diagonal().copy_(diagonal + damping)
        lower, failed = torch.linalg.cholesky_ex(hessian)
        # Rounding can let a singular matrix through, with pivots that are pure noise.
        if not failed and bool((lower.diagonal().square() > 1e-5 * hessian.diagonal()).all()):
            if damp != asked:
                block.note(f"the Hessian was singular, so damping was raised to {damp:g}", name)
            return lower, damping
        damp = max(10 * damp, 0.001)
    raise ModelError(f"The calibration inputs of {name} are too large to sum in float32.")


def _bands(size: int) -> list[tuple[int, int]]:
    height = 32 * max(4, min(size // 256, 32))
    # A low band is slow to multiply, so the remainder goes where the triangle is narrow.
    return [(max(stop - height, 0), stop) for stop in range(size, 0, -height)]
