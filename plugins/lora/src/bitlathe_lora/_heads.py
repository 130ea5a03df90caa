"""An adapter may have been trained without its base's head, or with another number of labels."""

import re
from collections.abc import Mapping
from typing import Any

from bitlathe.contracts import Layout, StoredTensors

_LABELS = re.compile(
    r"\.(classifier|classifier\.out_proj|score)(\.modules_to_save[\w.]*)?\.weight$"
)


def changed_config(
    settings: Mapping[str, Any], tensors: StoredTensors, layout: Layout
) -> dict[str, Any] | None:
    model, specs = layout.model, tensors.specs()
    if _is_for_embeddings(settings, list(specs), layout):
        return {"architectures": [type(model.base_model).__name__]}
    counts = [spec.shape[0] for name, spec in specs.items() if _LABELS.search(name)]
    if counts and counts[-1] != model.config.num_labels:
        labels = [f"LABEL_{number}" for number in range(counts[-1])]
        numbers = {label: number for number, label in enumerate(labels)}
        return {"id2label": dict(enumerate(labels)), "label2id": numbers}
    return None


def _is_for_embeddings(settings: Mapping[str, Any], names: list[str], layout: Layout) -> bool:
    """People also give this task for a whole model. Its names then go through the outer class."""
    model = layout.model
    if settings.get("task_type") != "FEATURE_EXTRACTION" or model.base_model is model:
        return False
    outer = f"base_model.model.{model.base_model_prefix}."
    return not model.config.is_encoder_decoder and not any(name.startswith(outer) for name in names)
