"""Forwards in stages, for experts that do not follow transformers' interface."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import LayerCall, Layout


def run_batched_experts(layout: Layout, name: str, experts: Any, hidden_states: Tensor) -> Tensor:
    """Each expert is given every token, times its router's weight. That is zero for most."""
    states = hidden_states.view(len(experts.down_proj), -1, hidden_states.shape[-1])
    is_routed = states.detach().any(-1)
    owners, tokens = is_routed.nonzero(as_tuple=True)
    counts = is_routed.sum(1).tolist()
    routed = zip(states[owners, tokens].split(counts), tokens.split(counts), strict=True)
    calls = [
        LayerCall((f"{name}.{expert}.gate_proj", f"{name}.{expert}.up_proj"), *part)
        for expert, part in enumerate(routed)
    ]
    calls = [
        replace(
            calls[expert], layers=(f"{name}.{expert}.down_proj",), inputs=experts.act_fn(gate) * up
        )
        for expert, (gate, up) in enumerate(layout.run_layers(calls))
    ]
    outputs = torch.cat([output for (output,) in layout.run_layers(calls)]).to(states.dtype)
    return torch.zeros_like(states).index_put_((owners, tokens), outputs).flatten(0, 1)


class Routing(list[int]):
    """A router's numbers of tokens by expert, which also say what tokens those are."""

    tokens: Tensor
    weights: Tensor


def keep_routing(_router: Any, _inputs: Any, output: tuple[Any, ...]) -> tuple[Any, ...]:
    """Several passes may be between a router and its experts, so each carries its own."""
    order, tokens, weights, counts, logits = output
    routing = Routing(counts)
    routing.tokens, routing.weights = tokens, weights
    return order, tokens, weights, routing, logits


def run_stack(layout: Layout, name: str, inputs: Tensor, routing: Routing) -> Tensor:
    """One matrix for each expert, whose tokens come in runs."""
    runs = (part.split(list(routing)) for part in (inputs, routing.tokens, routing.weights))
    calls = [
        LayerCall((f"{name}.{expert}.proj",), *part)
        for expert, part in enumerate(zip(*runs, strict=True))
    ]
    return torch.cat([output for (output,) in layout.run_layers(calls)])
