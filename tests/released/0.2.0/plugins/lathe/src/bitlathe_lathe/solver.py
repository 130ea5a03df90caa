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
from bitlathe_lathe._two_sided import has_output_hessians, solve_two_sided

__all__ = ["solve_block"]

# Other text departs most from the calibration data where inputs are large, so damp those more.
_DAMPING_SKEW = 0.5


def solve_block(block: Block, options: LatheOptions) -> dict[str, QuantizedWeight]:
    """Solve every stage in turn, and leave the results in use in `block`."""
    # A partial repair overfits less, and later blocks take up the rest. The last ones cannot wait.
    repair = options.repair if block.blocks_after >= 2 else min(1, 2 * options.repair)
    damp = options.damp
    # Most of the inherited error is then noise, which no weight can repair on other text.
    if any(own.scheme.inputs and own.scheme.inputs.bits <= 4 for own in block.layers.values()):
        repair, damp = repair / 2, 3 * damp
    # A shift that suits the head would be an error in the embeddings.
    if any(layer.is_tied for layer in block.layers.values()):
        repair = 0
    results: dict[str, QuantizedWeight] = {}
    for stage in block.stages():
        for groups in solver.batches(stage):
            drifts = {group: _Drift(group) for group in groups}
            stage.feed(drifts, reference=True)
            for part in solver.parts(block, groups):
                own = {group: drifts[group] for group in part}
                results |= _solve(block, own, damp, repair, bool(options.two_sided))
        for name, weight in results.items():
            block.use(name, weight)
    return results


def _solve(
    block: Block, drifts: dict[solver.Group, "_Drift"], damp: float, repair: float, two_sided: bool
) -> dict[str, QuantizedWeight]:
    groups = list(drifts)
    factor = solver.factorize(block, drifts, damp, True, _DAMPING_SKEW)
    # With Y = W X + D, the full repair gives (Y X~^T + W damping) H^-1.
    weights = solver.stack_weights(groups)
    targets = torch.stack([drift.take() for drift in drifts.values()])
    targets = factor.divide(targets.addcmul_(weights, factor.damping[:, None]))
    targets = weights.lerp_(targets, repair)
    is_two_sided = two_sided and has_output_hessians(block, groups)
    solve = solve_two_sided if is_two_sided else solver.solve
    return solve(block, groups, targets, factor)


class _Drift(solver.Hessian):
    """H, and (W X + D) X~^T by the cheaper of two routes."""

    def __init__(self, group: solver.Group) -> None:
        super().__init__(group)
        self._group = group

    def add(self, sample: Sample) -> None:
        assert sample.reference_inputs is not None
        route, wanted = "by inputs", sample.reference_inputs
        if sample.residual is not None and sample.reference_residual is not None:
            stream = product(wanted, self._group[0].weight).add_(sample.reference_residual)
            # The next norm divides each token by its size in the stream, and its error with it.
            sizes = stream.square().mean(1).sqrt().clamp(min=1e-6)
            route, wanted = "by outputs", stream.sub_(sample.residual)
            sample = Sample(sample.inputs, token_weights=1 / sizes)
        columns = self.columns(sample.inputs, sample)
        self.add_columns(columns, len(sample.inputs))
        self.totals[route] = product(self.columns(wanted, sample), columns, self.totals.get(route))

    @classmethod
    def stacked_sums(cls, sample: Sample, tokens: Tensor) -> dict[str, Tensor]:
        assert sample.reference_inputs is not None
        columns = cls.columns(sample.inputs, sample)
        cross = product(cls.columns(sample.reference_inputs, sample), columns)
        return {"hessian": product(columns, columns), "tokens": tokens, "by inputs": cross}

    def take(self) -> Tensor:
        """The sum as [rows, columns]. The totals are used up."""
        if "by outputs" in self.totals:
            return self.totals.pop("by outputs")
        weights = solver.stack_weights([self._group])[0]
        if "by inputs" in self.totals:
            return product(weights, self.totals.pop("by inputs").T)
        return weights.zero_()
