"""What an algorithm or a step sees of the model: one block at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from bitlathe.contracts._layout import Link
from bitlathe.contracts._limits import GridLimits
from bitlathe.contracts._panels import Panel
from bitlathe.contracts._weights import Grid, QuantizedWeight, Scheme

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


@dataclass(frozen=True, eq=False)
class Layer:
    name: str
    weight: Tensor
    """The weight to round, float32 [out, in]. Do not change it."""
    scheme: Scheme
    is_tied: bool = False
    """Whether its rows are the embeddings too, and so must stay near their own values."""


@dataclass(frozen=True)
class Sample:
    """Some calibration tokens, as they reach a group of layers. Each row is a token."""

    inputs: Tensor
    """[tokens, in], in the model as quantized so far."""
    token_weights: Tensor | None = None
    """[tokens]: a router's weights, if the layers belong to an expert."""
    reference_inputs: Tensor | None = None
    """The same tokens in the float model, if asked for."""
    residual: Tensor | None = None
    """[tokens, out]: the stream that the output is added to, in the output's own units.
    Given with the reference, to a lone layer that is seen to be added in that way."""
    reference_residual: Tensor | None = None


class Statistics(ABC):
    """Sums over calibration tokens. Keep them all in `totals`, which processes add up."""

    totals: dict[str, Tensor]
    maxima: Collection[str] = ()
    """The names of totals of which processes take the largest instead."""

    @abstractmethod
    def add(self, sample: Sample) -> None: ...

    @classmethod
    def stacked_sums(cls, sample: Sample, tokens: Tensor) -> dict[str, Tensor]:
        """Optional: what `add` would add to each total, for many experts at once.

        Every tensor has the experts as a first dimension, and rows of zeros follow each one's
        `tokens`. An accelerator calls it in place of `add`, if the class itself defines it.
        """
        raise NotImplementedError


class Stage(ABC):
    """Layers whose inputs are ready at the same moment of the forward pass."""

    groups: list[tuple[Layer, ...]]
    """Each group's layers read the same input. Experts make a stage of many groups."""

    @abstractmethod
    def feed(
        self, statistics: Mapping[tuple[Layer, ...], Statistics], reference: bool = False
    ) -> None:
        """Pass every calibration token of the given groups to their statistics."""


class Block(ABC):
    name: str
    layers: dict[str, Layer]
    """The layers to quantize."""
    vectors: dict[str, Tensor]
    """The norm weights and biases, which an algorithm may adjust."""
    start: Mapping[str, QuantizedWeight]
    """An earlier algorithm's results, for this one to refine. Empty if there is none."""
    output_hessians: Mapping[str, Sequence[Tensor]]
    """By layer: how errors in its outputs raise the whole model's KL divergence, up to a factor.
    Each tensor is a square on the diagonal, for the next band of rows. Experts and tables have
    none, and it is empty unless the manifest says that the algorithm `weighs_outputs`."""
    limits: GridLimits
    device: torch.device
    generator: torch.Generator
    """A CPU generator seeded for this block alone, so that a resumed run repeats exactly."""
    batch_count: int
    blocks_after: int
    """How many later blocks have layers to quantize."""
    processes: int
    """How many processes run this code in step. Each one sees the same values from every method."""

    @abstractmethod
    def observe(self, weight: Tensor, scheme: Scheme, importance: Tensor | None = None) -> Grid:
        """Ask the selected observer for a grid."""

    @abstractmethod
    def observe_layers(
        self, weights: Mapping[str, Tensor], importance: Mapping[str, Tensor] | None = None
    ) -> dict[str, Grid]:
        """`observe` by layer name, with scales shared across rows and layers as their type asks.

        Pass the layers that read one input together. The processes share the work.
        """

    @abstractmethod
    def panels(self, values: Mapping[str, object] | None = None) -> list[Panel]:
        """`layers` in panels. Only small experts on an accelerator share one.

        Pass the grids or results that are to be joined, so that unlike ones stay apart.
        """

    @abstractmethod
    def links(self) -> list[Link]:
        """Where a scale can move from one parameter to others without changing the output."""

    @abstractmethod
    def stages(self) -> Iterator[Stage]:
        """The stages in forward order. Every layer is in exactly one."""

    @abstractmethod
    def use(self, name: str, weight: QuantizedWeight) -> None:
        """Let later stages see this result. If it is final, no forward work is repeated.

        Do not change its tensors afterwards.
        """

    @abstractmethod
    def adjust(self, name: str, vector: Tensor) -> None:
        """Replace one of `vectors`, from now on and in the checkpoint."""

    @abstractmethod
    def forward(
        self,
        batch: int,
        tensors: Mapping[str, Tensor],
        *,
        reference_inputs: bool = False,
        mixed_precision: bool | None = None,
    ) -> Tensor:
        """The block's output with `tensors` in place of those layers' weights and vectors.

        It is differentiable in them. `mixed_precision` is on by default where the device is a GPU.
        False keeps every product in float32, on a CPU with bfloat16 too.
        """

    @abstractmethod
    def reference_output(self, batch: int) -> Tensor:
        """What the float block gives in the float model."""

    @abstractmethod
    def map(self, function: Callable[[Item], Outcome], items: Sequence[Item]) -> list[Outcome]:
        """`function` of each item, with the work shared out among the processes.

        `function` may call only `observe` and `note`, and what it returns must be picklable.
        """

    @abstractmethod
    def note(self, message: str, layer: str | None = None) -> None:
        """Record a fallback or the like, for the user and the report."""
