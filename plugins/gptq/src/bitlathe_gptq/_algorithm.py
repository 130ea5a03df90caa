from dataclasses import dataclass

import torch

from bitlathe.contracts import Block, LayerSpec, QuantizedWeight
from bitlathe.hooks import hookimpl
from bitlathe_gptq import GptqOptions, solver


@dataclass(eq=False)
class Gptq:
    options: GptqOptions

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        results: dict[str, QuantizedWeight] = {}
        for stage in block.stages():
            for groups in solver.batches(stage):
                hessians = {group: solver.Hessian(group) for group in groups}
                stage.feed(hessians)
                for part in solver.parts(block, groups):
                    results |= self._solve(block, {group: hessians[group] for group in part})
            if self.options.true_sequential:
                for name, weight in results.items():
                    block.use(name, weight)
        return results

    def _solve(
        self, block: Block, hessians: dict[solver.Group, solver.Hessian]
    ) -> dict[str, QuantizedWeight]:
        options, groups = self.options, list(hessians)
        factor = solver.factorize(block, hessians, options.damp, options.actorder != "none")
        targets, regroup = solver.stack_weights(groups), options.actorder == "dynamic"
        return solver.solve(block, groups, targets, factor, regroup, options.block_size)

    @hookimpl
    def bitlathe_estimate_memory(self, layers: list[LayerSpec], device: torch.device) -> int:
        return solver.estimate_memory(layers, device=device)
