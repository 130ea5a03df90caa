"""The loss whose squared gradients measure KL divergence, which is the Fisher information."""

import torch
from torch import Tensor


def sampled_log_loss(generator: torch.Generator, _batch: int, logits: Tensor) -> Tensor:
    """The cross entropy with the model's own samples as labels, as far as its gradient goes.

    Written in this way, it needs no graph of a softmax.
    """
    slopes = logits.detach().flatten(0, -2).softmax(-1)
    draws = torch.rand(len(slopes), 1, generator=generator).to(slopes.device)
    labels = torch.searchsorted(slopes.cumsum(-1), draws).clamp_(max=slopes.shape[1] - 1)
    slopes.scatter_(1, labels, slopes.gather(1, labels) - 1)
    return logits.flatten() @ slopes.flatten()
