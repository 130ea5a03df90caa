"""Every causal family in transformers, shrunk and quantized. Run it to rewrite the page."""

import copy
import re
import sys
import tempfile
import textwrap
from collections import defaultdict
from contextlib import suppress
from itertools import product
from pathlib import Path

import tiny
import torch
import transformers as tf
from readers import logit_error
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import bitlathe

PAGE = Path(__file__).resolve().parents[1] / "docs/families.md"
FAMILIES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WHOLE, PARTLY, REFUSED, UNTESTED = "Quantized whole", "Partly quantized", "Refused", "Not tested"
# Each size, and the names that families have for it.
SIZES = {
    64: "hidden_size n_embd d_model dim emb_dim embed_dim embedding_dim word_embed_proj_dim "
    "moe_intermediate_size expert_ffn_hidden_size shared_expert_intermediate_size lru_width "
    "shared_intermediate_size moe_shared_expert_intermediate_size attention_hidden_size",
    128: "intermediate_size n_inner ffn_dim ffn_hidden_size d_ff dff d_inner decoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size",
    2: "num_attention_heads n_head n_heads num_heads num_key_value_heads num_kv_heads "
    "decoder_attention_heads num_experts_per_tok moe_topk moe_k top_k_experts "
    "num_experts_per_token o_groups "
    "linear_num_key_heads linear_num_value_heads index_n_heads",
    32: "head_dim kv_channels d_head dim_head rotary_dim q_lora_rank kv_lora_rank qk_rope_head_dim "
    "qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim global_head_dim "
    "hidden_size_per_layer_input index_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num "
    "mamba_n_heads mamba_num_heads n_mamba_heads",
    16: "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_blocks "
    "n_shared_experts num_expert_group num_group index_kv_heads",
    tiny.VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
DEPTHS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {"mamba_d_head": 32, "mamba_head_dim": 32, "mamba_d_ssm": 128, "qk_head_dim": 64}
OWN_SETTINGS = {
    "mamba2": {"num_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "gemma4_text": {"num_kv_shared_layers": 0},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"window_size": 8},
    "xmod": {"default_language": "en_XX"},
}
_LARGEST = 5e6


def _small(name, value):
    if type(value) is not int:
        return value
    is_width = re.search("intermediate|_rank$|_ff$|ffn", name)
    return min(value, SMALL.get(name, 64 if is_width else value))


def _shrunk(settings, keeps_lists, fills_gaps):
    """A config's fields, with small sizes and as few blocks as still show every kind."""
    depth = next((settings[name] for name in DEPTHS if settings.get(name)), 0)
    by_block = [n for n, own in settings.items() if isinstance(own, list) and len(own) == depth]
    firsts = [settings[name].index(kind) for name in by_block for kind in settings[name]]
    kept = sorted({0, 1, *firsts})[:4] if keeps_lists else range(4)
    small = {}
    for name, value in settings.items():
        if name == "per_layer_config":
            continue
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value, keeps_lists, fills_gaps)
        elif name in by_block and depth:
            value = [_small(name, value[n % depth]) for n in kept] if keeps_lists else None
        elif name in DEPTHS and value:
            value = len(kept)
        elif name.endswith("_token_id") and value is not None:
            value = tiny.EOS if name[:3] in ("pad", "bos", "eos") else tiny.IMAGE
        elif value is None and fills_gaps:
            value = SMALL.get(name)
        else:
            value = _small(name, value)
        small[name] = True if name == "is_decoder" else value
    return small


def build(family):
    """A tiny model that runs, or None."""
    kind = tf.CONFIG_MAPPING[family]
    for fills_gaps, keeps_lists in product((False, True), (True, False)):
        with suppress(Exception):
            settings = _shrunk(copy.deepcopy(kind().to_dict()), keeps_lists, fills_gaps)
            config = kind.from_dict(settings | OWN_SETTINGS.get(family, {}))
            with torch.device("meta"):
                outline = tf.AutoModelForCausalLM.from_config(copy.deepcopy(config))
            if max(p.numel() for p in outline.parameters()) < _LARGEST:
                torch.manual_seed(0)
                model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
                if model(tiny.token_rows(1, 24), use_cache=False).logits.isfinite().all():
                    return model
    return None


@torch.no_grad()
def outcome(family, folder):
    """Raises if the result is wrong, or if the run ends in anything but a refusal."""
    if (model := build(family)) is None:
        return UNTESTED
    ids = tiny.token_rows(2, 24, seed=1)
    try:
        model.save_pretrained(folder / "source")
        model = tf.AutoModelForCausalLM.from_pretrained(folder / "source", dtype=torch.float32)
    except Exception:
        return UNTESTED
    options = {"bits": 8, "dataset": tiny.token_rows(2), "nsamples": 2, "seqlen": 48}
    options |= {"format": "compressed_tensors", "group_size": -1}  # which hold any shape
    options |= {"device": "cpu", "force": True, "disable": "report"}
    try:
        if bitlathe.plan(folder / "source", **options).layout.task:
            return UNTESTED  # its small config is an encoder's
    except (bitlathe.errors.ModelError, bitlathe.errors.RecipeError):
        return REFUSED
    plan = bitlathe.quantize(folder / "source", folder / "out", quiet=True, **options).plan

    expected = model(ids, use_cache=False).logits
    found = bitlathe.load(folder / "out", device="cpu")(input_ids=ids, use_cache=False).logits
    # Random models differ a lot in how much rounding moves them, so plain rounding sets the bar.
    for spec, _ in plan.quantized:
        weight = spec.weight.view(model.get_parameter(spec.weight.parameter))
        steps = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / 127
        weight.copy_((weight / steps).round() * steps)
    error, bar = (logit_error(own, expected) for own in (found, model(ids, use_cache=False).logits))
    assert error < 3 * bar + 0.005, (
        f"the logits are off by {error:.3f}, and rounding's by {bar:.3f}"
    )
    blocks = map(plan.layout.model.get_submodule, plan.layout.blocks)
    matrices = sum(p.numel() for block in blocks for p in block.parameters() if p.ndim > 1)
    return WHOLE if sum(spec.size for spec, _ in plan.quantized) > 0.85 * matrices else PARTLY


def listed():
    """Each family's outcome, as the page has it."""
    sections = (section.split("\n", 1) for section in PAGE.read_text().split("\n## ")[1:])
    rows = [(title.partition(" (")[0], text.split("`")[1::2]) for title, text in sections]
    rows = [row for row in rows if row[0] in (WHOLE, PARTLY, REFUSED, UNTESTED)]
    return {family: title for title, families in rows for family in families}


def main():
    tf.logging.set_verbosity_error()
    tf.logging.disable_progress_bar()
    outcomes = defaultdict(list)
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            outcomes[outcome(family, Path(folder))].append(f"`{family}`")
        print(family, file=sys.stderr)
    write_page(outcomes)


def write_page(outcomes):
    lists, heading, rest = PAGE.read_text().partition("\n## Who loads them")
    text = lists.split("\n## ")[0]
    for title in filter(outcomes.get, (WHOLE, PARTLY, REFUSED, UNTESTED)):
        names = textwrap.fill(", ".join(outcomes[title]), 120, break_on_hyphens=False)
        text += f"\n## {title} ({len(outcomes[title])})\n\n{names}\n"
    PAGE.write_text(text + heading + rest)


if __name__ == "__main__":
    main()
