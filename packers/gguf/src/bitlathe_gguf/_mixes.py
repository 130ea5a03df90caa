"""Which type each layer gets, as `llama-quantize` decides without an importance matrix."""

from dataclasses import dataclass, replace
from typing import Any

from bitlathe.contracts import Plan, PlannedLayer
from bitlathe.errors import RecipeError
from bitlathe_gguf._architecture import EMBEDDINGS, HEAD, declared, language_config, place_of
from bitlathe_gguf._blocks import SCHEMES, TYPE_NAMES
from bitlathe_gguf._types import BLOCK_TYPES, FLOAT_MIXES, MIXES, PRESETS, SUPER_BLOCK

# For a width that is no multiple of 256.
_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
# For a layer that is given only a number of bits: the first that fits its width.
_BY_BITS = {
    2: ("Q2_K",),
    3: ("Q3_K",),
    4: ("Q4_K", "Q4_0"),
    5: ("Q5_K", "Q5_0"),
    6: ("Q6_K",),
    8: ("Q8_0",),
}
_IQ4 = ("IQ4_NL", "IQ4_XS")
_RAISED_WITH_8_EXPERTS = ("Q2_K", "Q3_K_S", "Q3_K_M", "Q4_K_S", "Q4_K_M", *_IQ4)


@dataclass(frozen=True)
class _Block:
    """What the rules ask about a layer's place."""

    number: int
    depth: int
    queries_per_key: int
    experts: int

    @classmethod
    def of(cls, number: int, config: Any) -> "_Block":
        heads = config.num_attention_heads
        shared = heads // (declared(config, "num_key_value_heads") or heads)
        experts = declared(config, "num_local_experts") or 0
        return cls(number, config.num_hidden_layers, shared, experts)

    @property
    def is_early(self) -> bool:
        return self.number < self.depth // 8

    @property
    def is_favoured(self) -> bool:
        """The first and last eighths, and every third block between."""
        is_late = self.number >= 7 * self.depth // 8
        return self.is_early or is_late or (self.number - self.depth // 8) % 3 == 2


def _values(mix: str, block: _Block) -> str | None:
    if block.experts == 8:
        return "Q8_0"
    has_few_keys = block.queries_per_key >= 4
    raised = {
        "Q2_K": "Q4_K" if has_few_keys else "Q3_K",
        "Q3_K_M": "Q5_K" if block.number < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if block.number < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if block.is_favoured else None),
        **dict.fromkeys(_IQ4, "Q5_K" if has_few_keys else None),
    }.get(mix)
    is_70b = block.depth == 80 and block.queries_per_key > 1
    return "Q5_K" if is_70b and (raised or MIXES[mix]) in ("Q3_K", "Q4_K") else raised


def _keys(mix: str, block: _Block) -> str | None:
    return "Q8_0" if block.experts == 8 else None


def _attention_output(mix: str, block: _Block) -> str | None:
    if block.experts == 8:
        return "Q5_K" if mix in _RAISED_WITH_8_EXPERTS else None
    return {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(mix)


def _down(mix: str, block: _Block) -> str | None:
    return {
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if block.number < block.depth // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if block.is_favoured else None),
        **dict.fromkeys(("Q4_K_S", *_IQ4), "Q5_K" if block.is_early else None),
    }.get(mix)


_RULES = {
    "attn_v": _values,
    "attn_qkv": _values,
    "attn_k": _keys,
    "attn_output": _attention_output,
    "ffn_down": _down,
    "ffn_down_exps": _down,
}


def mix_layers(plan: Plan, tables: str | None) -> list[PlannedLayer]:
    """`tables` is the value of --gguf-embeddings."""
    recipe = plan.recipe
    if tables and recipe.embedding_bits:
        raise RecipeError("Give only one of --gguf-embeddings and --embedding-bits.")
    if recipe.mix and recipe.mix not in FLOAT_MIXES:
        preset = PRESETS[recipe.mix]
        if (recipe.bits, recipe.number_type or "int") != (preset.bits, preset.number_type):
            raise RecipeError(f"{recipe.mix} fixes the bits and the type: choose another --scheme.")
    return [
        _fitted(_mixed(plan, layer, tables)) if layer.scheme else layer for layer in plan.layers
    ]


def _mixed(plan: Plan, layer: PlannedLayer, tables: str | None) -> PlannedLayer:
    recipe, rule, place = plan.recipe, layer.rule, place_of(layer.spec.name, plan.layout)
    assert layer.scheme and place
    mix, (role, *_) = recipe.mix, place.roles
    is_table = role in (EMBEDDINGS, HEAD)
    is_sized = bool(rule and (rule.bits or rule.number_type))
    if is_sized or (is_table and recipe.embedding_bits):
        names_type = rule and rule.number_type and layer.scheme in TYPE_NAMES
        is_plain = not (mix or role == EMBEDDINGS or recipe.embedding_bits)
        return layer if names_type or is_plain else _by_bits(layer)
    if is_table:
        return _table(plan, layer, role, tables)
    if mix and role in _RULES and place.block is not None:
        block = _Block.of(place.block, language_config(plan.layout))
        if raised := _RULES[role](mix, block):
            return replace(layer, scheme=SCHEMES[raised], reason=f"as in {mix}")
    return layer


def _table(plan: Plan, layer: PlannedLayer, role: str, tables: str | None) -> PlannedLayer:
    mix = plan.recipe.mix
    if role == HEAD and not mix and (plan.recipe.lm_head or layer.rule):
        return layer
    if tables == "float" or (mix in FLOAT_MIXES and not tables):
        return PlannedLayer(
            layer.spec, None, "--gguf-embeddings float" if tables else f"as in {mix}"
        )
    if tables or not mix or mix == "Q8_0":
        return replace(layer, scheme=SCHEMES["Q8_0"])
    gives_logits = role == HEAD or plan.layout.is_tied
    return replace(layer, scheme=SCHEMES["Q6_K" if gives_logits else MIXES[mix]])


def _by_bits(layer: PlannedLayer) -> PlannedLayer:
    assert layer.scheme
    if not (names := _BY_BITS.get(layer.scheme.bits)):
        raise RecipeError(f"GGUF has no type of {layer.scheme.bits} bits for {layer.spec.name}.")
    fitting = (name for name in names if layer.spec.shape[1] % BLOCK_TYPES[name].weights == 0)
    return replace(layer, scheme=SCHEMES[next(fitting, names[0])])


def _fitted(layer: PlannedLayer) -> PlannedLayer:
    name = layer.scheme and TYPE_NAMES.get(layer.scheme)
    if name not in _FALLBACKS or layer.spec.shape[1] % SUPER_BLOCK == 0:
        return layer
    reason = f"{_FALLBACKS[name]}, as {name} needs a width in multiples of {SUPER_BLOCK}"
    return replace(layer, scheme=SCHEMES[_FALLBACKS[name]], reason=reason)
