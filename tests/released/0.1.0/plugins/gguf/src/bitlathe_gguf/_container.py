"""Write a .gguf file one tensor at a time, and read it back under transformers' names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from bitlathe.contracts import GridLimits, Plan, QuantizedWeight, Scheme, StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe_gguf import _architecture as architecture
from bitlathe_gguf import _blocks
from bitlathe_gguf._tokenizer import Vocabulary

SUFFIX = "blocks"
_FLOATS = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
_PACKED = {4: Type.Q4_0, 8: Type.Q8_0}
_TABLE_SCHEME = Scheme(8, _blocks.GROUP_SIZE)
# Lists the tables that were rounded on the way in, and so are floats again on the way out.
_ROUNDED_KEY = "bitlathe.rounded_tables"
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Entry:
    key: str
    """Its name among the stored tensors."""
    module: str
    name: str
    shape: tuple[int, ...]
    type: Type
    is_rounded_here: bool

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, self.type))


def list_entries(plan: Plan, specs: Mapping[str, TensorSpec], round_tables: bool) -> list[Entry]:
    config, entries = plan.layout.model.config, []
    packed = {f"{spec.disk_name}.{SUFFIX}": (spec, scheme) for spec, scheme in plan.quantized}
    for key, stored in specs.items():
        if key in packed:
            spec, scheme = packed[key]
            module, leaf, shape, kind = spec.name, "weight", spec.shape, _PACKED[scheme.bits]
        elif parameter := plan.layout.destination(key):
            (module, _, leaf), shape = parameter.rpartition("."), stored.shape  # type: ignore[assignment]
            kind = _FLOATS.get(stored.dtype, Type.F32) if len(shape) == 2 else Type.F32
        else:
            continue  # a buffer that transformers recomputes, as llama.cpp does
        if module == architecture.HEAD and config.tie_word_embeddings:
            continue
        is_table = module in (architecture.EMBEDDINGS, architecture.HEAD) and key not in packed
        rounded = round_tables and is_table and shape[-1] % _blocks.GROUP_SIZE == 0
        name = f"{architecture.translate(module, to_gguf=True)}.{leaf}"
        entries.append(Entry(key, module, name, shape, Type.Q8_0 if rounded else kind, rounded))
    return entries


def write(plan: Plan, tensors: StoredTensors, path: Path, round_tables: bool) -> None:
    config = plan.layout.model.config
    family, size = architecture.ARCHITECTURES[config.model_type], architecture.head_size(config)
    entries = list_entries(plan, tensors.specs(), round_tables)
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(Path(plan.model).name)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    is_narrow = any(scheme.bits == 4 for scheme in plan.schemes)
    writer.add_file_type(gguf.LlamaFileType["MOSTLY_Q4_0" if is_narrow else "MOSTLY_Q8_0"])
    writer.add_array(_ROUNDED_KEY, [entry.name for entry in entries if entry.is_rounded_here])
    architecture.describe_model(writer, config)
    Vocabulary(plan.source_folder, config.vocab_size).describe(writer)

    if (divisors := architecture.rope_divisors(config)) is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, np.float32, divisors.nbytes)
    for entry in entries:
        nbytes = int(np.prod(entry.byte_shape))
        writer.add_tensor_info(entry.name, entry.byte_shape, np.uint8, nbytes, entry.type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if divisors is not None:
            writer.write_tensor_data(divisors.numpy())
        for entry in entries:
            tensor = tensors.read(entry.key)
            if entry.is_rounded_here:
                tensor = torch.cat([_rounded(rows) for rows in tensor.split(_ROWS_AT_ONCE)])
            elif entry.type == Type.F32:
                tensor = tensor.float()
            tensor = architecture.reorder_rows(tensor, entry.module, family, size, to_gguf=True)
            writer.write_tensor_data(tensor.contiguous().view(torch.uint8).numpy())
    finally:
        writer.close()


def _rounded(rows: Tensor) -> Tensor:
    rows = rows.float()
    grid = GridLimits().cover(*_TABLE_SCHEME.grouped(rows).aminmax(dim=-1), _TABLE_SCHEME)
    return _blocks.pack(QuantizedWeight.nearest(rows, grid, _TABLE_SCHEME))


class Container:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            reader = gguf.GGUFReader(path)
            self._family = reader.fields["general.architecture"].contents()
            self._head_size = reader.fields[f"{self._family}.attention.key_length"].contents()
        except (ValueError, LookupError) as error:
            raise ModelError(f"{path} is truncated or damaged ({error}): copy it again.") from error
        rounded = reader.fields[_ROUNDED_KEY].contents() if _ROUNDED_KEY in reader.fields else []
        self._entries: dict[str, tuple[Entry, int]] = {}
        for tensor in reader.tensors:
            name, _, leaf = tensor.name.rpartition(".")
            if module := architecture.translate(name, to_gguf=False):
                is_packed = tensor.tensor_type in _PACKED.values() and tensor.name not in rounded
                key, shape = (
                    f"{module}.{SUFFIX if is_packed else leaf}",
                    tensor.shape.tolist()[::-1],
                )
                about = tensor.name, tuple(shape), tensor.tensor_type, tensor.name in rounded
                self._entries[key] = Entry(key, module, *about), tensor.data_offset
        self._last: tuple[str, Any] = ("", None)

    def specs(self) -> dict[str, TensorSpec]:
        return {key: self._spec(entry) for key, (entry, _) in self._entries.items()}

    def read(self, name: str) -> Tensor:
        # A large table is asked for again and again, once for each piece that is checked or copied.
        if self._last[0] != name:
            self._last = ("", None)
            self._last = name, self._load(*self._entries[name])
        return self._last[1]

    def _load(self, entry: Entry, offset: int) -> Tensor:
        data = np.fromfile(self._path, np.uint8, int(np.prod(entry.byte_shape)), offset=offset)
        tensor = torch.from_numpy(data).view(entry.byte_shape)
        if entry.is_rounded_here:
            return _blocks.unpack(tensor, _TABLE_SCHEME).dequantize()
        tensor = tensor.view(self._spec(entry).dtype)
        return architecture.reorder_rows(tensor, entry.module, self._family, self._head_size, False)

    def _spec(self, entry: Entry) -> TensorSpec:
        dtype = next((dtype for dtype, kind in _FLOATS.items() if kind == entry.type), None)
        if dtype or entry.is_rounded_here:
            return TensorSpec(entry.shape, dtype or torch.float32)
        if entry.type not in _PACKED.values():
            raise ModelError(
                f"{entry.name} in {self._path} is {entry.type.name}, which is not read."
            )
        return TensorSpec(entry.byte_shape, torch.uint8)
