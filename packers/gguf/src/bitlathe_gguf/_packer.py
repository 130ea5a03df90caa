import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import (
    Plan,
    PlannedLayer,
    QuantizedWeight,
    Reading,
    RunningModel,
    Runtime,
    Scheme,
    StoredTensors,
    TensorSpec,
)
from bitlathe.errors import RecipeError
from bitlathe.hooks import hookimpl
from bitlathe_gguf import (
    MODELFILE,
    GgufOptions,
    _blocks,
    _config,
    _llama_cpp,
    _metadata,
    _reading,
    _writing,
)
from bitlathe_gguf._architecture import language_config
from bitlathe_gguf._mixes import mix_layers
from bitlathe_gguf._ollama import files as ollama_files
from bitlathe_gguf._ollama import running as ollama_running
from bitlathe_gguf._ollama.translation import Translation, translate
from bitlathe_gguf._tokenizer import Vocabulary
from bitlathe_gguf._types import FLOAT_MIXES
from bitlathe_gguf._writing import SUFFIX

# Generous, so that a size budget holds. The last is for a tokenizer that is not at hand.
_METADATA_BYTES, _BYTES_PER_TENSOR, _BYTES_PER_TOKEN = 4000, 128, 64


@dataclass(eq=False)
class Gguf:
    options: GgufOptions
    _vocabularies: dict[frozenset[Path], Vocabulary] = field(default_factory=dict)
    _translations: dict[Vocabulary, Translation] = field(default_factory=dict)

    @hookimpl
    def bitlathe_mix_layers(self, plan: Plan) -> list[PlannedLayer]:
        _metadata.require_supported(plan)
        return mix_layers(plan, self.options.gguf_embeddings)

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        _metadata.require_supported(plan)
        if asked := self.options.gguf_embeddings:
            scheme = plan.embedding_scheme
            if scheme and _blocks.TYPE_NAMES.get(scheme) != asked.upper():
                raise RecipeError(
                    f"--gguf-embeddings {asked} disagrees with their scheme, {scheme}."
                )
        return _config.write_config(plan)

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        return _config.read_config(document) if document.get("quant_method") == "gguf" else None

    @hookimpl
    def bitlathe_write_model_config(self, plan: Plan) -> dict[str, Any] | None:
        if not _is_multimodal(plan):
            return None
        return language_config(plan.layout).to_dict() | {"tie_word_embeddings": plan.layout.is_tied}

    @hookimpl
    def bitlathe_remark(self, plan: Plan) -> list[str]:
        notes = []
        if vocabulary := self._vocabulary_at_hand(plan):
            notes += vocabulary.end_tokens.notes
        if any("needs a width" in layer.reason for layer in plan.layers):
            notes.append(
                "Some layers take more bits than the scheme's name says, as they do in llama.cpp: "
                "256 does not divide their width. That is rare in larger models."
            )
        if _is_multimodal(plan):
            notes.append("The file holds only the language model, so it reads no images or audio.")
        if self._rounds_tables(plan):
            notes.append("The embeddings and a float output layer are stored as Q8_0.")
        return notes

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme
    ) -> dict[str, TensorSpec]:
        return {SUFFIX: TensorSpec((shape[0], _blocks.row_bytes(shape[1], scheme)), torch.uint8)}

    @hookimpl
    def bitlathe_pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return {SUFFIX: _blocks.pack(weight)}

    @hookimpl
    def bitlathe_unpack(self, tensors: Mapping[str, Tensor], scheme: Scheme) -> QuantizedWeight:
        return _blocks.unpack(tensors[SUFFIX], scheme)

    @hookimpl
    def bitlathe_find_packed(self, specs: Mapping[str, TensorSpec]) -> set[str]:
        return {key.removesuffix(f".{SUFFIX}") for key in specs if key.endswith(f".{SUFFIX}")}

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan) -> list[Runtime]:
        name, config = self.bitlathe_name_container(plan), language_config(plan.layout)
        remarks = _metadata.remarks(config)
        refusal, ollama_refusal = None, _metadata.ollama_fault(config)
        own_remarks, ollama_remarks = [], []
        if vocabulary := self._vocabulary_at_hand(plan):
            translation, parameters = self._for_ollama(plan)
            refusal = vocabulary.false_ends.refusal
            remarks += [*vocabulary.remarks, *vocabulary.false_ends.remarks]
            if text := translation.end_of_turn:
                own_remarks.append(
                    f"it goes on after {text!r}, unless a request names it in `stop`"
                )
            ollama_refusal = refusal or ollama_refusal or translation.refusal
            ollama_remarks = [*translation.remarks, *ollama_files.remarks(parameters)]
        create = f"ollama create my-model -f {{shell_folder}}/{MODELFILE}"
        return [
            Runtime(
                "llama.cpp",
                refusal,
                f"llama-cli -m {{shell_folder}}/{name}",
                (*remarks, *own_remarks),
            ),
            Runtime("Ollama", ollama_refusal, create, (*remarks, *ollama_remarks)),
        ]

    @hookimpl
    def bitlathe_start_runtime(
        self, runtime: Runtime, folder: Path, plan: Plan
    ) -> AbstractContextManager[RunningModel] | None:
        if runtime.name == "Ollama":
            return ollama_running.start(folder)
        named = folder / self.bitlathe_name_container(plan)
        return _llama_cpp.start(named if named.exists() else min(folder.glob("*.gguf")))

    @hookimpl
    def bitlathe_count_splits(self) -> list[int]:
        return [1]

    @hookimpl
    def bitlathe_run_started(self, plan: Plan) -> None:
        self._vocabulary(plan)  # what the file cannot hold should show before any work

    @hookimpl
    def bitlathe_name_container(self, plan: Plan) -> str:
        return f"model-{plan.recipe.mix}.gguf" if plan.recipe.mix else "model.gguf"

    @hookimpl
    def bitlathe_measure_container(self, plan: Plan, specs: Mapping[str, TensorSpec]) -> int:
        entries = _writing.list_entries(plan, specs, self._rounds_tables(plan)).values()
        size = _METADATA_BYTES + sum(_BYTES_PER_TENSOR + math.prod(e.byte_shape) for e in entries)
        if vocabulary := self._vocabulary_at_hand(plan):
            return size + vocabulary.stored_bytes
        return size + _BYTES_PER_TOKEN * language_config(plan.layout).vocab_size

    @hookimpl
    def bitlathe_write_container(self, plan: Plan, tensors: StoredTensors, path: Path) -> None:
        vocabulary = self._vocabulary(plan)
        _writing.write(plan, tensors, path, vocabulary, self._rounds_tables(plan))
        ollama_files.write(path, *self._for_ollama(plan))

    @hookimpl
    def bitlathe_open_container(
        self, path: Path, config: Mapping[str, Any], model: Any
    ) -> StoredTensors:
        return _reading.Container(path, config, model.config)

    @hookimpl
    def bitlathe_describe_container(self, path: Path) -> dict[str, Any]:
        return _reading.describe(path)

    def _rounds_tables(self, plan: Plan) -> bool:
        """For tables that come in float because a conversion, or another format, has them so."""
        asked, layout, recipe = self.options.gguf_embeddings, plan.layout, plan.recipe
        if plan.embedding_scheme:
            return False
        if plan.exact and asked == "q8_0":
            raise RecipeError("--gguf-embeddings q8_0 rounds weights: pass --lossy to accept that.")
        is_planned = layout.embeddings and layout.embeddings.name in layout.layers
        is_open = not (
            plan.exact or is_planned or recipe.embedding_bits or recipe.mix in FLOAT_MIXES
        )
        return asked == "q8_0" or (asked is None and is_open)

    def _vocabulary_at_hand(self, plan: Plan) -> Vocabulary | None:
        """A checkpoint that is only read may come without its tokenizer, as a lone file does."""
        is_here = Path(plan.model).is_dir() or (plan.source_folder / "tokenizer.json").exists()
        return self._vocabulary(plan) if is_here else None

    def _vocabulary(self, plan: Plan) -> Vocabulary:
        files = frozenset(plan.source_folder.iterdir())
        if files not in self._vocabularies:  # a budget asks about many plans
            size = language_config(plan.layout).vocab_size
            self._vocabularies[files] = Vocabulary(plan.source_folder, size)
        return self._vocabularies[files]

    def _for_ollama(self, plan: Plan) -> tuple[Translation, dict[str, Any]]:
        """The template and the parameters."""
        vocabulary = self._vocabulary(plan)
        end_texts, adds_bos = vocabulary.end_texts, vocabulary.framing.adds_bos
        if vocabulary not in self._translations:
            tokenizer, templates = vocabulary.tokenizer, vocabulary.templates
            self._translations[vocabulary] = translate(tokenizer, templates, adds_bos, end_texts)
        translation = self._translations[vocabulary]
        return translation, ollama_files.parameters(plan.source_folder, end_texts, translation)


def _is_multimodal(plan: Plan) -> bool:
    return language_config(plan.layout) is not plan.layout.model.config
