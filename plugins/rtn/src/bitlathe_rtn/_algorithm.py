from dataclasses import dataclass

from bitlathe.contracts import Block, QuantizedWeight
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options


@dataclass(eq=False)
class RoundToNearest:
    options: Options

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        grids = block.observe_layers({name: layer.weight for name, layer in block.layers.items()})
        return {
            name: QuantizedWeight.nearest(layer.weight, grids[name], layer.scheme)
            for name, layer in block.layers.items()
        }
