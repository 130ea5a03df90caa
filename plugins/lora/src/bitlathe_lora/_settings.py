"""Read adapter_config.json, and refuse an adapter that is more than a change of weights."""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ConfigDict, Field

from bitlathe.errors import ModelError
from bitlathe.manifest import Options

_FILE = "adapter_config.json"
_SAVE_MERGED = "merge it with PEFT's merge_and_unload(), save that model, and quantize it"
FUSE_WITH_MLX = "fuse it with mlx_lm.fuse, and quantize that model"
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
    "use_bdlora": ("a block-diagonal LoRA", _SAVE_MERGED),
    "kasa_config": ("a KaSA adapter", _SAVE_MERGED),
    "monteclora_config": ("a MonteCLoRA", _SAVE_MERGED),
    "megatron_config": ("a LoRA for Megatron's layers", _SAVE_MERGED),
}
# Other starts, such as PiSSA's, take their values out of the base, which the adapter then needs.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class PeftSettings(Options):
    """With PEFT's defaults. The tensors themselves show the ranks, the targets and DoRA."""

    model_config = ConfigDict(extra="allow", str_strip_whitespace=True)

    peft_type: str = "LORA"
    peft_version: str = "0"
    base_model_name_or_path: str = ""
    revision: str | None = None
    lora_alpha: float = 8
    alpha_pattern: dict[str, float] = Field(default_factory=dict)
    use_rslora: bool = False
    target_parameters: tuple[str, ...] = ()
    init_lora_weights: bool | str = Field(True, union_mode="left_to_right")
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    token_indices: list[int] = Field(default_factory=list)
    """Of an adapter that trains nothing but tokens."""

    def scaling(self, module: str, rank: int) -> float:
        """The rank is the factors' own, which `rank_pattern` only repeats."""
        patterns = self.alpha_pattern.items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(alphas, self.lora_alpha)
        return alpha / (rank**0.5 if self.use_rslora else rank)

    def trained_tokens(self, module: str) -> list[int]:
        listed = self.trainable_token_indices or self.token_indices
        if isinstance(listed, list):
            return listed
        return next((tokens for key, tokens in listed.items() if module.endswith(key)), [])


class _MlxFactors(Options):
    model_config = ConfigDict(extra="allow")

    scale: float


class MlxSettings(Options):
    """mlx-lm saves all the arguments of its training run."""

    model_config = ConfigDict(extra="allow", str_strip_whitespace=True)

    model: str = ""
    fine_tune_type: Literal["lora", "dora", "full"] = "lora"
    lora_parameters: _MlxFactors | None = None


def read_settings(document: Mapping[str, Any]) -> PeftSettings | MlxSettings:
    if "lora_parameters" in document or "fine_tune_type" in document:
        return MlxSettings.parse(document, _FILE)
    settings = PeftSettings.parse(document, _FILE)
    if (kind := settings.peft_type.upper()) not in ("LORA", "TRAINABLE_TOKENS"):
        raise ModelError(f"The adapter is of type {kind}, and only LORA is merged: {_SAVE_MERGED}.")
    for key, (what, remedy) in _REFUSED.items():
        if document.get(key):
            raise ModelError(f"The adapter is {what} ({key}), which is not merged: {remedy}.")
    if (start := settings.init_lora_weights) not in _PLAIN_STARTS:
        raise ModelError(
            f"The adapter began as {start} (init_lora_weights), which changes its base too: "
            f"{_SAVE_MERGED}."
        )
    return settings
