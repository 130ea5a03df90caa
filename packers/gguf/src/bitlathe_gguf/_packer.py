import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import (
    Dialect,
    Plan,
    QuantizedWeight,
    Reading,
    Recipe,
    Runtime,
    Scheme,
    StoredTensors,
    TensorSpec,
)
from bitlathe.errors import RecipeError
from bitlathe.hooks import hookimpl
from bitlathe_gguf import GgufOptions, _architecture, _blocks, _container
from bitlathe_gguf._container import SUFFIX
from bitlathe_gguf._tokenizer import Vocabulary

_FLOAT = 16
# Generous, so that a size budget holds. The tokenizer may not be at hand when a run is planned.
_METADATA_BYTES, _BYTES_PER_TOKEN = 32_000, 64


class _Config(Dialect):
    """For bitlathe alone: llama.cpp reads nothing but the .gguf file."""

    quant_method: str
    bits: int
    other_bits: dict[str, int]


@dataclass(eq=False)
class Gguf:
    options: GgufOptions
    _notes_by_files: dict[frozenset[Path], list[str]] = field(default_factory=dict)

    def _rounds_tables(self, plan: Plan) -> bool:
        if plan.exact and self.options.gguf_embeddings == "q8_0":
            raise RecipeError("--gguf-embeddings q8_0 rounds weights: pass --lossy to accept that.")
        return not plan.exact and self.options.gguf_embeddings != "float"

    @hookimpl
    def bitlathe_remark(self, plan: Plan) -> list[str]:
        notes, config = [], plan.layout.model.config
        # A Hub model's tokenizer is not downloaded until the run starts.
        if Path(plan.model).is_dir() or (plan.source_folder / "tokenizer.json").exists():
            notes += self._tokenizer_notes(plan)
        if self._rounds_tables(plan):
            notes.append("The embeddings and a float output layer are stored as Q8_0.")
        if (length := _architecture.context_length(config)) < config.max_position_embeddings:
            notes.append(f"llama.cpp's context is set to the sliding window of {length}.")
        return notes

    def _tokenizer_notes(self, plan: Plan) -> list[str]:
        """The container is written last, and what it cannot hold should show before any work."""
        files = frozenset(plan.source_folder.iterdir())
        if files not in self._notes_by_files:  # a budget asks about many plans
            vocabulary = Vocabulary(plan.source_folder, plan.layout.model.config.vocab_size)
            self._notes_by_files[files] = vocabulary.end_tokens.notes
        return self._notes_by_files[files]

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        _architecture.require_supported(plan)
        main = plan.main_scheme
        others = {
            layer.spec.name: layer.scheme.bits if layer.scheme else _FLOAT
            for layer in plan.layers
            if layer.scheme != (main if layer.spec.block else None)
        }
        return {"quant_method": "gguf", "bits": main.bits, "other_bits": others}

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        if document.get("quant_method") != "gguf":
            return None
        config = _Config.parse(document, "in its GGUF settings")
        rules = [
            {
                "pattern": name,
                "match": "name",
                **({"quantize": False} if n == _FLOAT else {"bits": n}),
            }
            for name, n in config.other_bits.items()
        ]
        fields = {"format": "gguf", "bits": config.bits, "group_size": 32, "rules": rules}
        return Reading(Recipe.parse(fields, "in its GGUF settings"), Dialect.settle([config]))

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme
    ) -> dict[str, TensorSpec]:
        return {
            SUFFIX: TensorSpec((shape[0], _blocks.row_bytes(shape[1], scheme.bits)), torch.uint8)
        }

    @hookimpl
    def bitlathe_pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {SUFFIX: _blocks.pack(weight)}

    @hookimpl
    def bitlathe_unpack(self, tensors: Mapping[str, Tensor], scheme: Scheme) -> QuantizedWeight:
        return _blocks.unpack(tensors[SUFFIX], scheme)

    @hookimpl
    def bitlathe_check_runtimes(self) -> list[Runtime]:
        return [Runtime("llama.cpp", None, "llama-cli -m {shell_folder}/model.gguf")]

    @hookimpl
    def bitlathe_run_started(self, plan: Plan) -> None:
        self._tokenizer_notes(plan)

    @hookimpl
    def bitlathe_measure_container(self, plan: Plan, specs: Mapping[str, TensorSpec]) -> int:
        entries = _container.list_entries(plan, specs, self._rounds_tables(plan))
        metadata = _METADATA_BYTES + _BYTES_PER_TOKEN * plan.layout.model.config.vocab_size
        return metadata + sum(math.prod(entry.byte_shape) for entry in entries)

    @hookimpl
    def bitlathe_write_container(self, plan: Plan, tensors: StoredTensors, path: Path) -> None:
        _container.write(plan, tensors, path, self._rounds_tables(plan))

    @hookimpl
    def bitlathe_open_container(self, path: Path) -> StoredTensors:
        return _container.Container(path)
