"""A column's rounding error is multiplied by its input. Scaling the column up by s, and its input
down, makes that error s times smaller, at the price of a wider grid for its group."""

from torch import Tensor

from bitlathe.contracts import Block, Link, Sample, Statistics
from bitlathe.hooks import hookimpl
from bitlathe_balance import BalanceOptions


class Energy(Statistics):
    """The sum of each input column's squares."""

    def __init__(self, weight: Tensor) -> None:
        self.totals = {"energy": weight.new_zeros(weight.shape[1])}

    def add(self, sample: Sample) -> None:
        self.totals["energy"] += sample.inputs.float().square().sum(0)


class Balance:
    def __init__(self, options: BalanceOptions) -> None:
        self.options = options

    @hookimpl
    def bitlathe_rescale_block(self, block: Block) -> dict[Link, Tensor]:
        energies: dict[str, Tensor] = {}
        for stage in block.stages():
            sums = {group: Energy(group[0].weight) for group in stage.groups}
            stage.feed(sums)
            for group, own in sums.items():
                energies |= {layer.name: own.totals["energy"] for layer in group}

        scales = {}
        for link in block.links():
            known = [energies[name] for name in link.consumers if name in energies]
            energy = sum(known[1:], known[0])
            if energy.any():  # an expert may get no token
                sizes = (energy / energy.mean()).clamp(min=1e-2).sqrt()
                scales[link] = sizes**self.options.strength
        return scales
