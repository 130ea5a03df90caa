"""Where mlx-lm's names for modules differ from those in transformers' checkpoints."""

import re
from typing import Any

_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)")
STACK = ".switch_mlp."
# In a Granite 4 model without experts. Two names share the layer's rows, half each.
_GRANITE_4 = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
}


def splits_mlp(model_config: Any) -> bool:
    return model_config.model_type == "granitemoehybrid" and not model_config.num_local_experts


def to_mlx(module: str, is_split: bool) -> tuple[list[str], int | None]:
    """The modules that take its rows, and its place in their stack if it is an expert's."""
    if expert := _EXPERT.fullmatch(module):
        return [f"{expert[1]}{STACK}{expert[3]}"], int(expert[2])
    for ending, own in _GRANITE_4.items() if is_split else ():
        if module.endswith(f".{ending}"):
            return [module.removesuffix(ending) + name for name in own], None
    return [module], None


def from_mlx(module: str, is_split: bool) -> tuple[str, list[str]]:
    """transformers' module, with `*` for any expert, and all of mlx-lm's that make it up."""
    for ending, own in _GRANITE_4.items() if is_split else ():
        for prefix in (module.removesuffix(name) for name in own if module.endswith(f".{name}")):
            return prefix + ending, [prefix + name for name in own]
    return module.replace(STACK, ".experts.*."), [module]
