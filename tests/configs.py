"""Configs of the kinds that other tools publish, for models of any depth."""

import json

import yaml

ATTENTION = [f"self_attn.{x}_proj" for x in "qkvo"]
MLP = [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
FLOAT = {"bits": 16, "data_type": "float"}
AUTO_ROUND = {
    "bits": 4,
    "group_size": 128,
    "sym": True,
    "data_type": "int",
    "quant_method": "auto-round",
}


def names(depth, endings, prefix="model.layers"):
    return [f"{prefix}.{block}.{ending}" for block in range(depth) for ending in endings]


def modifier(name="GPTQModifier", **fields):
    return {"some_stage": {"some_modifiers": {name: fields}}}


def group(targets, **weights):
    return {"targets": targets, "weights": {"num_bits": 4, "group_size": 32, **weights}}


def dynamic_act_order(depth):
    weights = {"num_bits": 8, "group_size": 128, "actorder": "dynamic", "observer": "minmax"}
    groups = {
        key: group(names(depth, ends), **weights) for key, ends in (("a", ATTENTION), ("b", MLP))
    }
    return modifier(
        config_groups=groups,
        targets=["Linear"],
        ignore=["model.embed_tokens", "lm_head"],
        dampening_frac=0.005,
        actorder="dynamic",
        offload_hessians=False,
    )


def autoround_as_gptq(depth):
    blocks = [[f"model.layers.{block}" for block in range(depth)]]
    tuning = {"iters": 512, "lr": 1 / 512, "batch_size": 1, "scale_dtype": "torch.float16"}
    filler = {"quant_method": "gptq", "desc_act": False, "damp_percent": 0.01}
    return (
        AUTO_ROUND
        | tuning
        | filler
        | {"autoround_version": "0.4.1", "to_quant_block_names": blocks}
    )


def routers_by_name(depth):
    return AUTO_ROUND | {
        "nsamples": 512,
        "extra_config": dict.fromkeys(names(depth, ["mlp.gate"]), FLOAT),
    }


def routers_by_regex(depth):
    extra = {rf".*model\.layers\.{block}\.mlp\.gate.*": FLOAT for block in range(depth)}
    inert = {"static_kv_granularity": "tensor", "block_name_to_quantize": "model.layers"}
    return AUTO_ROUND | inert | {"enable_quanted_input": False, "extra_config": extra}


def multimodal_mlp_only(depth):
    prefix = "language_model.model.layers"
    keys = [*names(depth, [*ATTENTION, "mlp_moe_gen.up_proj"], prefix), ".*moe_gen.*"]
    scope = {"block_name_to_quantize": prefix, "transform_config": {}}
    return AUTO_ROUND | scope | {"extra_config": dict.fromkeys(keys, FLOAT)}


def as_text(document):
    is_recipe = any(key.endswith("_stage") for key in document)
    return (
        yaml.safe_dump(document, sort_keys=False) if is_recipe else json.dumps(document, indent=2)
    )


def as_pasted(document):
    """With a file name above it, and table pipes around each line."""
    return "config file\n\n" + "".join(f"| {line} |\n" for line in as_text(document).splitlines())
