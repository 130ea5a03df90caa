"""Read AutoRound's configs. It leaves out keys that have their default, so absent means default."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from bitlathe.contracts import Dialect, Reading, Recipe, Rule
from bitlathe_auto_awq import dialect as awq
from bitlathe_auto_gptq import dialect as gptq

_WHERE = "in its AutoRound settings"
# AutoRound also writes configs of other formats, whose own dialects read these keys.
_FORMAT_KEYS = {
    "gptq": ("dynamic", "modules_in_block_to_quantize", "lm_head", "checkpoint_format"),
    "awq": ("modules_to_not_convert", "version"),
}
_BLOCK_KEYS = ("block_name_to_quantize", "to_quant_block_names", "quant_block_list")
_REGEX_CHARACTERS = re.compile(r"[*+?^$()\[\]{}|\\]")


class _Scheme(Dialect):
    bits: int | None = None
    group_size: int | None = None
    sym: bool | None = None
    data_type: str = "int"
    act_bits: int = 16

    inert: ClassVar = {"act_group_size", "act_sym", "act_dynamic", "act_data_type", "scale_dtype"}
    unsupported: ClassVar = {
        "super_bits": "quantized scales",
        "super_group_size": "quantized scales",
        "transform_config": "a transform",
        "rotation_config": "a transform",
        "hadamard_config": "a transform",
        "static_kv_dtype": "a quantized KV cache",
        "static_attention_dtype": "quantized attention",
    }

    @property
    def is_float(self) -> bool:
        return (self.bits or 0) >= 16

    def refusals(self) -> list[str]:
        found = super().refusals()
        if self.data_type.lower() not in ("int", "int_sym", "int_asym") and not self.is_float:
            found.append(f"float types (data_type: {self.data_type})")
        if self.act_bits < 16:
            found.append(f"quantized activations (act_bits: {self.act_bits})")
        return found


class _Config(_Scheme):
    quant_method: str = "auto-round"
    autoround_version: Any = None
    """Marks a config of another format as AutoRound's, and so selects the algorithm."""
    packing_format: str | None = None
    extra_config: dict[str, _Scheme] = Field(default_factory=dict)
    block_name_to_quantize: str | list[str | list[str]] | None = None
    to_quant_block_names: str | list[str | list[str]] | None = None
    quant_block_list: list[str | list[str]] | None = None

    iters: int = 200
    lr: float | None = None
    minmax_lr: float | None = None
    nsamples: int = 128
    seqlen: int = 2048
    batch_size: int | None = None
    train_bs: int | None = None
    gradient_accumulate_steps: int = 1
    enable_quanted_input: bool = True
    enable_minmax_tuning: bool = True
    enable_norm_bias_tuning: bool = False
    enable_alg_ext: bool = False
    amp: bool = True
    low_gpu_mem_usage: bool = False
    scale_dtype: str = "float16"
    dataset: str | None = None
    seed: int = 0

    inert: ClassVar = {
        *_Scheme.inert,
        *("provider", "backend", "enable_torch_compile"),
        *("desc_act", "true_sequential", "damp_percent", "zero_point"),  # for other readers
        *("static_kv_granularity", "static_attention_granularity"),
    }


def recognises(document: Mapping[str, Any]) -> bool:
    method = str(document.get("quant_method")).lower()
    return "autoround_version" in document or re.search("auto.round$", method) is not None


def read(document: Mapping[str, Any]) -> Reading:
    method = str(document.get("quant_method", "auto-round")).lower()
    as_gptq, as_awq = method == "gptq", method == "awq"
    layout_keys = {k: document[k] for k in _FORMAT_KEYS.get(method, ()) if k in document}
    config = _Config.parse({k: v for k, v in document.items() if k not in layout_keys}, _WHERE)
    notes = _notes_on_keys(config)
    options, scope = _tuning_options(config), _scope(config)
    rules, lm_head = _overrides(config), False
    packing = (config.packing_format or "").lower()
    if packing and (as_gptq or as_awq):
        notes.append(f"packing_format has no effect beside quant_method {method}.")
    if as_awq:
        rules += awq.read(layout_keys).recipe.rules
    elif as_gptq:
        reading = gptq.read(layout_keys)
        borrowed = reading.recipe
        notes += reading.notes
        rules, lm_head = rules + list(borrowed.rules), borrowed.lm_head
        if scope and not borrowed.quantize_unmatched:
            scope = []
            key = _block_keys(config)[0]
            notes.append(f"{key} has no effect beside modules_in_block_to_quantize.")
        options["checkpoint_format"] = borrowed.options["checkpoint_format"]
    elif packing in ("auto_round", "auto_round:auto_awq"):
        options["packing_format"] = packing
    elif packing not in ("", "auto_round:auto_gptq") or "round" not in method:
        asked = packing or config.quant_method
        notes.append(f"No installed packer writes {asked}; the auto_round format takes its place.")
    elif packing and any(own.sym is False for own in (config, *config.extra_config.values())):
        notes.append(f"packing_format has no effect: {packing} is for symmetric layers.")
    if config.enable_alg_ext:
        notes.append("enable_alg_ext runs as --warm-start, which serves the same purpose.")
    fields = {
        "algorithm": "autoround",
        "format": f"auto_{method}" if as_gptq or as_awq else "auto_round",
        "options": options,
        "bits": config.bits,
        "group_size": 128 if config.group_size is None else config.group_size,
        "symmetric": config.sym,
        "rules": rules + scope,
        "quantize_unmatched": not scope and (not as_gptq or borrowed.quantize_unmatched),
        "lm_head": lm_head,
        "dataset": config.dataset,
        "nsamples": config.nsamples,
        "seqlen": config.seqlen,
        "batch_size": next(n for n in (config.batch_size, config.train_bs, 8) if n is not None),
        "seed": config.seed,
        "offload_activations": config.low_gpu_mem_usage,
    }
    return Reading(Recipe.parse(fields, _WHERE), notes)


def _notes_on_keys(config: _Config) -> list[str]:
    overrides = config.extra_config.values()
    Dialect.settle([config, *overrides])  # refuses everything in one message
    # A key may work for the whole model and not for one layer, so notes say where it stands.
    notes = Dialect.settle([config])
    notes += [f"In extra_config: {note}" for note in Dialect.settle(overrides)]
    given = _block_keys(config)
    notes += [f"{key} has no effect beside {given[0]}." for key in given[1:]]
    if config.batch_size is not None and config.train_bs not in (None, config.batch_size):
        notes.append("train_bs has no effect beside batch_size.")
    return notes


def _block_keys(config: _Config) -> list[str]:
    """The keys that name the blocks, which changed from version to version. The first decides."""
    return [key for key in _BLOCK_KEYS if getattr(config, key)]


def _tuning_options(config: _Config) -> dict[str, Any]:
    return {
        "iters": config.iters,
        "lr": config.lr,
        "minmax_lr": config.minmax_lr,
        "gradient_accumulate_steps": config.gradient_accumulate_steps,
        "quantized_input": config.enable_quanted_input,
        "minmax_tuning": config.enable_minmax_tuning,
        "norm_bias_tuning": config.enable_norm_bias_tuning,
        "warm_start": config.enable_alg_ext,
        "amp": config.amp,
        "scale_dtype": config.scale_dtype.lower()
        .removeprefix("torch.")
        .replace("fp", "float")
        .replace("bf16", "bfloat16"),
    }


def _overrides(config: _Config) -> list[Rule]:
    """A key that names a layer beats all others, which are searched for as regexes."""
    keys = sorted(config.extra_config, key=lambda key: bool(_REGEX_CHARACTERS.search(key)))
    rules = []
    for key in keys:
        own = config.extra_config[key]
        match = "regex" if _REGEX_CHARACTERS.search(key) else "name_or_regex"
        scheme = {"bits": own.bits, "group_size": own.group_size, "symmetric": own.sym}
        fields = {"quantize": False} if own.is_float else scheme
        rules.append(
            Rule.parse({"pattern": key, "match": match, **fields}, f"in extra_config[{key!r}]")
        )
    return rules


def _scope(config: _Config) -> list[Rule]:
    keys = _block_keys(config)
    entries = getattr(config, keys[0]) if keys else []
    prefixes = []
    for entry in entries.split(",") if isinstance(entries, str) else entries:
        # A flat list holds plain prefixes; a nested one, whole block names.
        prefixes += [entry.strip()] if isinstance(entry, str) else [f"{name}." for name in entry]
    return [Rule(pattern=f"^{re.escape(prefix)}", match="regex") for prefix in prefixes if prefix]
