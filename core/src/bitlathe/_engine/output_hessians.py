"""For each dense layer, the sum of g g^T over tokens, where g is the loss's gradient in its output.

One backward walk through the float model measures them, and they wait on disk for their blocks.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from bitlathe._engine.fisher import sampled_log_loss
from bitlathe._engine.network import Gradients, Network
from bitlathe._model.folding import Rescaling
from bitlathe._plan.blocks import BlockPlan, seed_for
from bitlathe._plan.memory import OUTPUT_BAND
from bitlathe._support.tensors import require_finite
from bitlathe.contracts import operand, product

Bands = dict[str, list[Tensor]]


class OutputHessians:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._paths: dict[str, Path] = {}

    @torch.no_grad()
    def measure(self, network: Network, plans: Collection[BlockPlan], seed: int) -> None:
        wanted = {
            plan.name: [spec.name for spec in plan.schemes if not spec.is_expert]
            for plan in plans
            if plan.schemes and not plan.is_table
        }
        if not wanted:
            return
        generator = torch.Generator().manual_seed(seed_for(seed, network.world.rank))
        self._folder.mkdir(exist_ok=True)
        with network:
            for gradients in network.backward(partial(sampled_log_loss, generator)):
                name = gradients.visit.name
                if name in wanted:
                    path = self._folder / f"output-hessians-{len(self._paths)}.pt"
                    torch.save(_summed(gradients, wanted.pop(name)), path)
                    self._paths[name] = path
                if not wanted:
                    break
                del gradients  # before the next block is loaded

    def read(self, block: str, rescalings: Sequence[Rescaling]) -> Bands:
        """On the CPU, for the block as steps have rescaled it since."""
        if block not in self._paths:
            return {}
        bands: Bands = torch.load(self._paths[block], weights_only=True)
        for link, scales in rescalings:
            if own := bands.get(link.producer):
                # An output that is divided by s has s times the gradient.
                gains = torch.ones(sum(map(len, own)))
                gains[torch.tensor(link.channels)] = scales
                for band, part in zip(own, gains.split(OUTPUT_BAND), strict=True):
                    band.mul_(part).mul_(part[:, None])
        return bands


def _summed(gradients: Gradients, layers: Collection[str]) -> Bands:
    sums: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def add(layer: str, gradient: Tensor) -> None:
        rows = gradient.flatten(0, -2).float()
        # A few tokens have huge gradients, and would be all of the sum.
        rows = rows / rows.norm(dim=1, keepdim=True).clamp(min=1e-20).sqrt()
        for number, band in enumerate(rows.split(OUTPUT_BAND, 1)):
            columns, key = operand(band.T), f"{number:05}"
            sums[layer][key] = product(columns, columns, sums[layer].get(key))

    gradients.hear_outputs(layers, add)
    gradients.visit.world.add_up([sums[layer] for layer in layers])
    bands = {layer: [own[key].cpu() for key in sorted(own)] for layer, own in sums.items() if own}
    for layer, own in bands.items():
        require_finite(torch.cat([band.diagonal() for band in own]), f"The gradient of {layer}")
    return bands
