"""Write a .gguf file one tensor at a time."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitlathe.contracts import GridLimits, Plan, QuantizedWeight, StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe_gguf import _blocks, _metadata
from bitlathe_gguf._architecture import (
    ARCHITECTURES,
    EMBEDDINGS,
    HEAD,
    language_config,
    place_of,
    transform,
)
from bitlathe_gguf._tokenizer import Vocabulary
from bitlathe_gguf._types import FLOAT_MIXES, mix_of

SUFFIX = "blocks"
FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
ROUNDED_KEY = "bitlathe.rounded_tables"
"""Lists the tables that were rounded on the way in, and so are floats again on the way out."""
_ROWS_AT_ONCE = 4096


@dataclass
class Entry:
    """One of the file's tensors."""

    role: str
    shape: tuple[int, ...]
    """For a stack, one expert's."""
    type: Type
    rows: slice
    """Those of the stored tensor that it takes."""
    is_rounded_here: bool
    keys: dict[int | None, str] = field(default_factory=dict)
    """The stored tensors, by expert."""

    @property
    def byte_shape(self) -> tuple[int, ...]:
        stack = () if None in self.keys else (len(self.keys),)
        return (*stack, *gguf.quant_shape_to_byte_shape(self.shape, self.type))


def list_entries(
    plan: Plan, specs: Mapping[str, TensorSpec], rounds_tables: bool
) -> dict[str, Entry]:
    """By their names in the file. `rounds_tables` is for tables that the plan has no say in."""
    entries: dict[str, Entry] = {}
    for key, module, leaf, shape, kind in _stored(plan, specs):
        place = place_of(module, plan.layout)
        if place is None or (place.roles == (HEAD,) and plan.layout.is_tied):
            continue  # a tower, or a copy
        is_table = place.roles[0] in (EMBEDDINGS, HEAD) and len(shape) == 2
        is_rounded = rounds_tables and is_table and kind is None and shape[1] % 32 == 0
        kind = Type.Q8_0 if is_rounded else kind or _float_type(plan, place.roles[0], specs[key])
        height = shape[0] // len(place.roles)
        for number, (name, role) in enumerate(zip(place.names, place.roles, strict=True)):
            rows = slice(number * height, (number + 1) * height)
            entry = Entry(role, (height, *shape[1:]), kind, rows, is_rounded)
            entry = entries.setdefault(f"{name}.{leaf}", entry)
            if entry.type != kind:
                raise ModelError(f"GGUF has one type for all of {name}, and {module} differs.")
            entry.keys[place.expert] = key
    return entries


def _stored(
    plan: Plan, specs: Mapping[str, TensorSpec]
) -> Iterator[tuple[str, str, str, tuple[int, ...], Type | None]]:
    """Each tensor's key, module, kind of parameter, shape, and type if it is packed."""
    layers = {layer.spec.disk_name: layer for layer in plan.layers}
    table = plan.layout.embeddings
    for key, stored in specs.items():
        owner, _, suffix = key.rpartition(".")
        layer = layers.get(owner)
        if layer and layer.scheme and suffix == SUFFIX:
            kind = Type[_blocks.TYPE_NAMES[layer.scheme]]
            yield key, layer.spec.name, "weight", layer.spec.shape, kind
        elif layer and layer.spec.is_expert:
            yield key, layer.spec.name, suffix, stored.shape, None
        # Any other has a parameter, unless it is a buffer that llama.cpp computes too.
        elif parameter := plan.layout.destination(key):
            module, _, leaf = parameter.rpartition(".")
            if table and plan.layout.is_tied and table.weight.parameter not in plan.layout.sources:
                module = table.name if module == plan.layout.head else module
            yield key, module, leaf, stored.shape, None


def _float_type(plan: Plan, role: str, stored: TensorSpec) -> Type:
    if len(stored.shape) == 1 or role == "ffn_gate_inp":
        return Type.F32
    if plan.recipe.mix in FLOAT_MIXES:
        return Type[plan.recipe.mix]
    return next((kind for kind, dtype in FLOATS.items() if dtype == stored.dtype), Type.F32)


def _file_type(plan: Plan) -> gguf.LlamaFileType:
    """Without a named mix, after the type that most of the blocks' weights have."""
    sizes: Counter[str] = Counter()
    for spec, scheme in plan.quantized:
        sizes[mix_of(_blocks.TYPE_NAMES[scheme])] += spec.size if spec.block else 1
    return gguf.LlamaFileType[f"MOSTLY_{plan.recipe.mix or max(sizes, key=sizes.__getitem__)}"]


def write(
    plan: Plan, tensors: StoredTensors, path: Path, vocabulary: Vocabulary, rounds_tables: bool
) -> None:
    config = language_config(plan.layout)
    entries = list_entries(plan, tensors.specs(), rounds_tables)
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config.model_type].name)
    writer.add_name(vocabulary.model_name(Path(plan.model).name))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_file_type(_file_type(plan))
    writer.add_array(ROUNDED_KEY, [name for name, e in entries.items() if e.is_rounded_here])
    _metadata.describe_model(writer, config)
    vocabulary.describe(writer)

    divisors = _metadata.rope_tensors(config)
    for name, tensor in divisors.items():
        writer.add_tensor_info(f"{name}.weight", tensor.shape, np.float32, tensor.nbytes)
    for name, entry in entries.items():
        size = math.prod(entry.byte_shape)
        writer.add_tensor_info(name, entry.byte_shape, np.uint8, size, entry.type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in divisors.values():
            writer.write_tensor_data(tensor.numpy())
        for entry in entries.values():
            keys = [entry.keys[expert] for expert in sorted(entry.keys, key=lambda n: n or 0)]
            parts = [_encoded(key, tensors.read(key)[entry.rows], entry, config) for key in keys]
            writer.write_tensor_data((torch.stack(parts) if parts[1:] else parts[0]).numpy())
    finally:
        writer.close()


def _encoded(key: str, tensor: Tensor, entry: Entry, config: Any) -> Tensor:
    if entry.is_rounded_here:
        tensor = torch.cat([_as_q8_0(rows) for rows in tensor.split(_ROWS_AT_ONCE)])
    tensor = transform(tensor, entry.role, config, to_gguf=True)
    if entry.type in FLOATS:
        tensor = tensor.to(FLOATS[entry.type])
        if not torch.stack(tensor.aminmax()).isfinite().all():
            raise ModelError(f"{key} is too large for F16: use --scheme BF16.")
    return tensor.contiguous().view(torch.uint8)


def _as_q8_0(rows: Tensor) -> Tensor:
    rows, scheme = rows.float(), _blocks.SCHEMES["Q8_0"]
    grid = GridLimits().cover(*scheme.grouped(rows).aminmax(dim=-1), scheme)
    return _blocks.pack(QuantizedWeight.nearest(rows, grid, scheme))
