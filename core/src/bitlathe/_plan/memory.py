"""Estimate a run's peak memory from shapes alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import psutil
import torch

from bitlathe import hooks
from bitlathe._model.model import Model
from bitlathe._plan.blocks import BlockPlan
from bitlathe._plan.tables import table_runs
from bitlathe._plugins.selection import Plugins
from bitlathe._support import cgroups
from bitlathe.contracts import LayerSpec, Recipe
from bitlathe.contracts._panels import find_panels
from bitlathe.contracts._products import is_mixed

# Measured on Linux: Python with torch and transformers, and what calibrating adds to that.
_LIBRARIES = 430e6
_CALIBRATION_LIBRARIES = 140e6
_FLOAT = 4
_TABLE_BYTES = 5
# Attention's scores: as multiplied, as masked, and as weights.
_SCORE_COPIES, _SCORE_GRADIENTS = 2.5, 2
# A scale and an offset: as kept, as journaled, and as a trial with its two moments.
_FLOATS_PER_TUNED_GROUP = 10
# By the number of streams. Each keeps its embeddings and its state, the reference its output too.
_STATES_PER_SEQUENCE = {0: 0, 1: 2, 2: 5}
# For a backward walk. Its sums settle after few tokens, and each is stored at every block.
MEASURED_SEQUENCES = 16
# The rows whose outputs are weighed together. The usual widths of a head divide it.
OUTPUT_BAND = 1536


@dataclass(frozen=True)
class Resources:
    """What one process of a run has to work with."""

    device: torch.device
    memory: int
    """The RAM for activations. The rest of them go to disk."""
    processes: int = 1
    device_memory: int = 0
    """What is free on the accelerator."""


def available_memory() -> int:
    """The free RAM, within the limit of a container or a job if there is one."""
    free = psutil.virtual_memory().available
    if (limit := cgroups.memory_limit()) is not None:
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(int(free), 0)


def default_memory() -> int:
    """For activations."""
    return available_memory() // 2


def attention_scores(model: Model, length: int, device: torch.device) -> int:
    """The floats per token of attention's score matrix, where that is built whole.

    Fused kernels never build it. On CUDA, none takes grouped queries in float32.
    """
    config = model.text_config
    heads = getattr(config, "num_attention_heads", None) or 0
    is_grouped = (getattr(config, "num_key_value_heads", None) or heads) != heads
    lacks_kernel = device.type == "mps" or (
        device.type == "cuda" and is_grouped and not is_mixed(device)
    )
    is_built = lacks_kernel or _is_eager(model)
    return heads * length if is_built and model.layout.attentions else 0


def kept_scores(model: Model, length: int, device: torch.device) -> int:
    """Those that a waiting pass holds: attention that is written out returns its weights."""
    scores = attention_scores(model, length, device) if _is_eager(model) else 0
    return scores // 2 if is_mixed(device) else scores


def _is_eager(model: Model) -> bool:
    return bool(model.text_config._attn_implementation == "eager")


def waiting_width(layers: list[LayerSpec], model: Model, mixed: bool = False) -> int:
    """The floats per token that a forward pass holds while it waits inside a block.

    With mixed precision, all but the residual stream and its norm take half a float.
    """
    hidden = model.hidden_size
    experts_per_token = getattr(model.text_config, "num_experts_per_tok", None) or 1
    dense = max((layer.shape[1] for layer in layers if not layer.is_expert), default=0)
    routed = max((sum(layer.shape) for layer in layers if layer.is_expert), default=0)
    inside = max(dense, 3 * hidden, routed * experts_per_token)
    return 2 * hidden + (inside // 2 if mixed else inside)


def stored_bytes(recipe: Recipe, model: Model, streams: int, backward_sequences: int) -> int:
    """The activations that a run keeps between blocks. A backward walk keeps every block's."""
    sequence = _FLOAT * (recipe.seqlen or 0) * model.hidden_size
    forward = (recipe.nsamples or 0) * _STATES_PER_SEQUENCE[streams]
    backward = min(recipe.nsamples or 0, backward_sequences) * (len(model.layout.blocks) + 3)
    return sequence * max(forward, backward)


def output_hessian_bytes(blocks: Iterable[BlockPlan]) -> int:
    """On disk."""
    dense = (s for block in blocks if not block.is_table for s in block.schemes if not s.is_expert)
    return _FLOAT * sum(spec.shape[0] * min(spec.shape[0], OUTPUT_BAND) for spec in dense)


def unpacked_bytes(model: Model, blocks: Iterable[BlockPlan]) -> int:
    """On disk, for tuning: a byte for each code, the rest in float32, and a step's own state."""
    schemes = [pair for block in blocks if not block.is_table for pair in block.schemes.items()]
    codes = sum(spec.size for spec, _ in schemes)
    groups = sum(spec.shape[0] * scheme.groups(spec.shape[1]) for spec, scheme in schemes)
    floats = sum(map(model.count, model.contents)) - codes
    return codes + _FLOAT * (floats + _FLOATS_PER_TUNED_GROUP * groups)


def head_gradient_bytes(recipe: Recipe, model: Model) -> int:
    """The output layer, with one sequence's logits, the loss's slopes and their gradient."""
    logits = (recipe.seqlen or 0) * getattr(model.text_config, "vocab_size", 0)
    return _FLOAT * (model.count(model.layout.head) + 3 * logits)


def with_libraries(size: int) -> int:
    return int(size + _LIBRARIES + _CALIBRATION_LIBRARIES)


@dataclass(frozen=True)
class BlockNeeds:
    """In bytes."""

    weights: int
    """In float32, with their codes and their dequantized copies."""
    working: int
    """What the algorithm takes beyond those."""
    per_token: int
    """For a forward pass that waits in the block."""
    has_stages: bool
    """Whether any pass does wait."""
    scores_in_flight: int
    """Per token, while attention is computed."""
    scores_kept: int
    """The part of `per_token` that is scores."""

    def in_flight(self, copies: float) -> int:
        """Per token, for a batch that is being computed and holds so many copies of its states."""
        return int(copies * (self.per_token - self.scores_kept)) + self.scores_in_flight


def block_needs(
    blocks: Iterable[BlockPlan],
    model: Model,
    plugins: Plugins,
    streams: int,
    batch_tokens: int,
    device: torch.device,
    length: int,
) -> Iterator[BlockNeeds]:
    """For each kind of block, with sequences of `length` tokens."""
    for block in {tuple(spec.shape for spec in own.schemes): own for own in blocks}.values():
        layers = list(block.schemes)
        sizes = [layer.size for layer in layers] or [0]
        codes = 2 if device.type == "cpu" else 1  # packing takes a second copy, on the CPU
        weights = _FLOAT * model.count(block.name) + sum(sizes) * (codes + _FLOAT * bool(streams))
        if block.is_table:
            # Only a run of its rows is in float32. The whole is as stored, or in codes and grids.
            ((spec, scheme),) = block.schemes.items()
            run = table_runs(spec, not block.limits.type_of(scheme).spans_rows)[0]
            layers = [replace(spec, shape=(run.stop, spec.shape[1]))]
            sizes = [layers[0].size]
            weights = _TABLE_BYTES * spec.size + 2 * _FLOAT * sizes[0]
        algorithms = plugins, *plugins.companions, *plugins.methods.values()
        own = max(_own_bytes(each, layers, batch_tokens, device) for each in algorithms)
        # An algorithm whose needs grow with the batch runs batches itself, and not in stages.
        tunes = [
            _own_bytes(each, layers, 1, device) > _own_bytes(each, layers, 0, device)
            for each in algorithms
        ]
        panels = find_panels(block.schemes, block.limits, device)
        size_of = {layer.name: layer.size for layer in layers}
        joined = [len(each.names) * size_of[each.names[0]] for each in panels if each.names[1:]]
        # Tuning keeps the experts joined, and stacked for the backward pass.
        own += 2 * _FLOAT * sum(joined) * any(tunes)
        rounds_inputs = any(scheme.inputs for scheme in block.schemes.values())
        width = waiting_width(layers, model, is_mixed(device)) * (2 if rounds_inputs else 1)
        working = max(own, 2 * _FLOAT * max(sizes + joined))
        scores = 0 if block.is_table else attention_scores(model, length, device)
        kept = min(scores, kept_scores(model, length, device))
        # A backward pass keeps some copies of the scores, and makes as many of their gradients.
        passing = _FLOAT * scores * (_SCORE_COPIES + _SCORE_GRADIENTS * any(tunes))
        yield BlockNeeds(
            weights, working, _FLOAT * (width + kept), not all(tunes), int(passing), _FLOAT * kept
        )


def _own_bytes(
    algorithm: Plugins, layers: list[LayerSpec], batch_tokens: int, device: torch.device
) -> int:
    hook = hooks.bitlathe_estimate_memory
    return algorithm.call(hook, layers=layers, batch_tokens=batch_tokens, device=device) or 0


def outside_bytes(model: Model) -> int:
    """For the embeddings and the towers, as calibration starts."""
    sizes = [model.conversion.state[name].numel() for name in model.contents[None]]
    return _FLOAT * sum(sizes) + 2 * max(sizes, default=0)


def estimate_peak(
    recipe: Recipe,
    model: Model,
    blocks: Iterable[BlockPlan],
    plugins: Plugins,
    streams: int,
    stored: int,
    memory: int,
) -> int:
    length = (recipe.seqlen or 0) if streams else 0
    tokens = length * (recipe.nsamples or 0)
    batch_tokens = length * (recipe.batch_size or 0)
    # Every run goes through the model at least once, to score itself.
    peaks = [outside_bytes(model) + min(stored / 2, memory)]
    cpu = torch.device("cpu")
    for needs in block_needs(blocks, model, plugins, streams, batch_tokens, cpu, length):
        activations = min(stored + streams * tokens * needs.per_token, memory)
        peaks.append(
            needs.weights + activations + needs.working + batch_tokens * needs.in_flight(2)
        )
    return int(_LIBRARIES + _CALIBRATION_LIBRARIES * bool(streams) + max(peaks))
