"""Read an adapter that PEFT saved."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import torch
from packaging.version import Version
from torch import Tensor

from bitlathe.contracts import Change, StoredTensors
from bitlathe.errors import ModelError
from bitlathe_lora._base import Base, require_fit
from bitlathe_lora._settings import PeftSettings
from bitlathe_lora._updates import LowRank, TokenRows, Update, are_alike, in_turn

# torch.compile, activation checkpointing and FSDP wrap any module, and DDP a whole model.
_TORCH_WRAPPERS = re.compile(r"\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")
_PREFIX = re.compile(r"^(module\.)*(base_model\.model\.)?(module\.)*")
_FACTOR = re.compile(
    r"(?P<module>.+)\.lora_(?P<part>(embedding_)?[AB]|magnitude_vector)"
    r"(\.default)?(\.weight|(?P<bias>\.bias))?"
)
_TOKENS = re.compile(r"(?P<module>.+)\.trainable_tokens_delta(\.default)?")
# PEFT's wrappers hold the base's module under these names.
_INNER = re.compile(r"\.(base_layer|original_module|token_adapter)\b")
_TRAINED_COPY = re.compile(r"\.modules_to_save(\.default(?=\.)|(?=\.(weight|bias)$))")
# Earlier releases may lay out the factors of square fused experts the other way round.
_KNOWN_EXPERT_LAYOUT = Version("0.22")


@dataclass
class _Saved:
    """An adapter's tensors, by their kind."""

    values: dict[str, Tensor] = field(default_factory=dict)
    """Whole parameters, by the base's names."""
    factors: dict[str, dict[str, Tensor]] = field(default_factory=lambda: defaultdict(dict))
    """By the adapter's names of modules, to which its settings refer."""
    token_rows: dict[str, Tensor] = field(default_factory=dict)
    """Likewise."""


def read_changes(settings: PeftSettings, tensors: StoredTensors, base: Base) -> dict[str, Change]:
    saved = _sort(tensors, base)
    updates = _token_updates(saved, settings, base)
    for module, parts in saved.factors.items():
        for name, update in _factor_updates(module, parts, settings, base).items():
            updates[name].append(update)
    if base.layout.is_tied and base.table and base.head:
        table, head = updates.get(base.table, []), updates.get(base.head, [])
        if len(table) == len(head) == 1 and are_alike(table[0], head[0]):
            updates[base.head] = table
    added = _added_tokens(saved.values, updates, base)
    rows = {name: base.shapes[name][0] + added for name in base.by_token} if added else {}
    return {
        name: Change(saved.values.get(name), in_turn(updates.get(name, ())), rows.get(name))
        for name in {**saved.values, **updates, **rows}
    }


def _sort(tensors: StoredTensors, base: Base) -> _Saved:
    saved, wrapped = _Saved(), {}
    for key in tensors.specs():
        name = _PREFIX.sub("", _TORCH_WRAPPERS.sub("", key))
        if found := _FACTOR.fullmatch(name):
            saved.factors[found["module"]][found["bias"] or found["part"]] = tensors.read(key)
        elif found := _TOKENS.fullmatch(name):
            saved.token_rows[_INNER.sub("", found["module"])] = tensors.read(key)
        elif _INNER.search(name):
            wrapped[base.tensor(_INNER.sub("", name))] = tensors.read(key)
        elif ".modules_to_save." not in name:
            saved.values[base.tensor(name)] = tensors.read(key)
        elif _TRAINED_COPY.search(name):  # and not another adapter's
            saved.values.setdefault(base.tensor(_TRAINED_COPY.sub("", name)), tensors.read(key))
    # What a wrapper holds counts unless a trained copy runs in its place. Of two tied tables that
    # were resized, PEFT may save only one.
    tied = {partner: value for name, value in wrapped.items() if (partner := base.tied_to(name))}
    saved.values = tied | wrapped | saved.values
    return saved


def _token_updates(saved: _Saved, settings: PeftSettings, base: Base) -> dict[str, list[Update]]:
    updates: dict[str, list[Update]] = defaultdict(list)
    for module, rows in saved.token_rows.items():
        tokens = settings.trained_tokens(module)
        if len(tokens) != len(rows):
            raise ModelError(
                f"The adapter holds {len(rows)} trained tokens for {module}, and its "
                f"adapter_config.json lists {len(tokens)}: restore the file that was saved with it."
            )
        updates[base.tensor(f"{module}.weight")].append(TokenRows(tokens, rows))
    # A tied output layer shares them, unless it has tokens of its own.
    head = base.tied_to(base.table or "")
    if head and base.table in updates and head not in updates:
        updates[head] = list(updates[base.table])
    return updates


def _added_tokens(
    values: Mapping[str, Tensor], updates: Mapping[str, list[Update]], base: Base
) -> int:
    """By how many rows the tables were resized, which only the tensors show. It may be negative."""
    least = 0
    for name in base.by_token:
        before = base.shapes[name][0]
        if name in values:
            return len(values[name]) - before
        for update in updates.get(name, ()):
            if isinstance(update, LowRank):
                return update.shape[0] - before
            if isinstance(update, TokenRows):
                least = max(least, max(update.tokens) + 1 - before)
    return least


def _factor_updates(
    module: str, parts: dict[str, Tensor], settings: PeftSettings, base: Base
) -> dict[str, Update]:
    """By the parameters that one module's factors change."""
    is_table = "embedding_A" in parts
    a, b = (parts.get(f"embedding_{side}" if is_table else side) for side in "AB")
    if a is None or b is None or a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1]:
        raise ModelError(f"The adapter's factors for {module} are no pair of fitting matrices.")
    if fused := _fused_experts(module, settings, base):
        scaling_name = f"{_INNER.sub('', module)}.{fused.rpartition('.')[2]}"
        return {fused: _for_experts(fused, scaling_name, a, b, settings, base)}
    name = base.tensor(f"{module}.weight")
    layer = base.layer(name)
    is_transposed = is_table or (layer is not None and layer.kind == "Conv1D")
    scaling = settings.scaling(module, rank=len(a))
    update = LowRank(a, b, scaling, parts.get("magnitude_vector"), is_transposed)
    if layer and layer.source_name and name not in base.by_token:
        require_fit(name, update.shape, base.shapes[layer.weight.parameter])
    if ".bias" not in parts:
        return {name: update}
    shift = scaling * parts[".bias"].float()
    return {name: update, base.tensor(f"{module}.bias"): partial(torch.add, shift)}


def _fused_experts(module: str, settings: PeftSettings, base: Base) -> str | None:
    """The parameter, if `target_parameters` names one. PEFT wraps a module once for each."""
    saved_as = _INNER.sub("", module)
    if (owner := base.module(saved_as)) is None:
        return None
    targets = tuple(f".{target}" for target in settings.target_parameters)
    leaves = [leaf for leaf, _ in base.modules[owner].named_parameters(recurse=False)]
    outermost_first = [leaf for leaf in reversed(leaves) if f".{saved_as}.{leaf}".endswith(targets)]
    return f"{owner}.{outermost_first[module.count('.base_layer')]}" if outermost_first else None


def _for_experts(
    name: str, saved_as: str, a: Tensor, b: Tensor, settings: PeftSettings, base: Base
) -> Update:
    shape = base.shapes[name]
    experts = shape[0] if len(shape) == 3 else 1
    is_transposed = shape[-2:] != (len(b), a.shape[1])
    if experts > 1 and shape[1] == shape[2]:
        if Version(settings.peft_version) < _KNOWN_EXPERT_LAYOUT:
            raise ModelError(
                f"This PEFT release's factors for {name} are ambiguous: merge it first."
            )
        is_transposed = getattr(base.modules[name.rpartition(".")[0]], "is_transposed", False)
    rank = len(a) // experts
    if len(shape) == 3:
        a = a.unflatten(0, (experts, rank))
        b = b.unflatten(1, (rank, experts)).permute(2, 0, 1)
    update = LowRank(a, b, settings.scaling(saved_as, rank), is_transposed=is_transposed)
    require_fit(name, update.shape, shape)
    return update
