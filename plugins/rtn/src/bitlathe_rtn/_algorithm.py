from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from bitlathe.contracts import Block, QuantizedWeight
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options


@dataclass(eq=False)
class RoundToNearest:
    options: Options

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        return round_to_nearest(block)


def round_to_nearest(
    block: Block, importance: Mapping[str, Tensor] | None = None
) -> dict[str, QuantizedWeight]:
    weights = {name: layer.weight for name, layer in block.layers.items()}
    grids = block.observe_layers(weights, importance)
    results: dict[str, QuantizedWeight] = {}
    for panel in block.panels(grids):
        whole = QuantizedWeight.nearest(panel.join(weights), panel.join(grids), panel.scheme)
        results |= panel.split(whole)
    return results
