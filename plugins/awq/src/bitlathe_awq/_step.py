"""AWQ (Lin et al., 2023).

The paper runs the calibration tokens again for each candidate. Here they are summed once, into
H = sum of x x^T, and a candidate with the error E costs the trace of E H E^T.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from bitlathe.contracts import Block, LayerSpec, Link
from bitlathe.hooks import hookimpl
from bitlathe_awq import AwqOptions
from bitlathe_awq._clipping import GroupMoments, clip
from bitlathe_awq._scaling import Moments, search_scales

Item = TypeVar("Item")

# A constant, not a share of free memory: results must not depend on what else is running.
_FLOATS_AT_ONCE = 2**26


@dataclass(eq=False)
class Awq:
    options: AwqOptions

    @hookimpl
    def bitlathe_rescale_block(self, block: Block) -> dict[Link, Tensor]:
        waiting = {name: link for link in block.links() for name in link.consumers}
        scales = {}
        for stage in block.stages():
            # A link's consumers read one input, or as experts, parts of one.
            links = {g: waiting[g[0].name] for g in stage.groups if g[0].name in waiting}
            distinct = list(dict.fromkeys(links.values()))
            for some in _in_batches(distinct, [len(link.channels) ** 2 for link in distinct]):
                moments = {link: Moments(len(link.channels), block.device) for link in some}
                stage.feed({group: moments[link] for group, link in links.items() if link in some})
                for link in some:
                    if moments[link].totals["magnitudes"].any():  # an expert may get no token
                        scales[link] = search_scales(block, link, moments.pop(link), self.options)
            waiting = {name: link for name, link in waiting.items() if link not in scales}
        return scales

    @hookimpl
    def bitlathe_clip_block(self, block: Block) -> dict[str, Tensor]:
        clipped: dict[str, Tensor] = {}
        for stage in block.stages() if self.options.clip else ():
            sizes = [GroupMoments.size(group) for group in stage.groups]
            for groups in _in_batches(stage.groups, sizes):
                moments = {group: GroupMoments(group) for group in groups}
                stage.feed(moments)
                for group, own in moments.items():
                    clipped |= {layer.name: clip(layer, own, block.limits) for layer in group}
        return clipped

    @hookimpl
    def bitlathe_estimate_memory(self, layers: list[LayerSpec]) -> int:
        widest = max((layer.shape[1] for layer in layers), default=0)
        return 4 * (widest**2 + self.options.clip * sum(layer.size for layer in layers))


def _in_batches(items: Sequence[Item], sizes: Sequence[int]) -> Iterator[Sequence[Item]]:
    count = max(1, _FLOATS_AT_ONCE // max(sizes, default=1))
    return (items[start : start + count] for start in range(0, len(items), count))
