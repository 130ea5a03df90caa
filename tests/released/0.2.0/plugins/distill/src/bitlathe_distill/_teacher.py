"""The source's predictions, kept compactly on disk, and the KL divergence from them.

Each token keeps its likeliest successors. All the others count as one outcome, the tail.
"""

import torch
from torch import Tensor

from bitlathe.contracts import Network

# Temporaries of the vocabulary's width are made for this many tokens at once.
_TOKENS_AT_ONCE = 64
_TINY = 1e-30


class Teacher:
    def __init__(self, network: Network, top: int) -> None:
        self._folder = network.folder
        for number, logits in network.forward(range(network.sequence_count)):
            parts = [_compact(rows, top) for rows in logits.split(_TOKENS_AT_ONCE)]
            torch.save(parts, self._folder / f"teacher-{number}.pt")
            del logits

    def divergence(self, number: int, logits: Tensor) -> float:
        """Summed over the sequence's tokens."""
        total = logits.new_zeros(())
        for rows, (ids, expected) in self._pairs(number, logits):
            found = _take_out(rows.softmax(-1), ids).clamp_(min=_TINY)
            total += (expected.xlogy(expected) - expected * found.log()).sum()
        return float(total)

    def loss(self, number: int, logits: Tensor) -> Tensor:
        """A scalar with the gradient of `divergence`, which needs no graph of a softmax."""
        slopes = logits.detach().softmax(-1)
        for rows, (ids, expected) in self._pairs(number, slopes):
            found = _take_out(rows, ids)
            # The tail's surplus is shared among its tokens as their probabilities are.
            rows.mul_(1 - expected[:, -1:] / found[:, -1:].clamp(min=_TINY))
            rows.scatter_(1, ids, (found - expected)[:, :-1])
        return logits.flatten() @ slopes.flatten()

    def _pairs(self, number: int, values: Tensor) -> list[tuple[Tensor, tuple[Tensor, Tensor]]]:
        parts = torch.load(self._folder / f"teacher-{number}.pt", weights_only=True)
        parts = [(ids.to(values.device).long(), own.to(values.device)) for ids, own in parts]
        return list(zip(values.split(_TOKENS_AT_ONCE), parts, strict=True))


def _compact(logits: Tensor, top: int) -> tuple[Tensor, Tensor]:
    ids = logits.topk(min(top, logits.shape[1]), sorted=False).indices
    return ids.int().cpu(), _take_out(logits.softmax(-1), ids).cpu()


def _take_out(probabilities: Tensor, ids: Tensor) -> Tensor:
    """Those of `ids`, and then the tail's. Only the tail's tokens are left in `probabilities`."""
    chosen = probabilities.gather(1, ids)
    tail = probabilities.scatter_(1, ids, 0.0).sum(1, keepdim=True)
    return torch.cat([chosen, tail], 1)
