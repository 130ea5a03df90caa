"""AutoRound (Cheng et al., 2023): signed-gradient descent on the error of the block's output."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Block, LayerSpec, QuantizedWeight
from bitlathe.hooks import hookimpl
from bitlathe_autoround import AutoRoundOptions
from bitlathe_autoround._attention import AttentionInStrips
from bitlathe_autoround._tunable import Tunable
from bitlathe_lathe import LatheOptions
from bitlathe_lathe.solver import solve_block


@dataclass(eq=False)
class AutoRound:
    options: AutoRoundOptions

    @hookimpl
    def bitlathe_quantize_block(self, block: Block) -> dict[str, QuantizedWeight]:
        options = self.options
        layers = self._start(block)
        vectors = {
            name: vector.clone().requires_grad_()
            for name, vector in block.vectors.items()
            if options.norm_bias_tuning
        }
        tensors = {**{name: layer.quantized for name, layer in layers.items()}, **vectors}
        # A vector moves in units of what would be a 4-bit step for it.
        units = {
            name: (vector.detach().abs().mean() / 8).clamp(min=0.01)
            for name, vector in vectors.items()
        }
        batches, mixed = _shuffled_batches(block), self._mixed_precision(block)

        for step in range(options.iters if block.batch_count else 0):
            for _ in range(options.gradient_accumulate_steps):
                self._add_gradients(block, next(batches), tensors, mixed)
            decay = 1 - step / options.iters
            for layer in layers.values():
                rate, clip_rate = self._rates(layer.scheme.bits)
                layer.step(rate * decay, clip_rate * decay)
            for name, vector in vectors.items():
                if vector.grad is not None:
                    vector -= (
                        (options.lr or 1 / options.iters) * decay * units[name] * vector.grad.sign()
                    )
                    vector.grad = None

        for name, vector in vectors.items():
            block.adjust(name, vector)
        return {name: layer.result(block.limits) for name, layer in layers.items()}

    @hookimpl
    def bitlathe_estimate_memory(self, layers: list[LayerSpec], batch_tokens: int) -> int:
        copies = 3 + self.options.warm_start
        saved_widths = sum(sum(layer.shape) for layer in layers if not layer.is_expert)
        return 4 * (copies * sum(layer.size for layer in layers) + 2 * batch_tokens * saved_widths)

    def _start(self, block: Block) -> dict[str, Tunable]:
        dtype = getattr(torch, self.options.scale_dtype or "", block.limits.scale_dtype)
        solved = solve_block(block, LatheOptions()) if self.options.warm_start else {}
        return {
            name: Tunable(
                layer.weight,
                solved.get(name) or block.observe(layer.weight, layer.scheme),
                layer.scheme,
                block.limits,
                dtype,
            )
            for name, layer in block.layers.items()
        }

    def _add_gradients(
        self, block: Block, batch: int, tensors: dict[str, Tensor], mixed: bool
    ) -> None:
        target = block.reference_output(batch)
        plain = not self.options.quantized_input
        with AttentionInStrips() if block.device.type == "cpu" else nullcontext():
            output = block.forward(batch, tensors, reference_inputs=plain, mixed_precision=mixed)
        if output.requires_grad:
            # The gradient of the weighted squared error, up to a factor that taking signs removes.
            gradient = (output.detach() - target) / _token_sizes(target)
            output.backward(gradient.to(output.dtype))

    def _rates(self, bits: int) -> tuple[float, float]:
        """The first steps for rounding and for clipping."""
        options = self.options
        rate = clip_rate = (
            options.lr or (2 if bits <= 3 and options.iters >= 1000 else 1) / options.iters
        )
        if options.warm_start:
            # A changed code undoes the sweep's compensation; a finer grid has less to gain.
            rate, clip_rate = options.lr or 0.0, min(0.4, 3.2 / 2**bits) / options.iters
        return rate, (options.minmax_lr or clip_rate) if options.minmax_tuning else 0.0

    def _mixed_precision(self, block: Block) -> bool:
        if block.device.type == "cpu":
            features = (
                torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
            )
            native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
        else:
            native = block.device.type != "cuda" or torch.cuda.is_bf16_supported(False)
        if self.options.amp and not native:
            block.note("this device has no bfloat16 units, so tuning ran in float32")
        return native and self.options.amp is not False


def _token_sizes(states: Tensor) -> Tensor:
    """Huge tokens drown the rest if unweighted, and count too little if divided by the square."""
    return states.float().square().mean(-1, keepdim=True).clamp(min=1e-12).sqrt()


def _shuffled_batches(block: Block) -> Iterator[int]:
    while True:
        yield from torch.randperm(block.batch_count, generator=block.generator).tolist()
