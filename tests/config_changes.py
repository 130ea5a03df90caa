"""Tiny models, with each field of their family's config changed in turn.

The fields come from transformers' own classes, so a new one is tried too, or asks for a value here.
"""

import copy
import dataclasses
import re
import zlib
from functools import cache

import tiny
import torch
import transformers as tf
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

PROMPT = "A lathe turns a piece of wood against a tool, pass after pass, until it is round."
WINDOW = 24
"""Shorter than the prompt."""
VISIBLE = 0.03
"""A change that moves the logits at all must move them this far."""
FULL, SLIDING, MAMBA = "full_attention", "sliding_attention", "linear_attention"

# So low a base that every frequency turns within the prompt.
ROPE = {"rope_type": "default", "rope_theta": 100.0}
_FACTORS = [1.0 + n / 4 for n in range(16)]
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 4.0},
    "proportional": {"partial_rotary_factor": 0.25},
    "yarn": {"factor": 8.0, "original_max_position_embeddings": 630},
    "llama3": {
        "factor": 2.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
    "longrope": {
        "short_factor": _FACTORS,
        "long_factor": _FACTORS,
        "original_max_position_embeddings": 512,
    },
}
_ROPE_VALUES = {
    "rope_theta": [1000.0],
    "partial_rotary_factor": [0.5],
    "factor": [32.0, 1.0, None],
    "original_max_position_embeddings": [32],
    "attention_factor": [1.0, 1.5],
    "beta_fast": [8.0],
    "beta_slow": [16.0],
    "short_factor": [_FACTORS[::-1]],
    "long_factor": [_FACTORS[::-1]],
    "low_freq_factor": [3.0],
    "high_freq_factor": [16.0],
    "mscale": [3.0],
    "mscale_all_dim": [0.5],
    "truncate": [False],
    "mrope_section": [[4, 6, 6]],
}

_BASES = {
    "mistral": {"sliding_window": None},
    "gemma2": {"sliding_window": 2048, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 32},
    "gemma3_text": {"sliding_window": WINDOW, "query_pre_attn_scalar": 32},
    "phi3": {"original_max_position_embeddings": 512},
    "gpt_neox": {"rope_parameters": ROPE | {"partial_rotary_factor": 1.0}},
}
# Any other flag is flipped, and any other number doubled.
_VALUES = {
    "hidden_act": ["silu", "swish", "gelu", "relu"],
    "hidden_activation": ["silu"],
    "head_dim": [64, 16],
    "num_local_experts": [8, 0],
    "num_experts": [8, 0],
    "num_experts_per_tok": [1],
    "mlp_only_layers": [[0]],
    "rms_norm_eps": [0.3],
    "layer_norm_eps": [0.3],
    "max_position_embeddings": [4096],
    "original_max_position_embeddings": [32],
    "sliding_window": [WINDOW // 2],
    "max_window_layers": [1],
    "layer_types": [[SLIDING, FULL], [FULL, SLIDING], [SLIDING] * 2, [FULL] * 2, [MAMBA, FULL]],
    "attn_logit_softcapping": [0.5, None],
    "final_logit_softcapping": [1.0, None],
    "use_bidirectional_attention": [True],
    "position_embedding_type": [None, "nope"],
    "is_causal": [False],
    "mamba_d_head": ["auto"],
    "time_step_limit": [(0.1, 1.0)],
    "bos_token_id": [5],
    "eos_token_id": [[tiny.EOS, 6]],
    "pad_token_id": [None],
    "chunk_size_feed_forward": [1],
    "id2label": [{0: "no", 1: "yes"}],
    "label2id": [{"no": 0, "yes": 1}],
    "problem_type": ["regression"],
}
_SET_BY_SAVING = ("transformers_version", "architectures", "dtype")
_NOT_SETTINGS = (*_SET_BY_SAVING, "is_encoder_decoder", "return_dict")
# transformers reads these whether or not a config declares them.
_UNDECLARED = ("head_dim", "is_causal")
# In Gemma 2, only the attention kernels for GPUs heed it.
_BY_KERNEL = ("use_bidirectional_attention",)
# What a config may keep from another family or tool. A runtime must ignore what transformers does.
LEFTOVERS = {
    "rope_traditional": True,
    "attention_bias": True,
    "mlp_bias": True,
    "shared_intermediate_size": 32,
    "num_local_experts": 4,
    "attention_multiplier": 0.01,
    "embedding_multiplier": 3.0,
}


def base_settings(family):
    own = (tiny.TEXT_FAMILIES | tiny.OTHER_FAMILIES)[family]
    rope = {FULL: ROPE, SLIDING: ROPE | {"rope_theta": 30.0}} if family == "gemma3_text" else ROPE
    settings = tiny.TEXT | own | {"rope_parameters": rope} | _BASES.get(family, {})
    return {name: value for name, value in settings.items() if name in _fields(family)}


def build(family, change):
    """Each parameter has a seed of its own, so a change leaves the others as they are."""
    settings = copy.deepcopy(base_settings(family) | change)
    config = tf.AutoConfig.for_model(family, **settings)
    model = tf.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            parameter.add_(0.2 * noise)
        else:
            # Attention must be sharp, and weigh in the output, for positions to matter.
            parameter.copy_(noise * (0.16 if "att" in name else 0.3 if "embed" in name else 0.08))
    return model


def last_logits(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0, -1].float()


def distance(logits, expected):
    """As `verify` measures it."""
    return float((logits - expected).std() / expected.std())


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    change: dict
    same_as: dict | None = None
    """For a change that does nothing in transformers, the settings that give the same model."""


@cache
def cases(family):
    """Each change that has an effect, and for each context all those without one, together."""
    found, tried = [], set()
    for name, context, changes in _groups(family):
        if not (before := _outcome(family, context)):
            continue
        quiet = context
        for field, change in changes:
            together = _outcome(family, merged(quiet, change))
            if together and _movement(together, before) == 0 and field not in _BY_KERNEL:
                quiet = merged(quiet, change)
            elif alone := _outcome(family, merged(context, change)):
                movement = _movement(alone, before)
                # Some fields act only in pairs, as YaRN's mscale and mscale_all_dim do.
                is_pair = movement == 0 and together
                whole = merged(quiet if is_pair else context, change)
                found.append(Case(f"{name}{field}={_innermost(change)}", whole))
                assert not 0 < movement < VISIBLE, f"{found[-1].name} moves only {movement:.3f}"
            else:
                continue
            tried.add(field)
        found.append(Case(f"{name}all that change nothing", quiet, context))
    untried = set(_settings(family)) - tried - {"rope_parameters"}
    assert not untried, f"transformers runs no {family} with the values for {untried}"
    return found


def merged(settings, change):
    result = dict(settings)
    for name, value in change.items():
        is_nested = name in ("rope_parameters", FULL, SLIDING) and name in settings
        result[name] = merged(settings[name], value) if is_nested else value
    return result


def _innermost(change):
    *_, value = change.values()
    return _innermost(value) if isinstance(value, dict) else value


def _fields(family):
    return [field.name for field in dataclasses.fields(tf.CONFIG_MAPPING[family])]


def _settings(family):
    return [name for name in _fields(family) if name not in _NOT_SETTINGS]


def _groups(family):
    """A name, the settings in which some fields have an effect, and the changes to try in them."""
    config = tf.AutoConfig.for_model(family, **copy.deepcopy(base_settings(family)))
    names = dict.fromkeys([*_settings(family), *_UNDECLARED])
    del names["rope_parameters"]
    changes = [(name, {name: value}) for name in names for value in _values(config, name)]
    changes += [(name, {name: value}) for name, value in LEFTOVERS.items() if name not in names]
    if "layer_types" in base_settings(family):
        deeper = {"layer_types": 2 * config.layer_types, "num_hidden_layers": 4}
        changes.append(("num_hidden_layers", deeper))
    windows = [change for change in changes if "window" in change[0] or change[0] == "layer_types"]
    if family == "gemma2":  # its base has no window for the layers to differ by
        changes = [change for change in changes if change[0] != "layer_types"]
    yield "", {}, changes

    if "use_sliding_window" in names:
        yield "with a window: ", {"use_sliding_window": True, "sliding_window": WINDOW}, windows
    elif family == "gemma2":
        yield "with a window: ", {"sliding_window": WINDOW}, windows
    if family == "granitemoehybrid":
        experts = [change for change in changes if re.search("expert|router|interm", change[0])]
        yield "with experts: ", {"num_local_experts": 4}, experts
    for layer_type in (FULL, SLIDING) if family == "gemma3_text" else (None,):
        for rope_type in ("default", *ROPE_INIT_FUNCTIONS):
            yield _rope_group(family, layer_type, rope_type)


def _values(config, name):
    current = getattr(config, name, None)
    if name in _VALUES:
        return [value for value in _VALUES[name] if value != current] or _VALUES[name]
    if isinstance(current, bool):
        return [not current]
    assert isinstance(current, int | float), f"Give the new field {name} a value in _VALUES."
    return [2 * current or 0.25]


def _rope_group(family, layer_type, rope_type):
    def nested(parameters):
        return {"rope_parameters": {layer_type: parameters} if layer_type else parameters}

    base = {"rope_parameters": base_settings(family)["rope_parameters"]}
    context = merged(base, nested({"rope_type": rope_type, **SCALINGS[rope_type]}))
    if rope_type == "dynamic":
        context["max_position_embeddings"] = WINDOW  # it scales only what is longer
    keys = [key for key in RopeParameters.__annotations__ if key != "rope_type"]
    changes = [(key, nested({key: value})) for key in keys for value in _ROPE_VALUES[key]]
    if rope_type == "longrope":
        changes.append(("max_position_embeddings", {"max_position_embeddings": 2**17}))
        # These serve only a prompt that is longer than the original context.
        short = {"original_max_position_embeddings": 32}
        changes.remove(("long_factor", nested({"long_factor": _FACTORS[::-1]})))
        changes.append(("long_factor", short | nested(short | {"long_factor": _FACTORS[::-1]})))
    return f"{layer_type or 'RoPE'} {rope_type}: ", context, changes


def _outcome(family, change):
    """The model's shapes and logits. None for settings that transformers itself cannot run."""
    try:
        model = build(family, change)
        logits = last_logits(model, [tiny.BOS, *PROMPT.encode()])
    except Exception:
        return None
    return {name: parameter.shape for name, parameter in model.named_parameters()}, logits


def _movement(after, before):
    if after[0] != before[0]:
        return float("inf")
    movement = distance(after[1], before[1])
    return movement if movement > 1e-5 else 0
