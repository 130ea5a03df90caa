from dataclasses import dataclass

import torch

from bitlathe.contracts import Block, LayerSpec, QuantizedWeight
from bitlathe.hooks import hookimpl
from bitlathe_gptq.solver import estimate_memory
from bitlathe_lathe import LatheOptions
from bitlathe_lathe.solver import solve_block


@dataclass(eq=False)
class Lathe:
    options: LatheOptions

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        return solve_block(block, self.options)

    @hookimpl
    def bitlathe_estimate_memory(self, layers: list[LayerSpec], device: torch.device) -> int:
        return estimate_memory(layers, copies=4, device=device)
