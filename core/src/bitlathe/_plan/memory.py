"""Estimate a run's peak memory from shapes alone."""

from pathlib import Path

import psutil

from bitlathe._model.model import Model
from bitlathe._plan.contents import Contents
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import LayerSpec, Plan

# Measured on Linux: Python with torch and transformers, and what calibrating adds to that.
_LIBRARIES = 430e6
_CALIBRATION_LIBRARIES = 140e6
_FLOAT = 4
# For a budget. Sums over whole layers settle after few tokens, and each is stored at every block.
MEASURED_SEQUENCES = 16


def default_budget() -> int:
    """Half of the free memory, within a container's limit if there is one."""
    free = psutil.virtual_memory().available
    limit = Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return max(int(free), 0) // 2


def waiting_width(layers: list[LayerSpec], model: Model) -> int:
    """The floats per token that a forward pass holds while it waits inside a block."""
    hidden = model.hidden_size
    experts_per_token = getattr(model.text_config, "num_experts_per_tok", None) or 1
    dense = max((layer.shape[1] for layer in layers if not layer.is_expert), default=0)
    routed = max((sum(layer.shape) for layer in layers if layer.is_expert), default=0)
    return max(2 * hidden + dense, 5 * hidden, 2 * hidden + routed * experts_per_token)


def stored_bytes(plan: Plan, model: Model, streams: int, measures: bool, processes: int) -> int:
    """The activations that one process keeps between blocks, in memory or on disk."""
    recipe = plan.recipe
    sequence = _FLOAT * (recipe.seqlen or 0) * model.hidden_size
    # Each stream keeps its embeddings and its current state, and the reference its output too.
    states = (recipe.nsamples or 0) * (0, 2, 5)[streams]
    if measures:
        measured = min(recipe.nsamples or 0, max(MEASURED_SEQUENCES, processes))
        states = max(states, measured * (len(plan.layout.blocks) + 3))
    return sequence * states // processes


def estimate_peak(
    plan: Plan,
    model: Model,
    units: dict[str | None, Contents],
    plugins: Plugins,
    streams: int,
    stored: int,
    budget: int,
) -> int:
    def floats(unit: str | None) -> int:
        return sum(model.conversion.state[name].numel() for name in model.contents[unit])

    recipe = plan.recipe
    length = (recipe.seqlen or 0) if streams else 0
    tokens, batch_tokens = length * (recipe.nsamples or 0), length * (recipe.batch_size or 0)
    largest_outside = max(
        (model.conversion.state[n].numel() for n in model.contents[None]), default=0
    )
    peaks = (
        [_FLOAT * floats(None) + 2 * largest_outside + min(stored / 2, budget)] if streams else []
    )

    shapes = {tuple(p.spec.shape for p in units[unit].packed): unit for unit in units if unit}
    for unit in shapes.values():
        layers = [packed.spec for packed in units[unit].packed]
        sizes = [layer.size for layer in layers] or [0]
        # The weights; their codes, packed and not; and with data, the dequantized copies.
        weights = _FLOAT * floats(unit) + sum(sizes) * (2 + _FLOAT * bool(streams))
        own = plugins.call("estimate_memory", layers=layers, batch_tokens=batch_tokens)
        width = waiting_width(layers, model)
        activations = min(stored + _FLOAT * streams * tokens * width, budget)
        working = max(own or 0, 2 * _FLOAT * max(sizes)) + 2 * _FLOAT * batch_tokens * width
        peaks.append(weights + activations + working)
    return int(_LIBRARIES + _CALIBRATION_LIBRARIES * bool(streams) + max(peaks))
