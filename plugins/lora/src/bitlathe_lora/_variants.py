"""The adapters that are more than a change of their base's weights."""

from collections.abc import Mapping
from typing import Any

from bitlathe.errors import ModelError

_SAVE_MERGED = "merge it with PEFT's merge_and_unload(), save that model, and quantize it"
_KEEP_APART = "quantize its base, and load the adapter beside that"
# By the key of adapter_config.json that switches each on.
_REFUSED = {
    "alora_invocation_tokens": (
        "an activated LoRA, which acts only after some tokens",
        _KEEP_APART,
    ),
    "arrow_config": ("an Arrow router over several LoRAs", _KEEP_APART),
    "use_qalora": ("a QALoRA", _KEEP_APART),
    "layer_replication": ("a LoRA with replicated layers", _SAVE_MERGED),
    "trainable_token_indices": ("a LoRA with trainable tokens", _SAVE_MERGED),
    "use_bdlora": ("a block-diagonal LoRA", _SAVE_MERGED),
    "kasa_config": ("a KaSA adapter", _SAVE_MERGED),
    "monteclora_config": ("a MonteCLoRA", _SAVE_MERGED),
    "megatron_config": ("a LoRA for Megatron's layers", _SAVE_MERGED),
}
# Other starts, such as PiSSA's, take their values out of the base, which the adapter then needs.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")


def require_mergeable(settings: Mapping[str, Any]) -> None:
    if (kind := settings.get("peft_type", "LORA")) != "LORA":
        raise ModelError(f"The adapter is of type {kind}, and only LORA is merged: {_SAVE_MERGED}.")
    for key, (what, remedy) in _REFUSED.items():
        if settings.get(key):
            raise ModelError(f"The adapter is {what} ({key}), which is not merged: {remedy}.")
    if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ModelError(
            f"The adapter began as {start} (init_lora_weights), which changes its base too: "
            f"{_SAVE_MERGED}."
        )
