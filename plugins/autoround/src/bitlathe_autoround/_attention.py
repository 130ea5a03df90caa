"""Causal attention on a CPU that skips most of the masked half.

torch's kernel skips only whole tiles of 512 keys, so it computes all of a short sequence's square.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

_STRIPS = 4
_LENGTHS_THAT_GAIN = range(256, 1025)


class AttentionInStrips(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        if func is scaled_dot_product_attention and len(args) == 3 and options.get("is_causal"):
            query, key, value = args
            short = query.shape[-2] == key.shape[-2] and key.shape[-2] in _LENGTHS_THAT_GAIN
            if query.is_cpu and short and options.get("attn_mask") is None:
                return _in_strips(query, key, value, options)
        return func(*args, **options)


def _in_strips(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    if options.pop("enable_gqa", False):
        # The backward pass shares its work by key head, and a few of them share out unevenly.
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    mask = query.new_full((query.shape[-2],) * 2, -torch.inf).triu_(1)
    strips, end = [], 0
    for strip in query.chunk(_STRIPS, -2):
        start, end = end, end + strip.shape[-2]
        options |= {"is_causal": False, "attn_mask": mask[start:end, :end]}
        seen = key[..., :end, :], value[..., :end, :]
        strips.append(scaled_dot_product_attention(strip, *seen, **options))
    return torch.cat(strips, -2)
