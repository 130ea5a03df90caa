"""Find in the base model what an adapter names, whichever class it was trained through."""

import re

from torch import Tensor, nn

from bitlathe.contracts import LayerSpec, Layout
from bitlathe.errors import ModelError

# What the classes of one model put in front of its decoder's own names.
_OUTER_MODULES = re.compile(r"^((model|language_model|text_model|llm|thinker|transformer)\.)*")


class Base:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.modules: dict[str, nn.Module] = dict(layout.model.named_modules())
        self.outlines: dict[str, Tensor] = layout.model.state_dict()
        """The parameters, without values."""
        self.shapes = {name: tuple(outline.shape) for name, outline in self.outlines.items()}
        self.table = layout.embeddings.weight.parameter if layout.embeddings else None
        """The embeddings' parameter."""
        self.head = f"{layout.head}.weight" if layout.head else None
        """The output layer's."""
        names = (self.table, self.head, f"{layout.head}.bias")
        self.by_token = [name for name in names if name and name in self.shapes]
        """The parameters that have a row for each token."""

    def tensor(self, name: str) -> str:
        """The base's name for a tensor. One that it lacks is left as it is, to be reported."""
        for spelling in self._spellings(name):
            parameter = spelling if spelling in self.shapes else self.layout.destination(spelling)
            if parameter:
                # One expert's tensor loads into the parameter of all, so it keeps its own name.
                return parameter if parameter in self.by_token else spelling
        return name

    def parameter(self, name: str) -> str | None:
        """The parameter that a tensor loads into."""
        spelling = self.tensor(name)
        return spelling if spelling in self.shapes else self.layout.destination(spelling)

    def module(self, name: str) -> str | None:
        return next((own for own in self._spellings(name) if own in self.modules), None)

    def layer(self, weight: str) -> LayerSpec | None:
        return self.layout.layers.get((self.parameter(weight) or "").removesuffix(".weight"))

    def tied_to(self, parameter: str) -> str | None:
        partners = {self.table: self.head, self.head: self.table}
        return partners.get(parameter) if self.layout.is_tied else None

    def _spellings(self, name: str) -> list[str]:
        """As it is, and then inside this model's decoder, which a wrapper holds deeper."""
        inner = _OUTER_MODULES.sub("", name)
        first, _, rest = inner.partition(".")
        if first == "lm_head" and self.layout.head:
            return [name, _joined(self.layout.head, rest)]
        decoder = ".".join(self.layout.blocks[0].split(".")[:-2])
        return [name, _joined(decoder, inner)]


def require_fit(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ModelError(
            f"The adapter does not fit its base, whose {name} has shape {list(expected)} and not "
            f"{list(shape)}: pass the base that it was trained on, with --lora."
        )


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))
