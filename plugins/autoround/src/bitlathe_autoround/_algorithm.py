"""AutoRound (Cheng et al., 2023): signed-gradient descent on the error of the block's output."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from bitlathe.contracts import Block, LayerSpec, Panel, QuantizedWeight, has_bfloat16
from bitlathe.hooks import hookimpl
from bitlathe_autoround import AutoRoundOptions
from bitlathe_autoround._loss import FEWEST_TOKENS, BlockLoss, Score
from bitlathe_autoround._tunable import Tunable

Value = TypeVar("Value", Tensor, QuantizedWeight)

_RETREATS = 2
# A clip's step moves a group's largest weight by 2**(bits - 1) times as many grid steps.
_LARGEST_CLIP_STEP = 0.32


@dataclass(eq=False)
class AutoRound:
    options: AutoRoundOptions

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        layers = self._start(block)
        if not (self.options.iters and block.batch_count):
            return _by_layer(_starts(layers))
        vectors = {
            name: vector.clone().requires_grad_()
            for name, vector in block.vectors.items()
            if self.options.norm_bias_tuning
        }
        loss = BlockLoss(block, not self.options.quantized_input, self._mixed_precision(block))
        if loss.tokens < FEWEST_TOKENS:
            block.note(f"fewer than {FEWEST_TOKENS} calibration tokens, so it is not tuned")
            return _by_layer(_starts(layers))
        start = _score(loss, layers, _starts(layers))
        self._tune(loss, layers, vectors)

        # Tuning that overfits or overshoots has often gone the right way, only too far.
        for _ in range(1 + _RETREATS):
            results = {panel: layer.result(panel.limits) for panel, layer in layers.items()}
            for name, vector in vectors.items():
                block.adjust(name, vector)  # which rounds it to its stored type
            if _score(loss, layers, results).beats(start):
                return _by_layer(results)
            del results  # two sets would exceed the memory estimate
            for layer in layers.values():
                layer.retreat()
            for name, vector in vectors.items():
                vector.lerp_(block.vectors[name], 0.5)

        block.note("tuning brought no sure gain, so it is left as it was before tuning")
        for name in vectors:
            block.adjust(name, block.vectors[name])
        return _by_layer(_starts(layers))

    @hookimpl
    def bitlathe_estimate_memory(self, layers: list[LayerSpec], batch_tokens: int) -> int:
        copies = 3 + self.options.warm_start
        saved_widths = sum(sum(layer.shape) for layer in layers if not layer.is_expert)
        return 4 * (copies * sum(layer.size for layer in layers) + 2 * batch_tokens * saved_widths)

    def _start(self, block: Block) -> dict[Panel, Tunable]:
        dtype = getattr(torch, self.options.scale_dtype or "", block.limits.scale_dtype)
        weights = {name: layer.weight for name, layer in block.layers.items()}
        starts: Mapping[str, Any] = block.start or block.observe_layers(weights)
        return {
            panel: Tunable(
                panel.join(weights),
                panel.join(starts),
                panel.scheme,
                panel.limits,
                dtype,
            )
            for panel in block.panels(starts)
        }

    def _tune(
        self, loss: BlockLoss, layers: dict[Panel, Tunable], vectors: dict[str, Tensor]
    ) -> None:
        options = self.options
        # A vector moves in units of what would be a 4-bit step for it.
        units = {
            name: (vector.detach().abs().mean() / 8).clamp(min=0.01)
            for name, vector in vectors.items()
        }
        vector_rate = options.lr or options.unit_rate
        batches = _shuffled_batches(loss.block)
        for step in range(options.iters):
            for _ in range(options.gradient_accumulate_steps):
                loss.add_gradients(next(batches), _quantized(layers) | vectors)
            decay = 1 - step / options.iters
            for layer in layers.values():
                rate, clip_rate = self._rates(layer.scheme.bits, layer.is_warm)
                layer.step(rate * decay, clip_rate * decay)
            for name, vector in vectors.items():
                if vector.grad is not None:
                    vector -= vector_rate * decay * units[name] * vector.grad.sign()
                    vector.grad = None

    def _rates(self, bits: int, is_warm: bool) -> tuple[float, float]:
        """The first steps for rounding and for clipping."""
        options = self.options
        if is_warm:
            # A changed code undoes the sweep's compensation; a finer grid has less to gain.
            rate = options.lr or 0.0
            clip_rate = min(0.4, 3.2 / 2**bits) * options.unit_rate
        else:
            boost = 2 if bits <= 3 and options.iters >= 1000 else 1
            rate = options.lr or boost * options.unit_rate
            clip_rate = options.lr or min(rate, _LARGEST_CLIP_STEP / 2**bits)
        if not options.minmax_tuning:
            return rate, 0.0
        return rate, options.minmax_lr or clip_rate

    def _mixed_precision(self, block: Block) -> bool:
        native = has_bfloat16(block.device)
        if self.options.amp and not native:
            block.note("this device has no bfloat16 units, so tuning ran in float32")
        return native and self.options.amp is not False


def _starts(layers: dict[Panel, Tunable]) -> dict[Panel, QuantizedWeight]:
    return {panel: layer.start() for panel, layer in layers.items()}


def _by_layer(values: dict[Panel, Value]) -> dict[str, Value]:
    return {
        name: own for panel, whole in values.items() for name, own in panel.split(whole).items()
    }


@torch.enable_grad()
def _quantized(layers: dict[Panel, Tunable]) -> dict[str, Tensor]:
    return _by_layer({panel: layer.quantized for panel, layer in layers.items()})


def _score(
    loss: BlockLoss, layers: dict[Panel, Tunable], results: dict[Panel, QuantizedWeight]
) -> Score:
    """Score `results` as they would be stored, in the layers' own buffers to spare a copy."""
    for panel, layer in layers.items():
        layer.quantized.detach().copy_(results[panel].dequantize())
    return loss.score(_quantized(layers))


def _shuffled_batches(block: Block) -> Iterator[int]:
    while True:
        yield from torch.randperm(block.batch_count, generator=block.generator).tolist()
