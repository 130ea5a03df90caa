"""Tell a decoder that was saved without its head, though its config still names one."""

import re
from collections.abc import Collection
from copy import deepcopy
from typing import Any

import torch
from transformers import MODEL_MAPPING


def lacks_head(config: Any, tensors: Collection[str]) -> bool:
    """Heads go by many names, so this asks whether the model without one has room for all."""
    is_tied = getattr(config, "tie_word_embeddings", True)
    if is_tied or type(config) not in MODEL_MAPPING or any("lm_head" in name for name in tensors):
        return False
    with torch.device("meta"):
        body = MODEL_MAPPING[type(config)](deepcopy(config))
    outside_blocks = (name for name in tensors if not re.search(r"\.\d+\.", name))
    stored = {name.removeprefix(f"{body.base_model_prefix}.") for name in outside_blocks}
    modules = dict(body.named_modules())
    return bool(stored) and all(name.rpartition(".")[0] in modules for name in stored)
