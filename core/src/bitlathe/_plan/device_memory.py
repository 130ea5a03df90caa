"""Fit a run into an accelerator: the batch size, and the room that is left for activations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bitlathe._model.model import Model
from bitlathe._plan.blocks import BlockPlan
from bitlathe._plan.memory import BlockNeeds, Resources, block_needs, outside_bytes
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import Recipe
from bitlathe.contracts._products import is_mixed

# The rest is for the allocator's gaps, and for libraries' own buffers.
_USABLE_SHARE = 0.9
# A batch that is being computed holds this many times what it does while it waits, by stream.
_IN_FLIGHT = 2.4


@dataclass(frozen=True)
class DeviceUse:
    batch_size: int
    """For one process."""
    room: int = 0
    """The bytes for activations."""
    peak: int = 0


def fit_device(
    recipe: Recipe,
    model: Model,
    blocks: Sequence[BlockPlan],
    plugins: Plugins,
    streams: int,
    stored: int,
    resources: Resources,
    may_shrink: bool,
) -> DeviceUse:
    """`stored` is the bytes of the activations between blocks."""
    batch_size = math.ceil((recipe.batch_size or 1) / resources.processes)
    if resources.device.type == "cpu":
        return DeviceUse(batch_size)
    usable = int(_USABLE_SHARE * resources.device_memory)
    length = (recipe.seqlen or 0) if streams else 0
    at_rest = list(block_needs(blocks, model, plugins, streams, 0, resources.device, length))
    while True:
        tokens = batch_size * length
        # Algorithms count a batch's activations in float32.
        counted = tokens // (1 + is_mixed(resources.device))
        busy = block_needs(blocks, model, plugins, streams, counted, resources.device, length)
        working = max(_working(*pair, tokens, streams) for pair in zip(at_rest, busy, strict=True))
        if working <= usable or batch_size == 1 or not may_shrink:
            break
        batch_size //= 2

    waiting = max(length * (recipe.nsamples or 0) // resources.processes - tokens, 0)
    wanted = stored + streams * waiting * max(own.per_token * own.has_stages for own in at_rest)
    at_start = outside_bytes(model) if streams else 0
    room = 0 if recipe.offload_activations else max(usable - max(working, at_start), 0)
    peak = max(working + min(wanted, room), at_start + min(stored // 2, room))
    return DeviceUse(batch_size, room, peak)


def _working(at_rest: BlockNeeds, busy: BlockNeeds, tokens: int, streams: int) -> int:
    """An algorithm that runs batches itself has counted them, though not attention's scores."""
    by_the_algorithm = busy.working + tokens * busy.scores_in_flight
    by_the_core = at_rest.working + tokens * at_rest.in_flight(_IN_FLIGHT * streams)
    return at_rest.weights + max(by_the_algorithm, by_the_core)
