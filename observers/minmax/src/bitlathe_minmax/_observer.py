from dataclasses import dataclass

from torch import Tensor

from bitlathe.contracts import Grid, GridLimits, Scheme
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options


@dataclass(eq=False)
class MinMax:
    options: Options

    @hookimpl
    def bitlathe_observe(self, weight: Tensor, scheme: Scheme, limits: GridLimits) -> Grid:
        groups = scheme.grouped(weight)
        return limits.cover(groups.amin(-1), groups.amax(-1), scheme)

    @hookimpl
    def bitlathe_observe_range(self, values: Tensor) -> tuple[float, float]:
        return float(values[0]), float(values[-1])
