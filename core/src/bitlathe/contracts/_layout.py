"""The description of a model that adapters refine."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts._data import Measure
from bitlathe.contracts._rotations import Rotation


@dataclass(frozen=True)
class Slot:
    """A part of one of the model's parameters."""

    parameter: str
    view: Callable[[Tensor], Tensor] = lambda whole: whole
    """Selects the part without copying, so that it can be written as well as read."""


@dataclass(eq=False, kw_only=True)
class LayerSpec:
    """A matrix that could be quantized: a Linear, a Conv1D, a router or one expert's slice."""

    name: str
    """Its name in transformers' memory."""
    disk_name: str
    """Its name under the source checkpoint's prefixes."""
    source_name: str | None = None
    """The name, less `.weight`, under which transformers loads it as a tensor of its own."""
    shape: tuple[int, int]
    """[out, in]."""
    weight: Slot
    bias: Slot | None = None
    kind: str = "Linear"
    """The class name that readers see."""
    block: str | None = None
    fused_into: str | None = None
    """The module that serving runtimes merge it into. All members need one scheme."""
    is_expert: bool = False
    """If so, `fused_into` names the module that holds the experts."""
    float_reason: str | None = None
    """Why it stays in float unless the user insists."""

    @property
    def spellings(self) -> list[str]:
        """Every name that a config may know it by."""
        return list(dict.fromkeys(filter(None, (self.name, self.disk_name, self.source_name))))

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


@dataclass(frozen=True)
class Change:
    """What a fine-tune that is stored apart from its base does to one parameter."""

    value: Tensor | None = None
    """It takes the place of the base's."""
    update: Callable[[Tensor], Tensor] | None = None
    """Then this gives the result, from that value in float32, which it leaves unchanged."""
    rows: int | None = None
    """Its new height, if tokens were added or dropped. The base's is cut, or grows by mean rows."""


@dataclass(frozen=True)
class LayerCall:
    """Some layers, and the one input that they all read."""

    layers: tuple[str, ...]
    inputs: Tensor
    tokens: Tensor | None = None
    """Which of the batch's tokens the rows are, in rising order, if not all of them."""
    token_weights: Tensor | None = None
    """How much of each row's result reaches the block's output, as a router decides."""


@dataclass(frozen=True)
class Link:
    """A norm or a layer whose output channels reach some layers' inputs, each in proportion.

    Dividing a channel by s, and multiplying the consumers' columns by s, changes no output.
    """

    producer: str
    """A layer's name, or a norm's module name."""
    consumers: tuple[str, ...]
    """Every layer that reads it. Some, such as routers, may stay in float."""
    channels: tuple[int, ...] | range
    """For each of their input columns, the producer's channel. Heads may share channels."""
    shift: float = 0.0
    """A norm multiplies by `shift` plus its weight."""

    def tie(self, scales: Tensor) -> Tensor:
        """Scales by column, where those that share a channel get their geometric mean."""
        channels = torch.tensor(self.channels, device=scales.device)
        counts = channels.bincount()[channels]
        sums = scales.new_zeros(int(channels.max()) + 1).index_add_(0, channels, scales.log())
        return torch.where(counts > 1, (sums[channels] / counts).exp(), scales)


@dataclass(frozen=True)
class Task:
    """What a model is for, if it is no decoder that predicts the next token of a text."""

    auto_class: str
    """The class of transformers that loads it."""
    choice: str
    """What it picks, for a report: `label`, `nearest text`."""
    reads_text: bool = True
    """Whether text alone, such as the built-in corpus, can calibrate and score it."""
    default_bits: int | None = None
    """For a user who names no scheme, if this kind of model needs more than the usual."""
    sample: tuple[int, int] | None = None
    """The number and the length of the sequences that count as one in a score, where one long
    sequence would hold too few cases."""
    measure: Callable[[Tensor, Tensor], list[Measure]] | None = None
    """Judges a checkpoint by the `values` of the source's predictions, and of its own."""


def _not_running(calls: Sequence[LayerCall]) -> list[list[Tensor]]:
    raise RuntimeError("layers can be run only while their block is loaded")


@dataclass(eq=False)
class Layout:
    model: Any
    """The transformers model, with its parameters on the meta device."""
    blocks: list[str]
    """The decoder blocks' module names, in order."""
    layers: dict[str, LayerSpec]
    head: str | None
    sources: dict[str, list[str]]
    """For each parameter, the source tensors that it is made from."""
    destination: Callable[[str], str | None]
    """The parameter that transformers would load a stored tensor of this name into."""
    unloaded: list[str] = field(default_factory=list)
    """Source matrices that the model class does not load, less `.weight`. They are copied."""
    block_list_aliases: list[str] = field(default_factory=list)
    """Other names that recipes use for the list that holds the blocks."""
    run_layers: Callable[[Sequence[LayerCall]], list[list[Tensor]]] = _not_running
    """Computes each call's layers, as one stage. A forward that an adapter replaces calls this."""
    links: list[Link] = field(default_factory=list)
    """Links that an adapter knows of. Most are found without, by watching the model run."""
    attentions: list[str] = field(default_factory=list)
    """The blocks' modules that put keys and values in the cache."""
    projectors: list[str] = field(default_factory=list)
    """The layers whose outputs join the tokens' embeddings, as from an image. All, or none."""
    rotations: list[Rotation] = field(default_factory=list)
    """Those that a step adds, or that a checkpoint declares. Every forward pass applies them."""
    embeddings: LayerSpec | None = None
    """The tokens' embeddings. They are among `layers` only in a plan that decides on them."""
    is_tied: bool = False
    """Whether the head's weight is the embeddings'."""
    task: Task | None = None
    """An adapter that sets it also frames the model's inputs, and reads its outputs."""

    def disk_spelling(self, module: str) -> str:
        """The source checkpoint's name for a module that holds other modules."""
        inside = [(p, keys[0]) for p, keys in self.sources.items() if p.startswith(f"{module}.")]
        for parameter, key in inside:
            # A key that ends as its parameter does differs only in the prefix.
            if key.endswith(ending := parameter.removeprefix(module)):
                return key.removesuffix(ending)
        # Otherwise the ending was renamed too, and the prefix is as deep after the block's number.
        if inside and (numbered := re.search(r"\.\d+\.", module)):
            before, number, after = inside[0][1].partition(numbered[0])
            depth = module[numbered.end() :].count(".") + 1
            return before + number + ".".join(after.split(".")[:depth])
        return module

    @property
    def unloaded_modules(self) -> list[str]:
        """`unloaded`, with a list of experts as one name, since a config's regexes are slow."""
        return list(dict.fromkeys(re.sub(r"(?<=\.experts)\.\d+\..*", "", n) for n in self.unloaded))

    @property
    def block_lists(self) -> list[str]:
        """Each list that holds blocks: its name in memory, then on disk if that differs."""
        names = dict.fromkeys(block.rpartition(".")[0] for block in self.blocks)
        return list(
            dict.fromkeys(own for name in names for own in (name, self.disk_spelling(name)))
        )
