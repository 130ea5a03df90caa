"""H = sum of x x^T over tokens, and its single Cholesky factor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress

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

    @classmethod
    def stacked_sums(cls, sample: Sample, tokens: Tensor) -> dict[str, Tensor]:
        columns = cls.columns(sample.inputs, sample)
        return {"hessian": product(columns, columns), "tokens": tokens}

    def add_columns(self, columns: Tensor, tokens: int) -> None:
        for start, stop in _bands(len(columns)):
            product(columns[start:stop], columns[:stop], self.totals["hessian"][start:stop, :stop])
        self.totals["tokens"] += tokens

    @staticmethod
    def columns(rows: Tensor, sample: Sample) -> Tensor:
        """[tokens, n] as [n, tokens], each token weighted as its router weighs it."""
        weights = sample.token_weights
        return operand((rows if weights is None else rows * weights[..., None]).mT)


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
        return matrices.mT.gather(1, self.order[..., None].expand_as(matrices.mT))

    def restore(self, arranged: Tensor) -> Tensor:
        """The inverse of `arrange`."""
        return take_columns(arranged.mT, self.order.argsort(1))

    def divide(self, matrices: Tensor) -> Tensor:
        """`matrices` [batch, rows, columns] times the inverse of the damped Hessians."""
        # From the right, so that nothing is transposed.
        result = take_columns(matrices, self.order)
        result = torch.linalg.solve_triangular(self.lower.mT, result, upper=True, left=False)
        result = torch.linalg.solve_triangular(self.lower, result, upper=False, left=False)
        return take_columns(result, self.order.argsort(1))


def take_columns(matrices: Tensor, order: Tensor) -> Tensor:
    """Each of a batch of matrices, with its columns in its own order."""
    return matrices.gather(2, order[:, None].expand_as(matrices))


def factorize(
    block: Block, hessians: Mapping[Group, Hessian], damp: float, reorder: bool, skew: float = 0
) -> Factor:
    """Damp and factor the Hessians, which are used up. `reorder` visits large inputs first.

    The damping is shared among the columns as the diagonal to the power of `skew`.
    """

    def some(groups: Sequence[Group]) -> tuple[Tensor, Tensor, Tensor]:
        stack = _stacked([hessians[group].totals.pop("hessian") for group in groups])
        size = stack.shape[1]
        order = torch.arange(size, device=stack.device).expand(len(stack), size)
        if reorder:
            order = _diagonals(stack).argsort(dim=1, descending=True, stable=True)
        order = order.flip(1)
        stack = _permuted(stack, order)
        damps = {}
        for group in groups:
            name, tokens = group[0].name, int(hessians[group].totals["tokens"])
            # With fewer tokens than columns, most directions are unseen, not unimportant.
            damps[name] = max(damp, 1 - tokens / size)
            if tokens and damps[name] > damp:
                block.note("fewer calibration tokens than columns, so damping was raised", name)
        lower, damping = _damped_factors(block, stack, damps, skew)
        return order, lower, damping.gather(1, order.argsort(1))

    groups = list(hessians)
    if len(groups) == 1 or block.processes == 1:  # waiting for another process would save nothing
        return Factor(*some(groups))
    step = math.ceil(len(groups) / block.processes)
    shares = [groups[start : start + step] for start in range(0, len(groups), step)]
    return Factor(*map(torch.cat, zip(*block.map(some, shares), strict=True)))


def _stacked(matrices: list[Tensor]) -> Tensor:
    """A lone Hessian may be too large to copy."""
    return torch.stack(matrices) if matrices[1:] else matrices[0][None]


def _diagonals(stack: Tensor) -> Tensor:
    return stack.diagonal(dim1=1, dim2=2)


def _permuted(triangles: Tensor, order: Tensor) -> Tensor:
    bands = _bands(triangles.shape[1])
    for start, stop in bands:
        triangles[:, :start, start:stop] = triangles[:, start:stop, :start].mT
    result = torch.empty_like(triangles)
    items = torch.arange(len(order), device=order.device)[:, None]
    for start, stop in bands:
        rows = triangles[items, order[:, start:stop]]
        torch.gather(rows, 2, order[:, None].expand_as(rows), out=result[:, start:stop])
    return result


def _damped_factors(
    block: Block, hessians: Tensor, asked: Mapping[str, float], skew: float
) -> tuple[Tensor, Tensor]:
    """`asked` has each Hessian's damping, by the name of a layer."""
    diagonals = _diagonals(hessians).clone()
    means = diagonals.mean(1, keepdim=True)
    means += means == 0
    # A column that calibration left at zero is coupled to no other, so it is simply rounded.
    floors = (diagonals == 0) * (0.01 * means)
    shares = (diagonals + floors) ** skew
    shares /= shares.mean(1, keepdim=True)
    damps = dict(asked)
    while True:
        damping = floors + means.new_tensor(list(damps.values()))[:, None] * means * shares
        _diagonals(hessians).copy_(diagonals + damping)
        lower, failed = torch.linalg.cholesky_ex(hessians)
        # Rounding can let a singular matrix through, with pivots that are pure noise.
        has_pivots = (_diagonals(lower).square() > 1e-5 * _diagonals(hessians)).all(1)
        singular = list(compress(damps, ((failed != 0) | ~has_pivots).tolist()))
        if not singular:
            break
        del lower
        for name in singular:
            damps[name] = max(10 * damps[name], 0.001)
            if damps[name] >= _MOST_DAMPING:
                raise ModelError(
                    f"The calibration inputs of {name} are too large to sum in float32."
                )
    for name, damp in damps.items():
        if damp != asked[name]:
            block.note(f"the Hessian was singular, so damping was raised to {damp:g}", name)
    return lower, damping


def _bands(size: int) -> list[tuple[int, int]]:
    height = 32 * max(4, min(size // 256, 32))
    # A low band is slow to multiply, so the remainder goes where the triangle is narrow.
    return [(max(stop - height, 0), stop) for stop in range(size, 0, -height)]
