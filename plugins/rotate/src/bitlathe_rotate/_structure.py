"""Find where a rotation can be folded, and prove on the probe that it changes nothing."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Layout
from bitlathe_rotate._orthogonal import Orthogonal
from bitlathe_rotate._probe import Probe, Trace

_TOLERANCE = 1e-3
# Values are tried at this size, so that any clamp which a real model's can reach will show.
_HUGE = 2.0**16


class Obstacle(Exception):
    """Says why the residual stream cannot be rotated."""


@dataclass(frozen=True)
class Stream:
    embeddings: set[str]
    writers: set[str]
    readers: dict[str, str | None]
    """Each with the norm that it reads the stream through."""
    shifts: dict[str, float]
    """Each of those norms multiplies by this plus its weight."""


@dataclass(frozen=True)
class ValueHeads:
    producer: str
    rows: Tensor
    """Those of the producer's outputs that are values, head by head."""
    consumer: str
    size: int


def find_stream(layout: Layout, probe: Probe, rotation: Orthogonal) -> Stream:
    plain = probe.run()
    for name, layer in layout.layers.items():
        if layer.block and name not in plain.inputs:
            raise Obstacle(f"text does not reach {name}")
    has_towers = any(name not in plain.inputs for name in layout.layers)
    if layout.head is None or (has_towers and not layout.projectors):
        raise Obstacle("no adapter says where its other inputs, such as images, join the text")

    # The writers reach the head's input directly.
    leaves = {name: t for name, t in plain.outputs.items() if t.shape[-1] == probe.width}
    with torch.enable_grad():
        total = plain.inputs[layout.head].sum()
    gradients = torch.autograd.grad(total, list(leaves.values()), allow_unused=True)
    sources = {name for name, found in zip(leaves, gradients, strict=True) if found is not None}
    embeddings = sources.intersection(probe.embeddings)
    readers = _find_readers(layout, probe, plain, embeddings)
    shifts = {norm: probe.shift_of(norm) for norm in set(readers.values()) if norm}

    neutral = {f"{n}.weight": torch.full((probe.width,), 1 - shift) for n, shift in shifts.items()}
    biases = {f"{norm}.bias" for norm in shifts} & probe.parameters.keys()
    neutral |= dict.fromkeys(biases, torch.zeros(probe.width))
    rotated = probe.run(lambda name, t: rotation(t) if name in sources else t, neutral)
    for name, expected in plain.inputs.items():
        if norm := readers.get(name):
            gains = probe.parameters[f"{norm}.weight"] + shifts[norm]
            expected = (expected - probe.parameters.get(f"{norm}.bias", 0)) / gains
        if not _agree(rotated.inputs[name], rotation(expected) if name in readers else expected):
            raise Obstacle(f"something on the way to {name}, such as a norm, has gains by channel")
    if not readers:
        raise Obstacle("its embeddings do not start the stream")
    return Stream(embeddings, (sources - embeddings) | set(layout.projectors), readers, shifts)


def _find_readers(
    layout: Layout, probe: Probe, plain: Trace, embeddings: set[str]
) -> dict[str, str | None]:
    """They, and their norms, are what a change in the embeddings reaches directly."""
    moved = probe.run(lambda name, output: output.flip(-1) if name in embeddings else output)
    norms = list(plain.norm_outputs)
    on_stream = {n for n in norms if not moved.norm_outputs[n].equal(plain.norm_outputs[n])}
    by_parameter = {}
    for name, inputs in plain.inputs.items():
        if not inputs.equal(moved.inputs[name]):
            earlier = reversed(norms[: plain.norms_before[name]])
            latest = next((norm for norm in earlier if norm in on_stream), None)
            by_parameter[layout.layers[name].weight.parameter] = latest
    # By parameter, so that an expert without a token goes with the others.
    return {
        name: by_parameter[layer.weight.parameter]
        for name, layer in layout.layers.items()
        if layer.weight.parameter in by_parameter
    }


def find_value_heads(layout: Layout, probe: Probe) -> list[ValueHeads]:
    """Those of the attention modules in which a rotated head comes out rotated."""
    # With all outputs at zero, attention's result has a gradient in the values alone.
    silent = probe.run(lambda name, output: 0 * output if name in layout.layers else output)
    heads = getattr(layout.model.config.get_text_config(), "num_attention_heads", 1)
    guesses = []
    for module in layout.attentions:
        inside = [name for name in silent.outputs if name.startswith(f"{module}.")]
        if len(inside) > 1 and (guess := _guess(silent, inside[:-1], inside[-1], heads)):
            guesses.append(guess)

    by_producer = {guess.producer: guess for guess in guesses}
    rotations = {guess.size: Orthogonal(guess.size, guess.size, 0) for guess in guesses}

    def rotate_values(name: str, output: Tensor) -> Tensor:
        if not (guess := by_producer.get(name)):
            return output
        rotated = _HUGE * rotations[guess.size](output[..., guess.rows])
        return output.index_copy(-1, guess.rows, rotated)

    plain, rotated = probe.run().inputs, probe.run(rotate_values).inputs
    return [
        guess
        for guess in guesses
        if _agree(rotated[guess.consumer] / _HUGE, rotations[guess.size](plain[guess.consumer]))
    ]


@torch.enable_grad()
def _guess(silent: Trace, producers: list[str], consumer: str, heads: int) -> ValueHeads | None:
    result, leaves = silent.inputs[consumer], [silent.outputs[name] for name in producers]
    gradients = torch.autograd.grad(result.sum(), leaves, allow_unused=True)
    size = result.shape[-1] // heads
    for name, gradient in zip(producers, gradients, strict=True):
        if gradient is not None and gradient.any():
            (rows,) = gradient.flatten(0, -2).any(0).nonzero(as_tuple=True)
            return ValueHeads(name, rows, consumer, size) if len(rows) % size == 0 else None
    return None


@torch.no_grad()
def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool(found.dist(expected) <= _TOLERANCE * expected.norm())
