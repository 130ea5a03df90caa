"""The layers that vLLM and SGLang merge into one matrix. A sweep compares this with their code."""

from bitlathe.contracts import Layout

_QKV = ("q_proj", "k_proj", "v_proj")
# Siblings with these conventional names, by the name of the matrix that they become.
_USUAL = {
    "qkv_proj": _QKV,
    "gate_up_proj": ("gate_proj", "up_proj", "c_fc_0", "c_fc_1"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
# These go first, in any module that has all of their parts.
_WHOLE_SETS = {
    "w13": ("w1", "w3"),
    "qkvr": (*_QKV, "r_proj"),
    "proj": ("q_proj", "k_proj", "v_proj_current", "v_proj_delayed"),
    "in_proj_qkvgfab": (*_QKV, "b_proj", "forget_gate.f_a_proj"),
}
# The same, where other families have these names and leave them apart.
_FAMILY_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "bailing_hybrid": {"qkvb_proj": (*_QKV, "b_proj")},
    "beam": {"qkv_gate_proj": (*_QKV, "gate_proj")},
    "deepseek_v4": {"fused_wqa_wkv": ("q_a_proj", "kv_proj")},
    "olmo_hybrid": {"in_proj_qkvz": (*_QKV, "g_proj")},
    "qwen": {"gate_up_proj": ("w1", "w2")},
}
# Parts of sparse attention, which the servers merge too, but only in float.
_FLOAT_ONLY = (
    ".indexer.wk",
    ".indexer.weights_proj",
    ".indexer.scorer.weights_proj",
    ".compressor.kv_proj",
    ".compressor.gate_proj",
    ".compressor.indexer.kv_proj",
    ".compressor.indexer.gate_proj",
)
# The names above are vLLM's.
SGLANG_NAMES = {
    "fused_qkv_a_proj": "fused_qkv_a_proj_with_mqa",
    "fused_wqa_wkv": "wqkv_a",
    "in_proj_qkvgfab": "qkv_proj",
    "qkv_gate_proj": "qkv_proj",
    "w13": "gate_up_proj",
}


def mark_fused(layout: Layout) -> None:
    family = layout.model.config.get_text_config().model_type
    whole_sets = _WHOLE_SETS | _FAMILY_SETS.get(family, {})
    parents = dict.fromkeys(name.rpartition(".")[0] for name in layout.layers)
    for parent in parents:
        for fused, parts in whole_sets.items():
            if all(f"{parent}.{part}" in layout.layers for part in parts):
                _fuse(layout, parent, fused, parts)
        for fused, parts in _USUAL.items():
            _fuse(layout, parent, fused, parts)
    for layer in layout.layers.values():
        if layer.name.endswith(_FLOAT_ONLY):
            layer.float_reason = "servers run it only in float"


def _fuse(layout: Layout, parent: str, fused: str, parts: tuple[str, ...]) -> None:
    for part in parts:
        layer = layout.layers.get(f"{parent}.{part}")
        if layer and not layer.fused_into:
            layer.fused_into = f"{parent}.{fused}"
