"""Turn waiting passes into the samples that an algorithm's statistics take."""

from collections.abc import Iterator
from dataclasses import fields, replace

import torch
from torch import Tensor

from bitlathe._engine.passes import Pass
from bitlathe._engine.trace import ResidualLink
from bitlathe.contracts import LayerCall, Sample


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
    partners = inputs.clone()
    if reference and reference.tokens is not None and call.tokens is not None:
        shared = reference.inputs[torch.isin(reference.tokens, call.tokens)]
        partners[torch.isin(call.tokens, reference.tokens)] = shared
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
        # With fewer tokens, adding to the totals would cost more than joining the samples does.
        least = min(max(sample.inputs.shape[1] // 4, 512), 2048)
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
