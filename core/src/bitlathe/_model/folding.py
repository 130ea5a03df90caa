"""Move scales along links, from a producer's channels to its consumers' columns."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from bitlathe._model.model import Model
from bitlathe.contracts import Layout, Link, Slot

Rescaling = tuple[Link, Tensor]
"""A link, and a scale for each of its consumers' columns."""


def fold(parameters: Mapping[str, Tensor], layout: Layout, rescalings: Iterable[Rescaling]) -> None:
    """Changes `parameters` in place."""
    for link, scales in rescalings:
        weight, *biases = (
            slot.view(parameters[slot.parameter]) for slot in _producer_slots(layout, link)
        )
        scales = scales.to(weight.device)
        divisors = weight.new_ones(len(weight))
        divisors[torch.tensor(link.channels, device=weight.device)] = scales
        if weight.ndim == 1:
            weight.add_(link.shift).div_(divisors).sub_(link.shift)
        else:
            weight.div_(divisors[:, None])
        for bias in biases:
            bias.div_(divisors)
        for name in link.consumers:
            slot = layout.layers[name].weight
            slot.view(parameters[slot.parameter]).mul_(scales)


def storable(parameters: Mapping[str, Tensor], model: Model, link: Link, scales: Tensor) -> Tensor:
    """The nearest scales that leave a norm's weight exact in its stored type.

    Rounding it afterwards would change the output, and where it is 1 + w, by a lot.
    """
    name = f"{link.producer}.weight"
    if link.producer in model.layout.layers:
        return scales
    gains = parameters[name].cpu()[torch.tensor(link.channels)] + link.shift
    stored = (gains / scales - link.shift).to(model.stored_dtype(name)).float() + link.shift
    exact = gains / stored
    return torch.where(exact.isfinite() & (exact > 0), exact, 1.0)


def round_folded(
    parameters: Mapping[str, Tensor], model: Model, rescalings: Sequence[Rescaling]
) -> dict[str, Tensor]:
    """Round what `fold` has changed to its stored type, in place, and return it."""
    names = touched(model.layout, [link for link, _ in rescalings])
    return {name: parameters[name].copy_(model.as_stored(name, parameters[name])) for name in names}


def touched(layout: Layout, links: Iterable[Link]) -> set[str]:
    """The parameters that folding along these links changes."""
    names = set()
    for link in links:
        names |= {slot.parameter for slot in _producer_slots(layout, link)}
        names |= {layout.layers[name].weight.parameter for name in link.consumers}
    return names


def _producer_slots(layout: Layout, link: Link) -> list[Slot]:
    """Its weight, then any bias."""
    if spec := layout.layers.get(link.producer):
        return [spec.weight, *filter(None, [spec.bias])]
    names = [f"{link.producer}.weight", f"{link.producer}.bias"]
    return [Slot(name) for name in names if name in layout.sources]
