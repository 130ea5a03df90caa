"""Take the static ranges of a block's activations, in one pass before it is quantized."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._engine.network import Visit
from bitlathe._model.activations import Rounding, Site
from bitlathe._plan.blocks import BlockPlan
from bitlathe._plugins.selection import Plugins
from bitlathe._support.tensors import is_finite, require_finite
from bitlathe.errors import ModelError, PluginError

# A float32's sign, exponent and first five bits of mantissa number its bin. Such bins need no
# range beforehand, and add up over batches and processes.
_BIN_BITS = 14
_BINS, _DROPPED_BITS = 1 << _BIN_BITS, 32 - _BIN_BITS


@dataclass
class _Histogram:
    """One row for each head."""

    counts: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "_Histogram":
        bins = (rows.view(torch.int32) >> _DROPPED_BITS).bitwise_and_(_BINS - 1)
        counts = torch.stack([row.bincount(minlength=_BINS) for row in bins])
        return cls(counts, rows.amin(1), rows.amax(1))

    def plus(self, other: "_Histogram") -> "_Histogram":
        low, high = self.low.minimum(other.low), self.high.maximum(other.high)
        return _Histogram(self.counts + other.counts, low, high)

    def points(self, head: int) -> tuple[Tensor, Tensor]:
        """The middles of the bins that are not empty, ascending, and their counts."""
        counts, low, high = (part[head].cpu() for part in (self.counts, self.low, self.high))
        (bins,) = counts.nonzero(as_tuple=True)
        middles = ((2 * bins + 1) << (_DROPPED_BITS - 1)).int().view(torch.float32)
        values, order = middles.sort()
        values[0], values[-1] = low, high
        return values, counts[bins[order]]


class _Recorder:
    def __init__(self) -> None:
        self.histograms: dict[str, _Histogram] = {}
        self._last: tuple[str, Tensor | None] = "", None

    def __call__(self, site: Site, values: Tensor) -> Tensor:
        # Fused layers read one tensor in turn.
        if site.pool != self._last[0] or values is not self._last[1]:
            self._last = site.pool, values
            by_head = values.movedim(1, 0) if site.heads > 1 else values
            self.add(site.pool, _Histogram.of(by_head.float().reshape(site.heads, -1).contiguous()))
        return values

    def add(self, pool: str, histogram: _Histogram) -> None:
        earlier = self.histograms.get(pool)
        self.histograms[pool] = earlier.plus(histogram) if earlier else histogram


def take_ranges(visit: Visit, plan: BlockPlan, plugins: Plugins) -> dict[str, Tensor]:
    """The tensors that store them, by their stored names."""
    sites = [site for site in plan.sites if site.scheme.static]
    if not sites:
        return {}
    histograms = _record(visit, sites)
    observer = next(each for each in plugins.companions if each.of_kind("observer"))
    one_of_each_pool = {site.pool: site for site in sites}
    packed = {}
    for pool, site in one_of_each_pool.items():
        low, high = _observe(site, histograms.get(pool), observer)
        packed[pool] = plugins.call(
            hooks.bitlathe_pack_range,
            low=low,
            high=high,
            role=site.role,
            scheme=site.scheme,
            limits=plan.limits,
        )
    return {
        f"{site.stored_name}.{suffix}": tensor
        for site in sites
        for suffix, tensor in packed[site.pool].items()
    }


def _record(visit: Visit, sites: Sequence[Site]) -> dict[str, _Histogram]:
    own, total, stream = _Recorder(), _Recorder(), visit.streams[0]
    with visit.runner.using({}, rounding=Rounding(sites, own)):
        for index in stream.waiting_at(visit.name):
            visit.runner.call(visit.name, stream, index)
    for histograms in visit.world.gather(own.histograms):
        for pool, histogram in histograms.items():
            total.add(pool, histogram)
    return total.histograms


def _observe(site: Site, histogram: _Histogram | None, observer: Plugins) -> tuple[Tensor, Tensor]:
    if histogram is None:
        raise ModelError(
            f"No calibration token reached {site.module}, so it has no static range: calibrate on "
            "data that reaches it, keep it in float, or choose a dynamic scheme."
        )
    require_finite(histogram.high - histogram.low, f"The calibration {site.role} of {site.module}")
    ranges = []
    for head in range(site.heads):
        values, counts = histogram.points(head)
        ranges.append(
            observer.call(
                hooks.bitlathe_observe_range, values=values, counts=counts, scheme=site.scheme
            )
        )
    low, high = torch.tensor(ranges, dtype=torch.float32).unbind(1)
    if not (is_finite(high - low) and (low <= high).all()):
        raise PluginError(f"The {observer.selected[0]} failed: {site.module} got no finite range.")
    return low, high
