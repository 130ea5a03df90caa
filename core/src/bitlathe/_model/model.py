"""An opened model: a skeleton, its layout, and a way to read any of its parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._model.conversion import Conversion
from bitlathe._model.describe import describe, tied_parameters
from bitlathe._model.files import ModelFiles
from bitlathe._plugins.selection import Plugins
from bitlathe._support.tensors import require_finite
from bitlathe.contracts import LayerCall, Slot, StoredTensors
from bitlathe.errors import ModelError, PluginError

RunLayers = Callable[[Sequence[LayerCall]], list[list[Tensor]]]


class Model:
    def __init__(
        self, files: ModelFiles, stored: StoredTensors, skeleton: Any, adapters: Plugins
    ) -> None:
        self.files, self.stored, self.skeleton = files, stored, skeleton
        self.tensors = stored.specs()
        self.conversion = Conversion(skeleton, self.tensors)
        self._refuse_rival_tensors()
        self._forget_false_tie()
        self.layer_runner: RunLayers | None = None
        """Set by whoever is running the model, for the forwards that adapters have replaced."""
        self.layout = describe(skeleton, self.conversion, self.tensors, self._run_layers, adapters)
        self._parts: dict[str, list[tuple[Slot, Callable[[], Tensor]]]] = {}
        self._rewriters = adapters.steps_with(hooks.bitlathe_rewrite_parameter)
        self._ties = tied_parameters(skeleton)
        self._rounds_changes = True
        self.is_untied = False
        """Whether the source ties the output layer, and a step needs it apart."""

        self.contents: dict[str | None, list[str]] = defaultdict(list)
        """The parameters and stored buffers of each block and the head; under None, the rest."""
        units = {*self.layout.blocks, self.layout.head}
        depth = self.layout.blocks[0].count(".") + 1
        parameters = dict(skeleton.named_parameters(remove_duplicate=False))
        for name in self.conversion.state:
            if name in parameters or name in self.conversion.sources:
                owners = ".".join(name.split(".")[:depth]), name.rpartition(".")[0]
                self.contents[next((o for o in owners if o in units), None)].append(name)

    @property
    def text_config(self) -> Any:
        return self.skeleton.config.get_text_config()

    @property
    def hidden_size(self) -> int:
        return getattr(self.text_config, "hidden_size", 0)

    @property
    def longest_sequence(self) -> int:
        return getattr(self.text_config, "max_position_embeddings", None) or 2**31

    @property
    def dtype(self) -> torch.dtype:
        """The type that readers load the model in."""
        declared = self.files.config.get("dtype") or self.files.config.get("torch_dtype")
        stored = (t.dtype for t in self.tensors.values() if t.dtype.is_floating_point)
        dtype = getattr(torch, str(declared), None)
        return dtype if isinstance(dtype, torch.dtype) else next(stored, torch.float32)

    def add_part(self, slot: Slot, read: Callable[[], Tensor]) -> None:
        """Assemble a parameter from parts, in place of the stored tensors' usual route."""
        self._parts.setdefault(slot.parameter, []).append((slot, read))

    def is_assembled(self, parameter: str) -> bool:
        return parameter in self._parts

    def source_tensors(self, parameter: str) -> list[str]:
        """The stored tensors that it is made from, and any copy under a tied parameter's name."""
        names = parameter, self._ties.get(parameter, "")
        return [key for name in names for key in self.conversion.sources.get(name, ())]

    def stored_parts(self, parameter: str) -> dict[str, Slot]:
        """Each stored tensor's part of the parameter. Empty if they are more than its slices."""
        keys = self.layout.sources[parameter]
        if self.conversion.is_direct(parameter):
            return {keys[0]: Slot(parameter)}
        layers = (
            spec for spec in self.layout.layers.values() if spec.weight.parameter == parameter
        )
        parts = {f"{spec.source_name}.weight": spec.weight for spec in layers}
        return parts if parts.keys() == set(keys) else {}

    def stored_dtype(self, parameter: str) -> torch.dtype:
        keys = self.conversion.sources.get(self._stored_as(parameter) or parameter)
        return self.tensors[keys[0]].dtype if keys else self.dtype

    def count(self, unit: str | None) -> int:
        """The number of values in a block, in the head, or for None in the rest."""
        return sum(self.conversion.state[name].numel() for name in self.contents.get(unit, ()))

    def count_all(self) -> int:
        """With a tied weight counted once."""
        names = {name for names in self.contents.values() for name in names}
        copies = getattr(self.skeleton, "all_tied_weights_keys", None) or {}
        return sum(self.conversion.state[name].numel() for name in names - copies.keys())

    def outer_vectors(self) -> list[str]:
        """Those of the norms beside the list of blocks, such as the final one."""
        parent = self.layout.blocks[0].split(".")[:-2]
        return [name for name in self.vectors(None) if name.split(".")[:-2] == parent]

    def vectors(self, unit: str | None) -> list[str]:
        """A block's norm weights and biases."""
        return [
            name
            for name in self.contents.get(unit, ())
            if self.conversion.state[name].ndim == 1
            and self.conversion.is_direct(name)
            and name.endswith((".weight", ".bias"))
        ]

    def faults(self) -> list[str]:
        """Parameters that the files lack, or hold in another shape than the config implies."""
        found = []
        for name in (name for names in self.contents.values() for name in names):
            stored, expected = self._stored_as(name), tuple(self.conversion.state[name].shape)
            if stored is None:
                found.append(f"{name} is missing")
            elif stored not in self._parts and self.conversion.is_direct(stored):
                shape = self.tensors[self.conversion.sources[stored][0]].shape
                if shape != expected:
                    found.append(f"{name} has shape {list(shape)} in place of {list(expected)}")
        return found

    def read(self, names: Iterable[str], dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Parameters as the steps rewrite them."""
        return {name: self._read_after(len(self._rewriters), name, dtype) for name in names}

    def rewritten(self, name: str) -> Tensor | None:
        """A parameter's new value, if a step gives it one."""
        tensor = self._rewritten_by(len(self._rewriters), name)
        if name in self._ties and self._rewriters:
            pair = self.read([name, self._ties[name]]).values()
            if not torch.equal(*pair):
                raise PluginError(
                    f"The steps change {name} and {self._ties[name]} differently, and this model "
                    "ties them."
                )
        return tensor

    def as_stored(self, name: str, tensor: Tensor) -> Tensor:
        """Round a changed parameter to its stored type, so that calibration sees the real one."""
        dtype = self.stored_dtype(name) if self._rounds_changes else torch.float32
        rounded = tensor.detach().to(dtype).float()
        require_finite(rounded, f"The changed {name}")
        return rounded

    @contextmanager
    def unrounded(self) -> Iterator[None]:
        """Meanwhile, what steps rewrite stays in float32."""
        self._rounds_changes = False
        try:
            yield
        finally:
            self._rounds_changes = True

    def read_unit(self, unit: str | None) -> dict[str, Tensor]:
        return self.read(self.contents[unit])

    def read_compact(self, unit: str | None) -> dict[str, Tensor]:
        """The same values in their stored types, which are less to send to a device."""
        return {
            name: self.read([name], self.exact_dtype(name))[name] for name in self.contents[unit]
        }

    def exact_dtype(self, name: str) -> torch.dtype:
        stored = self._stored_as(name) or name
        keys = self.conversion.sources.get(stored, ())
        is_plain = len({self.tensors[key].dtype for key in keys}) == 1 and stored not in self._parts
        is_rounded = self.files.unrounded.isdisjoint(keys)
        return self.stored_dtype(name) if is_plain and is_rounded else torch.float32

    def _run_layers(self, calls: Sequence[LayerCall]) -> list[list[Tensor]]:
        if self.layer_runner is None:
            raise RuntimeError("layers can be run only while their block is loaded")
        return self.layer_runner(calls)

    def _refuse_rival_tensors(self) -> None:
        """In the output's index they would take the place of the model's own."""
        for key, file in self.files.location.items():
            if file in self.files.unindexed and self.conversion.destination(key):
                raise ModelError(
                    f"transformers ignores {file} of {self.files.name}, yet it holds the model's "
                    f"{key}: move it out of the folder, or list it in the index."
                )

    def _forget_false_tie(self) -> None:
        """Some classes declare a tie whatever the config says, and drop it when both are stored."""
        head = self.skeleton.get_output_embeddings()
        name = next((f"{n}.weight" for n, own in self.skeleton.named_modules() if own is head), "")
        if (
            self.files.config.get("tie_word_embeddings") is False
            and name in self.conversion.sources
        ):
            getattr(self.skeleton, "all_tied_weights_keys", {}).pop(name, None)

    def _stored_as(self, name: str) -> str | None:
        candidates = name, self._ties.get(name)
        return next(
            (c for c in candidates if c in self._parts or c in self.conversion.sources), None
        )

    def _read_after(self, steps: int, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = self._rewritten_by(steps, name)
        return self._read(name, dtype) if tensor is None else tensor.to(dtype)

    def _rewritten_by(self, steps: int, name: str) -> Tensor | None:
        """The last of the first `steps` to change it decides, reading what the others leave."""
        for number, step in reversed(list(enumerate(self._rewriters[:steps]))):
            read = partial(self._read_after, number)
            tensor = step.call(
                hooks.bitlathe_rewrite_parameter, name=name, read=read, layout=self.layout
            )
            if tensor is None:
                continue
            if not isinstance(tensor, Tensor) or tensor.shape != self.conversion.state[name].shape:
                raise PluginError(f"The {step.selected[0]} failed: {name} must keep its shape.")
            return self.as_stored(name, tensor.cpu().clone(memory_format=torch.contiguous_format))
        return None

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        stored, expected = self._stored_as(name) or name, self.conversion.state[name]
        if stored in self._parts:
            tensor = torch.empty(expected.shape, dtype=dtype)
            for slot, read in self._parts[stored]:
                slot.view(tensor).copy_(read())
            return tensor
        try:
            tensor = self.conversion.build(stored, self._read_finite)
        except RuntimeError as error:
            raise ModelError(f"The stored parts of {name} do not fit together: {error}") from error
        if tensor.shape != expected.shape:
            raise ModelError(f"{name} has shape {list(tensor.shape)}, not {list(expected.shape)}.")
        dtype = dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    def _read_finite(self, key: str) -> Tensor:
        tensor = self.stored.read(key)
        require_finite(tensor, f"The tensor {key} of {self.files.name}")
        return tensor


def assign(module: torch.nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put tensors in place of parameters or buffers, and return the ones that were there."""
    previous = {}
    for name, tensor in tensors.items():
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        table: Any = owner._parameters if leaf in owner._parameters else owner._buffers
        previous[name], table[leaf] = table[leaf], tensor
    return previous
