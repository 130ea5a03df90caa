"""Tiny random models, saved as transformers saves real ones."""

import copy

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

VOCABULARY = 288
BOS, EOS, IMAGE, VIDEO, VISION_START = 256, 257, 280, 281, 282
TEMPLATE = "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"

TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": EOS,
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 4,
}
QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
ALTERNATING = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GRANITE = {
    "attention_multiplier": 0.3,
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
# Widths that GGUF's super-blocks divide.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
# Widths that the servers' Marlin kernels take.
SERVED = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 320}

TEXT_FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 8},
    "qwen2": {},
    "qwen3": {},
    "gemma3_text": {**ALTERNATING, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {**ROUTED, "num_experts": 4, "norm_topk_prob": True},
    "deepseek_v3": {
        **ROUTED,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 2,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 32,
        "v_head_dim": 32,
    },
    "granitemoe": {"num_local_experts": 4, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "gpt_oss": {**ALTERNATING, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_next": {
        **ROUTED,
        "num_experts": 4,
        "shared_expert_intermediate_size": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}
# Tested in the runtimes that have code of their own for each family.
OTHER_FAMILIES = {
    "gemma2": {**ALTERNATING, "tie_word_embeddings": True, "attn_logit_softcapping": 2.0},
    "phi3": {},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 32,
    },
    "gpt_neox": {"num_key_value_heads": 2},
    "granite": GRANITE,
    "granitemoehybrid": {
        **GRANITE,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
        "num_local_experts": 0,
        "shared_intermediate_size": 128,
        "mamba_n_heads": 2,
        "tie_word_embeddings": True,
    },
}


def config(family, **changes):
    if family == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 2, "bos_token_id": BOS, "eos_token_id": EOS}
        return tf.GPT2Config(vocab_size=VOCABULARY, **{**sizes, **changes})
    if (own := (TEXT_FAMILIES | OTHER_FAMILIES).get(family)) is not None:
        return tf.AutoConfig.for_model(family, **copy.deepcopy({**TEXT, **own, **changes}))
    text = {**TEXT, **changes}
    llama = {**text, "model_type": "llama"}
    parts = {
        "llava": lambda: {
            "text_config": llama,
            "vision_config": {**TOWER, "model_type": "clip_vision_model"},
            "image_token_index": IMAGE,
        },
        "gemma3": lambda: {
            "text_config": {**text, **TEXT_FAMILIES["gemma3_text"]},
            "vision_config": TOWER,
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE,
        },
        "idefics3": lambda: {
            "text_config": llama,
            "vision_config": TOWER,
            "scale_factor": 1,
            "image_token_id": IMAGE,
            "pad_token_id": EOS,
        },
        "qwen2_5_vl": lambda: {
            "text_config": {**text, **MROPE},
            "vision_config": {**QWEN_TOWER, "fullatt_block_indexes": [1], "window_size": 16},
            **QWEN_TOKENS,
        },
        "qwen3_vl_moe": lambda: {
            "text_config": {
                **text,
                **MROPE,
                **ROUTED,
                "num_experts": 4,
                "moe_intermediate_size": 96,
            },
            "vision_config": {**QWEN_TOWER, "deepstack_visual_indexes": [0]},
            **QWEN_TOKENS,
        },
    }
    return tf.AutoConfig.for_model(family, **parts[family]())


def auto_class(model_config):
    has_tower = hasattr(model_config, "vision_config")
    return tf.AutoModelForImageTextToText if has_tower else tf.AutoModelForCausalLM


def build(family="llama", **changes):
    torch.manual_seed(0)
    model_config = config(family, **changes)
    model = auto_class(model_config).from_config(model_config).eval().requires_grad_(False)
    # Weights large enough for every layer to move the logits, and no vector left at its default.
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not name.endswith("bias"):
            parameter.normal_(std=0.5 if "embed" in name or "wte" in name else 0.08)
        else:
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model


def tokenizer(template=TEMPLATE):
    """One token for each byte, with a BOS in front."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def token_rows(count=8, length=48, seed=0):
    return torch.randint(256, (count, length), generator=torch.Generator().manual_seed(seed))


def image_batch(family):
    """The arguments of a forward pass with one picture, which takes four tokens."""
    ids = token_rows(1, 24)
    ids[0, 2], ids[0, 3:7] = VISION_START, IMAGE
    generator = torch.Generator().manual_seed(0)
    if family.startswith("qwen"):
        return {
            "input_ids": ids,
            "pixel_values": torch.randn(16, 3 * 2 * 4 * 4, generator=generator),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (ids == IMAGE).long(),
        }
    pixels = torch.randn(1, 3, 16, 16, generator=generator)
    return {"input_ids": ids, "pixel_values": pixels[None] if family == "idefics3" else pixels}
