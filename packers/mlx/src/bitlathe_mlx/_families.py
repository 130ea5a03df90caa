"""The model types that the tests run in mlx-lm, and what its code for each takes for granted."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_ANY_ROPE = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")


@dataclass(frozen=True)
class Family:
    needs: Mapping[str, tuple[Any, ...]]
    """The fields that it ignores, and the values with which that does no harm."""
    rope_types: tuple[str, ...] = ("default",)
    reads_head_dim: bool = False
    """If not, it divides the width by the number of heads."""


_SILU = {"hidden_act": ("silu", "swish")}
_NO_BIAS = {"attention_bias": (False,)}
_GEMMA = {
    "hidden_activation": ("gelu_pytorch_tanh", "gelu", "gelu_new", "gelu_fast"),
    "use_bidirectional_attention": (False, None),
    **_NO_BIAS,
}
FAMILIES = {
    "llama": Family(_SILU, _ANY_ROPE, reads_head_dim=True),
    "mistral": Family(_SILU, _ANY_ROPE, reads_head_dim=True),
    "mixtral": Family(_SILU),
    "qwen2": Family(_SILU, _ANY_ROPE),
    "qwen3": Family({**_SILU, **_NO_BIAS}, _ANY_ROPE, reads_head_dim=True),
    "qwen3_moe": Family({**_SILU, **_NO_BIAS}, reads_head_dim=True),
    "gemma2": Family(_GEMMA, reads_head_dim=True),
    "gemma3_text": Family(
        {**_GEMMA, "final_logit_softcapping": (None,)}, _ANY_ROPE, reads_head_dim=True
    ),
    "phi3": Family(_SILU, ("default", "longrope")),
    "granite": Family(_SILU, _ANY_ROPE),
    "granitemoe": Family(_SILU, _ANY_ROPE),
    "granitemoehybrid": Family(_SILU),
}


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
