"""Lower the loss tr((W - Q) H (W - Q)^T) by rounding one column at a time, given all others."""

from torch import Tensor

from bitlathe.contracts import Block, Layer, QuantizedWeight, Sample, Statistics
from bitlathe.hooks import hookimpl
from bitlathe_descent import DescentOptions


class Hessian(Statistics):
    def __init__(self, weight: Tensor) -> None:
        self.totals = {"hessian": weight.new_zeros(weight.shape[1], weight.shape[1])}

    def add(self, sample: Sample) -> None:
        inputs = sample.inputs.float()
        self.totals["hessian"] += inputs.T @ inputs


class Descent:
    def __init__(self, options: DescentOptions) -> None:
        self.options = options

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        results = {}
        for stage in block.stages():
            statistics = {group: Hessian(group[0].weight) for group in stage.groups}
            stage.feed(statistics)
            for group, sums in statistics.items():
                hessian = sums.totals["hessian"]
                # Damping keeps unseen columns near their weights, even with no token at all.
                hessian.diagonal().add_(0.05 * hessian.diagonal().mean() + 1e-8)
                for layer in group:
                    results[layer.name] = self.descend(block, layer, hessian)
                    block.use(layer.name, results[layer.name])
        return results

    def descend(self, block: Block, layer: Layer, hessian: Tensor) -> QuantizedWeight:
        grid = block.observe(layer.weight, layer.scheme, hessian.diagonal())
        result = QuantizedWeight.nearest(layer.weight, grid, layer.scheme)
        codes, groups = result.codes.float(), result.column_groups().tolist()
        slopes = (layer.weight - result.dequantize()) @ hessian
        for _ in range(self.options.passes):
            for column, group in enumerate(groups):
                scales = grid.scales[:, group]
                best = codes[:, column] + slopes[:, column] / hessian[column, column] / scales
                change = best.round().clamp(0, layer.scheme.max_code) - codes[:, column]
                codes[:, column] += change
                slopes.addr_(change * scales, hessian[column], alpha=-1)
        return QuantizedWeight(codes.byte(), grid, layer.scheme)
