"""The experts' forward in two stages, so that all experts can be solved side by side."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import LayerCall, Layout


def run_experts(
    layout: Layout,
    name: str,
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    choices = top_k_index.flatten()
    by_expert = choices.argsort(stable=True)
    # Unlike `bincount`, this waits for the device just once.
    tally = choices.new_zeros(len(experts.down_proj))
    counts = tally.scatter_add_(0, choices, torch.ones_like(choices)).tolist()
    tokens = by_expert // top_k_index.shape[-1]
    weights = top_k_weights.flatten()[by_expert]
    leaves = ("gate_proj", "up_proj") if experts.has_gate else ("up_proj",)
    states = _as_multiplied(hidden_states)
    routed = (part.split(counts) for part in (states.index_select(0, tokens), tokens, weights))
    calls = [
        LayerCall(tuple(f"{name}.{expert}.{leaf}" for leaf in leaves), *part)
        for expert, part in enumerate(zip(*routed, strict=True))
    ]
    activations = _activate_all(experts, layout.run_layers(calls), counts)
    calls = [
        replace(call, layers=(f"{name}.{expert}.down_proj",), inputs=activations[expert])
        for expert, call in enumerate(calls)
    ]
    del routed, states
    outputs: Sequence[Tensor] = [output for (output,) in layout.run_layers(calls)]
    if getattr(experts, "has_post_expert_norm", False):
        normed = experts._apply_post_expert_norm(torch.cat(list(outputs)), choices[by_expert])
        outputs = normed.split(counts)
    if hidden_states.is_cpu:
        result = torch.zeros_like(hidden_states)
        for own in zip(outputs, tokens.split(counts), weights.split(counts), strict=True):
            _add_expert(result, *own)
        return result
    # Summing each token's choices in a fixed order gives the same bits every time on a GPU.
    weighted = (torch.cat(list(outputs)) * weights[:, None]).index_select(0, by_expert.argsort())
    return weighted.unflatten(0, top_k_index.shape).sum(1).to(hidden_states.dtype)


def _add_expert(result: Tensor, outputs: Tensor, tokens: Tensor, weights: Tensor) -> None:
    result.index_add_(0, tokens, (outputs * weights[:, None]).to(result.dtype))


def _as_multiplied(states: Tensor) -> Tensor:
    """With mixed precision, cast each token once and not once for each of its experts."""
    kind = states.device.type
    return states.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else states


def _activate_all(experts: Any, outputs: list[list[Tensor]], counts: list[int]) -> Sequence[Tensor]:
    """A CPU is faster on one expert at a time, which stays in its cache."""
    if outputs[0][0].is_cpu:
        return [_activate(experts, own) for own in outputs]
    joined = [torch.cat(parts) for parts in zip(*outputs, strict=True)]
    return _activate(experts, joined).split(counts)


def _activate(experts: Any, outputs: list[Tensor]) -> Tensor:
    if not experts.has_gate:
        return experts.act_fn(outputs[0])
    return experts._apply_gate(torch.cat(outputs, -1))
