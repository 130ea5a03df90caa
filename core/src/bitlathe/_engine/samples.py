"""Turn waiting passes into the samples that an algorithm's statistics take."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace

import torch
from torch import Tensor

from bitlathe._engine.passes import Pass
from bitlathe._engine.stacks import Stacks, per_row
from bitlathe._engine.trace import ResidualLink
from bitlathe.contracts import LayerCall, Sample, Statistics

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


def join_routed(calls: Sequence[LayerCall | None]) -> LayerCall | None:
    """Several experts' calls as one, in which each expert's tokens have numbers of their own."""
    tokens = [call.tokens for call in calls if call and call.tokens is not None]
    if len(tokens) < len(calls):
        return None
    shifts = [number << 32 for number in range(len(calls))]
    numbers = torch.cat(tokens) + per_row(shifts, list(map(len, tokens)), tokens[0].device)
    inputs = torch.cat([call.inputs for call in calls if call])
    weights = [call.token_weights for call in calls if call and call.token_weights is not None]
    return LayerCall((), inputs, numbers, torch.cat(weights) if weights else None)


def add_stacked(
    statistics: Sequence[Statistics], sample: Sample, counts: Sequence[int], most: int
) -> None:
    """Give each of `statistics` its run of the sample's rows, `most` of them in one launch."""
    stacks = Stacks(counts, most, sample.inputs.device)
    padded = {name: stacks.pad(rows) for name, rows in vars(sample).items() if rows is not None}
    for number, members in enumerate(stacks.members):
        stacked = Sample(**{name: parts[number] for name, parts in padded.items()})
        tokens = torch.tensor([counts[member] for member in members])
        for name, sums in statistics[0].stacked_sums(stacked, tokens).items():
            _add_each([statistics[member].totals for member in members], name, sums)


def _add_each(totals: Sequence[dict[str, Tensor]], name: str, sums: Tensor) -> None:
    for own in totals:
        if name not in own:
            own[name] = torch.zeros_like(sums[0])
    torch._foreach_add_([own[name] for own in totals], sums.unbind())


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
