"""GPTQ on a shifted target.

A layer in the partly quantized model sees inputs X~ where the float model had X. If its output
joins the residual stream, that stream is also off, by D. The weight that would best restore the
float model's result is

    W* = W + repair * (W (X - X~) + D) X~^T H^-1        with H = X~ X~^T + damping

and quantizing W* by plain GPTQ minimises the remaining error. See docs/algorithms.md for credit.
"""

import torch
from torch import Tensor

from bitlathe.contracts import Block, QuantizedWeight, Sample, product
from bitlathe_gptq import solver
from bitlathe_lathe import LatheOptions

__all__ = ["solve_block"]


def solve_block(block: Block, options: LatheOptions) -> dict[str, QuantizedWeight]:
    """Solve every stage in turn, and leave the results in use in `block`."""
    results: dict[str, QuantizedWeight] = {}
    for stage in block.stages():
        for groups in solver.batches(stage):
            drifts = {group: _Drift(group) for group in groups}
            stage.feed(drifts, reference=True)
            factor = solver.factorize(block, drifts, options.damp, reorder=True)
            targets = factor.divide(torch.stack([drift.take() for drift in drifts.values()]))
            targets.mul_(options.repair).add_(solver.stack_weights(groups))
            results |= solver.solve(block, groups, targets, factor)
            del factor, targets
        for name, weight in results.items():
            block.use(name, weight)
    return results


class _Drift(solver.Hessian):
    """H, and (W (X - X~) + D) X~^T by the cheaper of two routes."""

    def __init__(self, group: solver.Group) -> None:
        super().__init__(group)
        self._group = group

    def add(self, sample: Sample) -> None:
        assert sample.reference_inputs is not None
        inputs, missing = sample.inputs, sample.reference_inputs - sample.inputs
        route, weight = "input drift", self._group[0].weight
        if sample.residual is not None and sample.reference_residual is not None:
            route = "output drift"
            missing = product(missing, weight) + (sample.reference_residual - sample.residual)
            sample = _weighted_by_norm(sample, sample.residual)
        columns = self.columns(inputs, sample)
        self.add_columns(columns, len(inputs))
        drift = product(self.columns(missing, sample), columns)
        self.totals[route] = self.totals[route].add_(drift) if route in self.totals else drift

    def take(self) -> Tensor:
        """The drift in the outputs, [rows, columns]. The totals are used up."""
        if "output drift" in self.totals:
            return self.totals.pop("output drift")
        weights = solver.stack_weights([self._group])[0]
        if "input drift" in self.totals:
            return product(weights, self.totals.pop("input drift").T)
        return weights.zero_()


def _weighted_by_norm(sample: Sample, residual: Tensor) -> Sample:
    """The next norm divides each token by its size, and its error with it."""
    sizes = residual.float().square().mean(1).sqrt().clamp(min=1e-6)
    return Sample(sample.inputs, token_weights=1 / sizes)
