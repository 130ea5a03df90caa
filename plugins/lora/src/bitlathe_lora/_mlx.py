"""Read an adapter that mlx-lm saved. Its models name and lay out some weights in their own way."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from bitlathe.contracts import Change, Slot, StoredTensors
from bitlathe.errors import ModelError
from bitlathe_lora._base import Base, require_fit
from bitlathe_lora._settings import FUSE_WITH_MLX, MlxSettings
from bitlathe_lora._updates import LowRank, Update

_FACTOR = re.compile(r"(?P<module>.+)\.(?P<part>lora_a|lora_b|m)")
_PROJECTION = re.compile(
    r"(?P<block>.+?\.\d+)\.(?P<holder>.+)\.(?P<leaf>(gate|up|down)_proj)\.(?P<kind>weight|bias)"
)
# mlx-lm multiplies these families' weights by constants as it loads them.
_RESCALED = ("falcon_h1",)


def read_changes(settings: MlxSettings, tensors: StoredTensors, base: Base) -> dict[str, Change]:
    if (family := base.layout.model.config.model_type) in _RESCALED:
        raise ModelError(f"mlx-lm's adapters for {family} are not merged: {FUSE_WITH_MLX}.")
    updates: dict[str, list[tuple[Slot, Update]]] = defaultdict(list)
    factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key in tensors.specs():
        if found := _FACTOR.fullmatch(key):
            factors[found["module"]][found["part"]] = tensors.read(key)
        else:  # from a full fine-tune
            slot, value = _locate(key, base), tensors.read(key)
            if "conv" in key and value.ndim == 3:  # MLX puts the channels last
                value = value.mT
            require_fit(key, tuple(value.shape), _shape(slot, base))
            replace = _replace_norm if "norm" in key else _replace
            updates[slot.parameter].append((slot, partial(replace, value)))
    for module, parts in factors.items():
        slot = _locate(f"{module}.weight", base)
        update = _low_rank(module, parts, settings, is_table=slot.parameter == base.table)
        require_fit(module, update.shape, _shape(slot, base))
        updates[slot.parameter].append((slot, update))

    changes = {name: Change(update=partial(_apply, own)) for name, own in updates.items()}
    # mlx-lm computes a tied model's logits from the embeddings, with their adapter.
    if base.table in changes and (head := base.tied_to(base.table)):
        changes[head] = changes[base.table]
    return changes


def _low_rank(
    module: str, parts: dict[str, Tensor], settings: MlxSettings, is_table: bool
) -> LowRank:
    a, b = parts.get("lora_a"), parts.get("lora_b")
    if a is None or b is None:
        raise ModelError(f"The adapter's factors for {module} are no pair of fitting matrices.")
    if settings.lora_parameters is None:
        raise ModelError(
            "The adapter's adapter_config.json gives no scale under lora_parameters: restore the "
            "file that mlx-lm saved with it."
        )
    if is_table:
        a, b = b, a
    elif a.ndim == 2:  # a stack of experts has them the usual way round
        a, b = a.T, b.T
    return LowRank(a, b, settings.lora_parameters.scale, parts.get("m"))


def _locate(name: str, base: Base) -> Slot:
    """The part of the base that mlx-lm calls `name`, as [out, in] or a stack of those."""
    if (found := _PROJECTION.fullmatch(name)) and (block := base.module(found["block"])):
        leaf, kind = found["leaf"], found["kind"]
        if found["holder"].endswith(("switch_mlp", "experts")):
            if slot := _in_experts(block, leaf, kind, base):
                return slot
        elif found["holder"] == "mlp" and f"{block}.shared_mlp.input_linear" in base.modules:
            return _in_shared_mlp(f"{block}.shared_mlp", leaf, kind)
    if (parameter := base.parameter(name)) is None:
        raise ModelError(
            f"The adapter changes {name}, for which its base has no parameter. Pass the base that "
            f"it was trained on, with --lora, or {FUSE_WITH_MLX}."
        )
    layer = base.layer(name)
    return layer.weight if layer else Slot(parameter)


def _in_experts(block: str, leaf: str, kind: str, base: Base) -> Slot | None:
    """transformers keeps the gate and up projections of all experts in one parameter."""
    inside = base.modules[block].named_parameters(prefix=block)
    stacks = (name for name, weight in inside if name.endswith(".down_proj") and weight.ndim == 3)
    if (down := next(stacks, None)) is None:
        return None
    owner = down.removesuffix(".down_proj")
    experts = base.modules[owner]
    is_transposed = getattr(experts, "is_transposed", True)
    rows = slice(None)
    if leaf != "down_proj":
        half = base.shapes[down][1 if is_transposed else 2]
        if getattr(experts, "is_concatenated", True):
            rows = slice(half) if leaf == "gate_proj" else slice(half, None)
        else:
            rows = slice(0 if leaf == "gate_proj" else 1, None, 2)
        leaf = "gate_up_proj"
    if kind == "bias":
        return Slot(f"{owner}.{leaf}_bias", lambda fused: fused[:, rows])
    if is_transposed:
        return Slot(f"{owner}.{leaf}", lambda fused: fused.mT[:, rows])
    return Slot(f"{owner}.{leaf}", lambda fused: fused[:, rows])


def _in_shared_mlp(mlp: str, leaf: str, kind: str) -> Slot:
    """Granite 4's, which mlx-lm splits into the usual three projections."""
    if leaf == "down_proj":
        return Slot(f"{mlp}.output_linear.{kind}")
    half = 0 if leaf == "gate_proj" else 1
    return Slot(f"{mlp}.input_linear.{kind}", lambda fused: fused.chunk(2)[half])


def _shape(slot: Slot, base: Base) -> tuple[int, ...]:
    return tuple(slot.view(base.outlines[slot.parameter]).shape)


def _apply(updates: Sequence[tuple[Slot, Update]], weight: Tensor) -> Tensor:
    weight = weight.clone()
    for slot, update in updates:
        part = slot.view(weight)
        part.copy_(update(part))
    return weight


def _replace(value: Tensor, weight: Tensor) -> Tensor:
    return value


def _replace_norm(value: Tensor, weight: Tensor) -> Tensor:
    """Where a norm multiplies by 1 + weight, some of mlx-lm's models store that sum.

    Fine-tuning moves a norm's mean by far less than a half, so the base shows which do.
    """
    is_summed = (value.float() - weight).mean().round() == 1
    return value.float() - 1 if is_summed else value
