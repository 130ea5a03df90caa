"""Give a tied output layer a weight of its own, as if the source had stored one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitlathe._model.describe import tied_parameters
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError

_TIE = "tie_word_embeddings"
_APART = "The stored output layer differs from the embeddings, so the two are no longer tied."


@dataclass(frozen=True)
class _WithCopy:
    stored: StoredTensors
    copy: str
    original: str

    def specs(self) -> dict[str, TensorSpec]:
        specs = self.stored.specs()
        return specs | {self.copy: specs[self.original]}

    def read(self, name: str) -> Tensor:
        return self.stored.read(self.original if name == self.copy else name)


def untied(model: Model, adapters: Plugins, runnable: bool) -> Model:
    head = f"{model.layout.head}.weight"
    table = tied_parameters(model.skeleton).get(head)
    if table is None:
        return model
    if model.skeleton.config.is_encoder_decoder:  # where the tie may also scale the logits
        raise ModelError(
            f"The output layer of {model.files.name} is tied to its embeddings, and cannot be "
            "given a weight of its own."
        )
    stored, sources = model.stored, model.layout.sources
    for lacking, present in ((head, table), (table, head)):
        if lacking not in sources and present in sources:
            (original,) = sources[present]
            stored = _WithCopy(stored, _stored_name(model, lacking, original), original)

    # The output's config is written from this one.
    files = model.files
    files.config[_TIE] = False
    if isinstance(files.config.get("text_config"), dict):
        files.config["text_config"][_TIE] = False
    skeleton = build_skeleton(files, adapters, runnable=runnable, adjust=_untie)
    return Model(files, stored, skeleton, adapters)


def stores_tie_twice(model: Model) -> list[str]:
    """The stored tensors of a decoder's output layer and embeddings, if it ties and stores both."""
    head = f"{model.layout.head}.weight"
    if model.layout.task or head not in tied_parameters(model.skeleton):
        return []
    keys = model.source_tensors(head)
    shapes = {model.tensors[key].shape for key in keys}
    return keys if len(keys) == 2 and len(shapes) == 1 and shapes != {()} else []


def untied_if_apart(model: Model, adapters: Plugins, runnable: bool) -> Model:
    """As transformers does where the two differ, which PEFT's merge leaves them doing.

    Weights that are not downloaded yet are taken to be equal.
    """
    keys = stores_tie_twice(model)
    if not keys or model.files.bytes_to_download():
        return model
    head, table = map(model.stored.read, keys)
    if torch.equal(head, table):
        return model
    model.files.notes.append(_APART)
    return untied(model, adapters, runnable)


def _stored_name(model: Model, parameter: str, beside: str) -> str:
    """Under the longest prefix of the other tensor's name that loads into `parameter`."""
    parts = beside.split(".")
    names = (".".join([*parts[:length], parameter]) for length in range(len(parts), 0, -1))
    # transformers also forgives the base model's prefix, which other readers do not.
    base = f"{model.skeleton.base_model_prefix}.{parameter}"
    fitting = (n for n in names if n != base and model.conversion.destination(n) == parameter)
    return next(fitting, parameter)


def _untie(config: Any) -> None:
    for each in (config, config.get_text_config()):
        setattr(each, _TIE, False)
