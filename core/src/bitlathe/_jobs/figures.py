"""The figures of a score, from the predictions of a checkpoint and of its source."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from bitlathe.contracts import Prediction, Quality, Task

_CASES_AT_ONCE = 64
CEILING = 1e9
"""Stands for any larger figure, and for NaN, which JSON cannot hold."""

Figures = dict[str, Tensor]
"""Each holds a value for every case, such as a token."""


def case_figures(expected: Prediction, found: Prediction) -> Figures:
    width, parts = min(expected.logits.shape[1], found.logits.shape[1]), []
    for start in range(0, len(found.logits), _CASES_AT_ONCE):
        rows = slice(start, start + _CASES_AT_ONCE)
        p, q = (each.logits[rows, :width].log_softmax(-1) for each in (expected, found))
        # A choice that the source rules out adds nothing, though its logarithm is infinite.
        chances = p.exp()
        p = p.nan_to_num(neginf=0.0)
        part = {
            "kl": (chances * (p - q.nan_to_num(neginf=-CEILING))).sum(-1),
            "kl of a guess": (chances * p).sum(-1) + math.log(width),
            "agreement": chances.argmax(-1) == q.exp().argmax(-1),
        }
        if found.labels is not None:
            part["loss"] = -q.gather(1, found.labels[rows, None])[:, 0]
            part["source loss"] = -p.gather(1, found.labels[rows, None])[:, 0]
        parts.append(part)
    figures = _joined(parts)
    if found.embeddings is not None and expected.embeddings is not None:
        figures["cosine"] = torch.cosine_similarity(found.embeddings, expected.embeddings)
    if found.values is not None and expected.values is not None:
        figures |= {"values": found.values, "source values": expected.values}
    return figures


def summarise(figures: Sequence[Figures], task: Task | None) -> Quality:
    """Its `tokens` are the cases. What is not known from the predictions is left empty."""
    whole = _joined(figures)
    means = {name: float(values.mean()) for name, values in whole.items()}
    kl = whole["kl"]
    measures = []
    if task and task.measure and "values" in whole:
        measures = task.measure(whole["source values"], whole["values"])
    return Quality(
        tokens=len(kl),
        perplexity=_perplexity(means.get("loss")),
        source_perplexity=_perplexity(means.get("source loss")),
        kl_divergence=capped(means["kl"]),
        top1_agreement=means["agreement"],
        block_errors={},
        kl_standard_error=capped(_standard_error([part["kl"] for part in figures], means["kl"])),
        kl_p99=capped(float(kl.kthvalue(math.ceil(0.99 * len(kl))).values)),
        cosine_similarity=means.get("cosine"),
        kl_of_a_guess=means["kl of a guess"],
        measures=tuple(replace(each, value=capped(each.value)) for each in measures),
    )


def without_figures(fault: str) -> Quality:
    """The worst score, for a checkpoint that gives nothing to compare."""
    return Quality(
        tokens=0,
        perplexity=None,
        source_perplexity=None,
        kl_divergence=CEILING,
        top1_agreement=0.0,
        block_errors={},
        kl_p99=CEILING,
        fault=fault,
    )


def capped(figure: float) -> float:
    return figure if figure < CEILING else CEILING


def _joined(parts: Sequence[Figures]) -> Figures:
    return {name: torch.cat([part[name] for part in parts]).double() for name in parts[0]}


def _perplexity(loss: float | None) -> float | None:
    if loss is None:
        return None
    return math.exp(loss) if loss < math.log(CEILING) else CEILING


def _standard_error(sequences: Sequence[Tensor], mean: float) -> float:
    """A sequence's tokens are alike, so each counts as one draw. A lone one's count one by one."""
    draws: Iterable[Tensor] = sequences if len(sequences) > 1 else sequences[0].split(1)
    sums = torch.stack([(draw - mean).sum() for draw in draws])
    cases = sum(map(len, sequences))
    return math.sqrt(float(sums.square().sum()) * len(sums) / max(len(sums) - 1, 1)) / cases
