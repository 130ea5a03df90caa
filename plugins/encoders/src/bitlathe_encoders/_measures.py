"""What each kind of head is judged by. Each takes the source's outputs, then the checkpoint's."""

import torch
from torch import Tensor

from bitlathe.contracts import Measure

_NEIGHBOURS = 10
# The very nearest changes two to three times as often as one of the ten.
_KEPT_LIMITS = (0.98, 0.96, 0.8, 0.2)
# Finding a neighbour gets harder among more texts, so many are searched in pools of at most this.
_POOL = 512
_ERROR_LIMITS = (0.05, 0.2, 0.5)
# An error as large as the spread is that of always answering with the mean.
_NO_BETTER_THAN_THE_MEAN = 1.0
_LABEL_LIMITS = (0.95, 0.85, 0.6)
_NO_BETTER_THAN_CHANCE = 0.2
# Where the text hardly ever gets another label, one changed label must not count as all of them.
_LEAST_CHANGES_BY_CHANCE = 20
# The source is sure if its best logit leads by this on average, which is odds of e to 1.
_SURE_LEAD = 1.0


def of_embeddings(expected: Tensor, found: Tensor) -> list[Measure]:
    kept = []
    for source_pool, pool in zip(pools(expected), pools(found), strict=True):
        count = min(_NEIGHBOURS, max(len(pool) // _NEIGHBOURS, 1))
        wanted, got = (cosines(each).topk(count).indices for each in (source_pool, pool))
        kept.append((wanted[:, :, None] == got[:, None, :]).any(-1).double().mean(-1))
    return [Measure("Neighbours kept", float(torch.cat(kept).mean()), _KEPT_LIMITS)]


def of_scores(expected: Tensor, found: Tensor) -> list[Measure]:
    """[texts, outputs]. Each output may have a unit of its own, so the worst one counts."""
    errors = map(_error_over_spread, expected.T, found.T)
    limits = (*_ERROR_LIMITS, _NO_BETTER_THAN_THE_MEAN)
    return [Measure("Error over the scores' spread", max(errors), limits)]


def of_one_label(expected: Tensor, found: Tensor) -> list[Measure]:
    """[cases, labels], of which each case gets one."""
    return of_label_sets(expected[:, None], found[:, None])


def of_label_sets(expected: Tensor, found: Tensor) -> list[Measure]:
    """[cases, questions, answers]: the logits of each answer."""
    best, second = expected.topk(2).values.unbind(-1)
    is_sure = float((best - second).mean()) > _SURE_LEAD
    limits = (*_LABEL_LIMITS, _NO_BETTER_THAN_CHANCE) if is_sure else _LABEL_LIMITS
    # The logits show damage also where the text brings out only one of the labels.
    error = _error_over_spread(*(each - each.mean(-1, keepdim=True) for each in (expected, found)))
    return [
        Measure("Agreement beyond chance", _kappa(expected, found), limits),
        Measure("Error over the logits' spread", error, _ERROR_LIMITS),
    ]


def of_spans(expected: Tensor, found: Tensor) -> list[Measure]:
    """[questions, 2]: where each answer starts and ends."""
    same = (expected == found).all(-1).double().mean()
    return [Measure("Same answer", float(same), (0.9, 0.7, 0.4))]


def pools(embeddings: Tensor) -> tuple[Tensor, ...]:
    return embeddings.tensor_split(-(-len(embeddings) // _POOL))


def cosines(embeddings: Tensor) -> Tensor:
    """[texts, texts - 1]: of each with all the others."""
    units, count = torch.nn.functional.normalize(embeddings), len(embeddings)
    return (units @ units.T)[~torch.eye(count, dtype=torch.bool)].view(count, -1)


def _error_over_spread(expected: Tensor, found: Tensor) -> float:
    spread = (expected - expected.mean(0)).norm()
    return float(expected.dist(found) / spread.clamp(min=1e-30))


def _kappa(expected: Tensor, found: Tensor) -> float:
    """Cohen's. Plain agreement is high for a model that gives every case the commonest label."""
    wanted, got = expected.argmax(-1), found.argmax(-1)
    shares = [
        torch.nn.functional.one_hot(picks, expected.shape[-1]).double().mean(0)
        for picks in (wanted, got)
    ]
    changes_by_chance = len(wanted) * float((1 - (shares[0] * shares[1]).sum(-1)).sum())
    changes = int((wanted != got).sum())
    return 1 - changes / max(changes_by_chance, _LEAST_CHANGES_BY_CHANCE)
