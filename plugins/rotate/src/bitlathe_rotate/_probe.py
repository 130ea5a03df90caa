"""Run a model on a few tokens with no weights, to see what lies between its layers.

Each layer and embedding is replaced by a stand-in, which notes its input and gives the same random
output in every run. So a change in one output shows only in the inputs that it reaches directly.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bitlathe.contracts import LayerCall, Layout

_TOKENS = 4
Change = Callable[[str, Tensor], Tensor]
"""Takes a layer's or an embedding's name and its usual output, and gives this run's."""


@dataclass
class Trace:
    """Each table is in the order of the calls."""

    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    """Of the layers and the embeddings. They are leaves of the run's graph."""
    norm_outputs: dict[str, Tensor] = field(default_factory=dict)
    norms_before: dict[str, int] = field(default_factory=dict)
    """For each layer, how many norms ran before it."""


class Probe:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._generator = layout, torch.Generator().manual_seed(0)
        self._modules = dict(layout.model.named_modules())
        self.width: int = layout.model.config.get_text_config().hidden_size
        self.embeddings = [n for n, m in self._modules.items() if isinstance(m, nn.Embedding)]
        self.norms = [
            name
            for name, module in self._modules.items()
            if getattr(getattr(module, "weight", None), "shape", None) == (self.width,)
        ]
        # A router does more than multiply, so it runs once, and its answer is then repeated.
        self._routers = {
            name
            for name, layer in layout.layers.items()
            if layer.float_reason and layer.kind not in ("Linear", "Conv1D")
        }
        self._drawn: dict[str, Any] = {}
        self.parameters = self._random_parameters()

    def run(
        self, change: Change = lambda name, output: output, parameters: Mapping[str, Tensor] = {}
    ) -> Trace:
        trace, layout = Trace(), self._layout
        with ExitStack() as undo, torch.enable_grad():
            for name in [*self.embeddings, *(n for n in layout.layers if n in self._modules)]:
                module = self._modules[name]
                stand_in = partial(self._stand_in, trace, change, name)
                if name in self._routers:
                    stand_in = partial(self._route, trace, name, module.forward)
                undo.callback(vars(module).pop, "forward")
                module.forward = stand_in
            for name in self.norms:
                hook = partial(_note_output, trace.norm_outputs, name)
                undo.enter_context(self._modules[name].register_forward_hook(hook))
            undo.callback(setattr, layout, "run_layers", layout.run_layers)
            layout.run_layers = partial(self._run_layers, trace, change)
            arguments = {"input_ids": torch.arange(3, 3 + _TOKENS)[None], "use_cache": False}
            values = {**self.parameters, **parameters}
            torch.func.functional_call(layout.model, values, (), arguments, tie_weights=False)
        return trace

    def shift_of(self, norm: str) -> float:
        """1 if the norm multiplies by 1 + w, and 0 if by w."""
        module = self._modules[norm]
        zeros = {name: torch.zeros(self.width) for name, _ in module.named_parameters()}
        output = torch.func.functional_call(module, zeros, torch.arange(self.width).float()[None])
        return float(output.any())

    def _random_parameters(self) -> dict[str, Tensor]:
        layers, model = self._layout.layers, self._layout.model
        unused = {layer.weight.parameter for n, layer in layers.items() if n not in self._routers}
        unused |= {f"{name}.weight" for name in self.embeddings}
        values = {}
        for name, tensor in [
            *model.named_parameters(remove_duplicate=False),
            *model.named_buffers(),
        ]:
            if name in unused or not tensor.is_floating_point():
                values[name] = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
            else:
                values[name] = 0.5 + torch.rand(tensor.shape, generator=self._generator)
        return values

    def _run_layers(
        self, trace: Trace, change: Change, calls: Sequence[LayerCall]
    ) -> list[list[Tensor]]:
        return [[self._stand_in(trace, change, n, c.inputs) for n in c.layers] for c in calls]

    def _stand_in(
        self, trace: Trace, change: Change, name: str, inputs: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        if name in self._layout.layers:
            _note_input(trace, name, inputs)
            shape = *inputs.shape[:-1], self._layout.layers[name].shape[0]
        else:
            shape = 1, _TOKENS, self._modules[name].embedding_dim
        if name not in self._drawn:
            self._drawn[name] = torch.randn(shape, generator=self._generator)
        trace.outputs[name] = change(name, self._drawn[name]).clone().requires_grad_()
        return trace.outputs[name].clone()  # which the model may change in place

    def _route(
        self, trace: Trace, name: str, forward: Callable[..., Any], inputs: Tensor, *rest: Any
    ) -> Any:
        _note_input(trace, name, inputs)
        if name not in self._drawn:
            self._drawn[name] = forward(inputs.detach(), *rest)
        return self._drawn[name]


def _note_input(trace: Trace, name: str, inputs: Tensor) -> None:
    trace.inputs[name] = inputs.clone()
    trace.norms_before[name] = len(trace.norm_outputs)


def _note_output(table: dict[str, Tensor], name: str, _: Any, __: Any, output: Tensor) -> None:
    table[name] = output.detach().clone()
