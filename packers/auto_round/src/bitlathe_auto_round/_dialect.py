"""Read AutoRound's configs. It leaves out keys that have their default, so absent means default."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from bitlathe.contracts import Dialect, Reading, Recipe, Rule
from bitlathe.manifest import Activations
from bitlathe_auto_awq import dialect as awq
from bitlathe_auto_gptq import dialect as gptq
from bitlathe_auto_round._schemes import SchemeSection

_WHERE = "in its AutoRound settings"
# AutoRound also writes configs of other formats, whose own dialects read these keys.
_FORMAT_KEYS = {
    "gptq": ("dynamic", "modules_in_block_to_quantize", "lm_head", "checkpoint_format"),
    "awq": ("modules_to_not_convert", "version"),
}
_BLOCK_KEYS = ("block_name_to_quantize", "to_quant_block_names", "quant_block_list")
_REGEX_CHARACTERS = re.compile(r"[*+?^$()\[\]{}|\\]")


class _Config(SchemeSection):
    quant_method: str = "auto-round"
    autoround_version: Any = None
    """Marks a config of another format as AutoRound's, and so selects the algorithm."""
    packing_format: str | None = None
    extra_config: dict[str, SchemeSection] = Field(default_factory=dict)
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
    static_kv_dtype: str | None = None
    static_kv_granularity: str = "tensor"

    inert: ClassVar = {
        *SchemeSection.inert,
        *("provider", "backend", "enable_torch_compile"),
        *("desc_act", "true_sequential", "damp_percent", "zero_point"),  # for other readers
        "static_attention_granularity",
    }

    def refusals(self) -> list[str]:
        found = super().refusals()
        if self.static_kv_dtype and not re.search("fp8|float8_e4m3", self.static_kv_dtype.lower()):
            found.append(f"a KV cache in {self.static_kv_dtype} (static_kv_dtype)")
        if self.static_kv_dtype and self.static_kv_granularity.lower() not in ("tensor", "head"):
            found.append(f"KV scales by {self.static_kv_granularity} (static_kv_granularity)")
        return found

    @property
    def kv_cache(self) -> Activations | None:
        if not self.static_kv_dtype:
            return None
        per_head = self.static_kv_granularity.lower() == "head"
        return Activations(
            bits=8, number_type="fp8", per="head" if per_head else "tensor", static=True
        )

    @property
    def layers(self) -> dict[str, SchemeSection]:
        """`extra_config`, where a layer with a type of its own inherits the other keys."""
        if self.is_plain and all(own.is_plain for own in self.extra_config.values()):
            return self.extra_config
        return {key: own.under(self) for key, own in self.extra_config.items()}


def recognises(document: Mapping[str, Any]) -> bool:
    method = str(document.get("quant_method")).lower()
    if method == "compressed-tensors":
        return False
    return "autoround_version" in document or re.search("auto.round$", method) is not None


def read(document: Mapping[str, Any]) -> Reading:
    method = str(document.get("quant_method", "auto-round")).lower()
    as_gptq, as_awq = method == "gptq", method == "awq"
    layout_keys = {k: document[k] for k in _FORMAT_KEYS.get(method, ()) if k in document}
    config = _Config.parse({k: v for k, v in document.items() if k not in layout_keys}, _WHERE)
    notes = _notes_on_keys(config)
    reaches_all = True
    options, scope = _tuning_options(config), _scope(config)
    is_plain = all(own.is_plain for own in (config, *config.layers.values()))
    rules, lm_head = _overrides(config, is_plain), False
    packing = (config.packing_format or "").lower()
    if packing and (as_gptq or as_awq):
        notes.append(f"packing_format has no effect beside quant_method {method}.")
    format_name = f"auto_{method}" if as_gptq or as_awq else "auto_round"
    if config.kv_cache or not is_plain:
        format_name = "compressed_tensors"
        notes.append("Float types, activations and the KV cache are written as compressed_tensors.")
    elif as_awq:
        rules += awq.read(layout_keys).recipe.rules
    elif as_gptq:
        reading = gptq.read(layout_keys)
        borrowed = reading.recipe
        notes += reading.notes
        reaches_all = borrowed.quantize_unmatched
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
        "format": format_name,
        "options": options,
        **config.scheme_fields(is_plain),
        "group_size": config.columns or 128,
        "inputs": config.inputs(),
        "kv_cache": config.kv_cache,
        "signed_scales": is_plain,
        "rules": rules + scope,
        "quantize_unmatched": not scope and reaches_all,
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
    overrides = config.layers.values()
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


def _overrides(config: _Config, is_plain: bool) -> list[Rule]:
    """A key that names a layer beats all others, which are searched for as regexes."""
    keys = sorted(config.extra_config, key=lambda key: bool(_REGEX_CHARACTERS.search(key)))
    rules, layers = [], config.layers
    for key in keys:
        own = layers[key]
        match = "regex" if _REGEX_CHARACTERS.search(key) else "name_or_regex"
        fields = {"quantize": False} if own.is_float else own.scheme_fields(is_plain)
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
