"""Turn waiting passes into the samples that an algorithm's statistics take."""

from collections.abc import Iterator
from dataclasses import fields, replace

import torch
from torch import Tensor

from bitlathe._engine.passes import Pass
from bitlathe._engine.trace import ResidualLink
from bitlathe.contracts import LayerCall, Sample

# With fewer tokens, adding to the totals would cost more than joining the samples does.
_WORTHWHILE_TOKENS = 512, 2048


def calls_by_layer(waiting: Pass) -> dict[str, LayerCall]:
    return {name: call for call in waiting.calls for name in call.layers}


def make_sample(call: LayerCall, reference: LayerCall | None, paired: bool) -> Sample:
    inputs = _rows(call.inputs)
    if not paired:
        return Sample(inputs, call.token_weights)
    if (
        reference is not None
        and call.tokens is None
        and reference.inputs.shape == call.inputs.shape
    ):
        return Sample(inputs, call.token_weights, _rows(reference.inputs))
    # The two models may route a token differently. Without a partner it stands for itself.
    if (
        not reference
        or reference.tokens is None
        or call.tokens is None
        or not len(reference.tokens)
    ):
        return Sample(inputs, call.token_weights, inputs)
    places = torch.searchsorted(reference.tokens, call.tokens).clamp_(max=len(reference.tokens) - 1)
    has_partner = reference.tokens.index_select(0, places) == call.tokens
    partners = reference.inputs.index_select(0, places).where(has_partner[:, None], inputs)
    return Sample(inputs, call.token_weights, partners)


def with_residual(sample: Sample, link: ResidualLink, own: Pass, reference: Pass) -> Sample:
    return replace(
        sample,
        residual=_rows(own.entries[link.entry]) / link.gain,
        reference_residual=_rows(reference.entries[link.entry]) / link.gain,
    )


class Gatherer:
    """Joins small samples into ones that are worth a matrix product."""

    def __init__(self) -> None:
        self._parts: list[Sample] = []

    def add(self, sample: Sample) -> Iterator[Sample]:
        if len(sample.inputs):
            self._parts.append(sample)
        least = min(max(sample.inputs.shape[1] // 4, _WORTHWHILE_TOKENS[0]), _WORTHWHILE_TOKENS[1])
        if sum(len(part.inputs) for part in self._parts) >= least:
            yield from self.flush()

    def flush(self) -> Iterator[Sample]:
        parts, self._parts = self._parts, []
        if len(parts) > 1:
            columns = [[getattr(part, f.name) for part in parts] for f in fields(Sample)]
            parts = [Sample(*(None if c[0] is None else torch.cat(c) for c in columns))]  # type: ignore[arg-type]
        yield from parts


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])
