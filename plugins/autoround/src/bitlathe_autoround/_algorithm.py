"""AutoRound (Cheng et al., 2023): signed-gradient descent on the error of the block's output."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bitlathe.contracts import Block, LayerSpec, QuantizedWeight
from bitlathe.hooks import hookimpl
from bitlathe_autoround import AutoRoundOptions
from bitlathe_autoround._tunable import Tunable
from bitlathe_gptq.solver import Solution
from bitlathe_lathe import LatheOptions
from bitlathe_lathe.solver import solve_block

X = lambda k, d: float(os.environ.get(k, d))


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
                    vector -= self._rates(4)[0] * decay * units[name] * vector.grad.sign()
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
        solved = solve_block(block, LatheOptions(), True) if self.options.warm_start else {}
        layers = {}
        for name, layer in block.layers.items():
            if solution := solved.pop(name, None):
                grid, positions = solution.weight.grid, _positions(solution)
            else:
                grid, positions = block.observe(layer.weight, layer.scheme), None
            layers[name] = Tunable(layer.weight, grid, layer.scheme, block.limits, dtype, positions)
        return layers

    def _add_gradients(
        self, block: Block, batch: int, tensors: dict[str, Tensor], mixed: bool
    ) -> None:
        target = block.reference_output(batch)
        output = block.forward(
            batch, tensors, reference_inputs=not self.options.quantized_input, mixed_precision=mixed
        )
        if output.requires_grad:
            # The gradient of the squared error, up to a factor that taking signs removes.
            error = output.detach() - target
            if X("NORM", 0):
                error /= target.square().mean(-1, keepdim=True).clamp(min=1e-12)
            if X("CHAN", 0):
                error /= (
                    error.square().mean((0, 1), keepdim=True).pow(X("CHAN", 0)).clamp(min=1e-20)
                )
            if X("HUB", 0):
                c = X("HUB", 0) * error.square().mean().sqrt()
                error.clamp_(-c, c)
            output.backward(error.to(output.dtype))

    def _rates(self, bits: int) -> tuple[float, float]:
        options = self.options
        rate = options.lr or (2 if bits <= 3 and options.iters >= 1000 else 1) / options.iters
        return rate, (options.minmax_lr or rate) if options.minmax_tuning else 0.0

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


def _shuffled_batches(block: Block) -> Iterator[int]:
    while True:
        yield from torch.randperm(block.batch_count, generator=block.generator).tolist()


def _positions(solution: Solution) -> Tensor:
    """The codes, each leaning a little towards the value that it was rounded from."""
    weight = solution.weight
    assert solution.values is not None
    codes = weight.scheme.grouped(weight.codes.float()) - weight.grid.zeros[..., None]
    steps = weight.scheme.grouped(solution.values) / weight.grid.scales[..., None]
    return codes + X("LEAN", 0.5) * (steps - codes).clamp(-0.5, 0.5)
