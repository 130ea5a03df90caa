"""Take out of the tensors' names what PyTorch's wrappers for training put into them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bitlathe.contracts import StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options

# torch.compile, activation checkpointing, FSDP and Lightning may wrap any module.
_WRAPPERS = re.compile(
    r"\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module|forward_module)\."
)
# DDP and DeepSpeed wrap the whole model, under a name that a model may also use itself.
_PARALLEL = "module."


@dataclass(eq=False)
class WrappedSource:
    options: Options

    @hookimpl(trylast=True)
    def bitlathe_decode_source(
        self, tensors: StoredTensors, config: Mapping[str, Any]
    ) -> StoredTensors | None:
        if config.get("quantization_config"):  # an answer would say that those are decoded
            return None
        keys = list(tensors.specs())
        names = [_WRAPPERS.sub("", key) for key in keys]
        while names and all(name.startswith(_PARALLEL) for name in names):
            names = [name.removeprefix(_PARALLEL) for name in names]
        if names == keys:
            return None
        stored_as: dict[str, str] = {}
        for name, key in zip(names, keys, strict=True):
            if stored_as.setdefault(name, key) != key:
                raise ModelError(
                    f"The model holds both {stored_as[name]} and {key}, which are one parameter: "
                    "save it again into an empty folder."
                )
        return _Renamed(tensors, stored_as)


@dataclass(frozen=True)
class _Renamed:
    stored: StoredTensors
    stored_as: Mapping[str, str]

    def specs(self) -> dict[str, TensorSpec]:
        specs = self.stored.specs()
        return {name: specs[key] for name, key in self.stored_as.items()}

    def read(self, name: str) -> Tensor:
        return self.stored.read(self.stored_as[name])
