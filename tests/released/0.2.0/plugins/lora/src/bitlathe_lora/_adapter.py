"""Read a PEFT LoRA as changes to its base: W' = W + alpha / rank * B A."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn

from bitlathe.contracts import Change, Layout, StoredTensors
from bitlathe.errors import ModelError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_lora._settings import Settings, read_settings

_PREFIX, _WRAPPED = "base_model.model.", ".base_layer"
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>(embedding_)?[AB]|magnitude_vector)"
    r"(\.default)?(\.weight|(?P<bias>\.bias))?"
)
# Earlier releases may lay out the factors of square fused experts the other way round.
_KNOWN_EXPERT_LAYOUT = Version("0.22")


@dataclass(eq=False)
class Lora:
    options: Options

    @hookimpl
    def bitlathe_find_base(self, settings: Mapping[str, Any]) -> tuple[str, str | None]:
        known = read_settings(settings)
        return known.base_model_name_or_path, known.revision or None

    @hookimpl
    def bitlathe_read_adapter(
        self, settings: Mapping[str, Any], tensors: StoredTensors, layout: Layout
    ) -> dict[str, Change]:
        changes: dict[str, Change] = defaultdict(Change)
        factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key in tensors.specs():
            name = key.removeprefix(_PREFIX)
            if found := _FACTOR.fullmatch(name):
                factors[found["module"]][found["bias"] or found["part"]] = tensors.read(key)
            else:  # from modules_to_save, or a trained bias
                changes[name.replace(_WRAPPED, "")] = Change(value=tensors.read(key))
        known = read_settings(settings)
        for module, parts in factors.items():
            for name, update in _updates(module, parts, known, layout).items():
                changes[name] = replace(changes[name], update=update)
        return dict(changes)


def _updates(
    module: str, parts: dict[str, Tensor], settings: Settings, layout: Layout
) -> dict[str, Any]:
    """By the parameters that one module's factors change."""
    is_table = "embedding_A" in parts
    a, b = (parts.get(f"embedding_{side}" if is_table else side) for side in "AB")
    if a is None or b is None or a.ndim != 2 or len(a) != b.shape[1]:
        raise ModelError(f"The adapter's factors for {module} are no pair of fitting matrices.")
    if fused := _fused_experts(module, settings, layout):
        return {fused: _for_experts(fused, a, b, settings, layout)}
    magnitudes = parts.get("magnitude_vector")
    if is_table and magnitudes is not None:
        raise ModelError(f"DoRA on the embeddings {module} is not merged: merge it with PEFT.")
    scaling, name = _scaling(module, len(a), settings), f"{module}.weight"
    layer = layout.layers.get((layout.destination(name) or name).removesuffix(".weight"))
    is_transposed = is_table or (layer is not None and layer.kind == "Conv1D")

    def update(weight: Tensor) -> Tensor:
        merged = (weight.T if is_transposed else weight) + b.float() @ a.float() * scaling
        if magnitudes is not None:  # DoRA learns each row's length apart from its direction
            merged *= (magnitudes.float().flatten() / merged.norm(dim=1))[:, None]
        return merged.T if is_transposed else merged

    if ".bias" not in parts:
        return {name: update}
    return {name: update, f"{module}.bias": partial(torch.add, scaling * parts[".bias"].float())}


def _scaling(name: str, rank: int, settings: Settings) -> float:
    """The rank is the factors' own, which `rank_pattern` only repeats."""
    patterns = settings.alpha_pattern
    own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name))
    alpha = next(own, settings.lora_alpha)
    return alpha / (rank**0.5 if settings.use_rslora else rank)


def _fused_experts(module: str, settings: Settings, layout: Layout) -> str | None:
    """The parameter, if `target_parameters` names one. PEFT wraps a module once for each."""
    owner = module.replace(_WRAPPED, "")
    holder: nn.Module = dict(layout.model.named_modules()).get(owner, nn.Identity())
    targets = tuple(f".{target}" for target in settings.target_parameters)
    names = [name for name, _ in holder.named_parameters(owner, recurse=False)]
    outermost_first = [name for name in reversed(names) if f".{name}".endswith(targets)]
    return outermost_first[module.count(_WRAPPED)] if outermost_first else None


def _for_experts(name: str, a: Tensor, b: Tensor, settings: Settings, layout: Layout) -> Any:
    shape = layout.model.get_parameter(name).shape
    experts = shape[0] if len(shape) == 3 else 1
    is_transposed = shape[-2:] != (len(b), a.shape[1])
    if experts > 1 and shape[1] == shape[2]:
        if Version(settings.peft_version) < _KNOWN_EXPERT_LAYOUT:
            raise ModelError(
                f"This PEFT release's factors for {name} are ambiguous: merge it first."
            )
        holder = layout.model.get_submodule(name.rpartition(".")[0])
        is_transposed = getattr(holder, "is_transposed", False)
    rank = len(a) // experts
    scaling = _scaling(name, rank, settings)

    def update(weight: Tensor) -> Tensor:
        ups = b.float().unflatten(1, (rank, experts)).permute(2, 0, 1)
        deltas = ups @ a.float().unflatten(0, (experts, rank)) * scaling
        return weight + (deltas.mT if is_transposed else deltas).reshape(weight.shape)

    return update
