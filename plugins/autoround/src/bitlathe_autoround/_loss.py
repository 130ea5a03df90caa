"""The loss that tuning lowers, and the test of whether it really did."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bitlathe.contracts import Block

FEWEST_TOKENS = 128
"""With fewer, too few are held out to tell a gain from overfitting."""

_AMPLE_TOKENS_PER_COLUMN = 8
_HELD_OUT_TOKENS = 512
_LEAST_STRIDE = 4  # holds out at most a quarter of the tokens
_MOST_BATCHES_SCORED = 32  # two passes over these cost about as much as 20 steps


@dataclass(frozen=True)
class Score:
    total: float
    held_out: Tensor
    """The loss of each token that tuning does not learn from."""

    def beats(self, start: "Score") -> bool:
        """Whether the loss fell overall, and on any held-out tokens by over a standard error."""
        gains = start.held_out - self.held_out
        generalizes = len(gains) < 2 or bool(gains.mean() > gains.std() / len(gains) ** 0.5)
        return generalizes and self.total < start.total


@dataclass(frozen=True)
class BlockLoss:
    """Each token's squared error in the block's output, divided by the token's size."""

    block: Block
    reference_inputs: bool
    mixed_precision: bool

    @cached_property
    def tokens(self) -> int:
        """How many calibration tokens reach the block."""
        batches = range(self.block.batch_count)
        return sum(self.block.reference_output(batch).shape[:-1].numel() for batch in batches)

    def add_gradients(self, batch: int, tensors: Mapping[str, Tensor]) -> None:
        output, target = self._output_and_target(batch, tensors)
        if not output.requires_grad:
            return
        # The loss's gradient, up to a factor that taking signs removes.
        gradient = (output.detach() - target) / _token_sizes(target)
        gradient[self._held_out] = 0
        output.backward(gradient.to(output.dtype))

    def score(self, tensors: Mapping[str, Tensor]) -> Score:
        detached = {name: tensor.detach() for name, tensor in tensors.items()}
        totals, held_out = [], []
        for batch in range(min(self.block.batch_count, _MOST_BATCHES_SCORED)):
            output, target = self._output_and_target(batch, detached)
            errors = output.float() - target
            losses = errors.square_().sum(-1, keepdim=True) / _token_sizes(target)
            losses = losses.flatten().cpu().double()
            totals.append(float(losses.sum()))
            held_out.append(losses[self._held_out])
        return Score(sum(totals), torch.cat(held_out))

    @cached_property
    def _held_out(self) -> slice:
        """Evenly spaced tokens of each batch. Whole rows would not do: there may be only one."""
        columns = max(layer.weight.shape[1] for layer in self.block.layers.values())
        if self.tokens >= _AMPLE_TOKENS_PER_COLUMN * columns:
            return slice(0)
        stride = max(_LEAST_STRIDE, self.tokens // _HELD_OUT_TOKENS)
        # Starting midway spares a row's first token, which is unlike all the others.
        return slice(stride // 2, None, stride)

    def _output_and_target(
        self, batch: int, tensors: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Both are [tokens, width]."""
        target = self.block.reference_output(batch)
        output = self.block.forward(
            batch,
            tensors,
            reference_inputs=self.reference_inputs,
            mixed_precision=self.mixed_precision,
        )
        with torch.enable_grad():
            return output.flatten(0, -2), target.flatten(0, -2)


def _token_sizes(states: Tensor) -> Tensor:
    """Huge tokens drown the rest if unweighted, and count too little if divided by the square."""
    return states.float().square().mean(-1, keepdim=True).clamp(min=1e-12).sqrt()
