"""A transformers model object as a source. Its tensors are read where they are."""

import copy
import hashlib
import zlib
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from bitlathe._model import side_files
from bitlathe._model.conversion import Conversion, as_saved
from bitlathe._model.files import Access, ModelFiles, copy_files
from bitlathe._model.skeleton import quiet_transformers
from bitlathe._model.stand_in import StandIn
from bitlathe.contracts import TensorSpec
from bitlathe.errors import ModelError


class InMemory(StandIn):
    def __init__(self, model: Any, access: Access, tokenizer: Any = None) -> None:
        model = getattr(model, "_orig_mod", model)  # torch.compile wraps it
        _require_plain(model)
        self._model, self._access, self._tokenizer = model, access, tokenizer
        name = Path(model.name_or_path).name or type(model).__name__
        self._live = _LiveTensors(model)
        super().__init__(name, access, self._live, self._fill)
        if not self.has_tokenizer():
            self.notes.append("The output gets no tokenizer, unless you pass it as tokenizer=.")

    @property
    def own_folders(self) -> list[Path]:
        origin = self._model.name_or_path
        return [Path(origin).resolve()] if origin else []

    def require_unchanged(self) -> None:
        self._live.require_unchanged()

    def revision(self) -> str:
        digest = hashlib.sha256((self.folder / "config.json").read_bytes())
        for name in sorted(self.tensors):
            digest.update(self.read(name).reshape(-1).view(torch.uint8).numpy().data)
        return f"sha256:{digest.hexdigest()}"

    def _fill(self, folder: Path) -> None:
        model = self._model
        # It may have been built from a config, or its folder may be gone.
        with suppress(ModelError):
            if model.name_or_path:
                origin = ModelFiles(model.name_or_path, self._access)
                origin.download(weights=False)
                names = origin.side_files()
                if self._tokenizer is not None:
                    names = side_files.beside_another_tokenizer(
                        names, self._tokenizer.chat_template
                    )
                copy_files(origin.folder, names, folder)
        config = copy.deepcopy(model.config)
        config.dtype, config.architectures = model.dtype, [type(model).__name__]
        with quiet_transformers():
            config.save_pretrained(folder)
            if model.can_generate():
                model.generation_config.to_json_file(folder / "generation_config.json")
            if self._tokenizer is not None:
                self._tokenizer.save_pretrained(folder)


def _require_plain(model: Any) -> None:
    if hasattr(model, "peft_config"):
        raise ModelError(
            "This model has a PEFT adapter: save that with model.save_pretrained(folder) and pass "
            "the folder, or pass model.merge_and_unload()."
        )
    if not isinstance(model, PreTrainedModel):
        kind = type(model).__name__
        raise ModelError(f"Pass a folder, a Hub id or a transformers model, and not a {kind}.")
    # Merely listing the tensors of some such models changes them.
    if getattr(model, "hf_quantizer", None):
        raise ModelError(
            "This model is held quantized: pass its folder or Hub id, or a float model."
        )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ModelError("Some of this model's weights are offloaded: pass its folder or Hub id.")


class _LiveTensors:
    """Under the names and in the shapes that `save_pretrained` would write."""

    def __init__(self, model: Any) -> None:
        state = model.state_dict()
        for name, partner in (model.all_tied_weights_keys or {}).items():
            if name in state and state[name].data_ptr() == state[partner].data_ptr():
                del state[name]
        self._model, self._state = model, state
        outlines = as_saved(model, {name: tensor.to("meta") for name, tensor in state.items()})
        self._specs = {key: TensorSpec(tuple(t.shape), t.dtype) for key, t in outlines.items()}
        self._parameters = defaultdict(list)
        for name, keys in Conversion(model, self._specs).sources.items():
            for key in keys:
                self._parameters[key].append(name)
        self._saved = lru_cache(1)(self._save)
        self._checksums: dict[str, int] = {}

    def specs(self) -> dict[str, TensorSpec]:
        return self._specs

    def read(self, name: str) -> Tensor:
        return self._saved(*self._parameters[name])[name].cpu().contiguous()

    def require_unchanged(self) -> None:
        for name in self._checksums:
            self._require_same(name)

    def _require_same(self, name: str) -> None:
        # By value, since a change through `.data` leaves no other trace.
        values = self._state[name].cpu().contiguous().reshape(-1).view(torch.uint8)
        checksum = zlib.crc32(values.numpy().data)
        if self._checksums.setdefault(name, checksum) != checksum:
            raise ModelError(
                f"The model's {name} changed during the run, which would mix two models: run "
                "again once nothing trains or changes it."
            )

    def _save(self, *parameters: str) -> dict[str, Tensor]:
        for name in parameters:
            self._require_same(name)
        return as_saved(self._model, {name: self._state[name] for name in parameters})
