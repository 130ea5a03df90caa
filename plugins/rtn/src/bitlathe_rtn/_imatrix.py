"""Plain rounding, with llama.cpp's importance matrix: each input's mean square."""

from dataclasses import dataclass

from torch import Tensor

from bitlathe.contracts import Block, QuantizedWeight, Sample, Statistics
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_rtn._algorithm import round_to_nearest

# As a share of the mean. A column that calibration left at zero still counts a little.
_LEAST_IMPORTANCE = 1e-3


class _Squares(Statistics):
    def __init__(self, weight: Tensor) -> None:
        self.totals = {"squares": weight.new_zeros(weight.shape[1])}

    def add(self, sample: Sample) -> None:
        self.totals["squares"] += sample.inputs.float().square().sum(0)

    @classmethod
    def stacked_sums(cls, sample: Sample, tokens: Tensor) -> dict[str, Tensor]:
        return {"squares": sample.inputs.float().square().sum(1)}

    def importance(self) -> Tensor:
        squares = self.totals["squares"]
        return (squares / squares.mean().clamp(min=1e-30)).clamp(min=_LEAST_IMPORTANCE)


@dataclass(eq=False)
class Imatrix:
    options: Options

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        importance: dict[str, Tensor] = {}
        for stage in block.stages():
            squares = {group: _Squares(group[0].weight) for group in stage.groups}
            stage.feed(squares)
            for group, own in squares.items():
                importance |= dict.fromkeys((layer.name for layer in group), own.importance())
        return round_to_nearest(block, importance)
