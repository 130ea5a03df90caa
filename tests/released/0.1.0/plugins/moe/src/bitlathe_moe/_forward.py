"""The experts' forward in two stages, so that all experts can be solved side by side."""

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
    counts = choices.bincount(minlength=len(experts.down_proj)).tolist()
    tokens = by_expert // top_k_index.shape[-1]
    weights = top_k_weights.flatten()[by_expert]
    leaves = ("gate_proj", "up_proj") if experts.has_gate else ("up_proj",)
    routed = (
        part.split(counts) for part in (hidden_states.index_select(0, tokens), tokens, weights)
    )
    calls = [
        LayerCall(tuple(f"{name}.{expert}.{leaf}" for leaf in leaves), *part)
        for expert, part in enumerate(zip(*routed, strict=True))
    ]
    calls = [
        replace(call, layers=(f"{name}.{expert}.down_proj",), inputs=_activate(experts, outputs))
        for expert, (call, outputs) in enumerate(zip(calls, layout.run_layers(calls), strict=True))
    ]
    del routed
    outputs = torch.cat([output for (output,) in layout.run_layers(calls)])
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, choices[by_expert])
    # Summing each token's choices in a fixed order gives the same bits every time, on a GPU too.
    weighted = (outputs * weights[:, None]).index_select(0, by_expert.argsort())
    return weighted.unflatten(0, top_k_index.shape).sum(1).to(hidden_states.dtype)


def _activate(experts: Any, outputs: list[Tensor]) -> Tensor:
    if not experts.has_gate:
        return experts.act_fn(outputs[0])
    return experts._apply_gate(torch.cat(outputs, -1))
