"""One block's task and its result: all that passes between the plan, the engine and the writer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from pydantic import Field
from torch import Tensor

from bitlathe._model.activations import Site
from bitlathe._model.folding import Rescaling
from bitlathe._plan.link_rules import LinkFilter
from bitlathe._plan.target import Target
from bitlathe.contracts import Grid, GridLimits, LayerSpec, QuantizedWeight, Scheme
from bitlathe.manifest import Options


@dataclass(frozen=True)
class BlockPlan:
    """A decoder block, or a table that is quantized: the output layer or the embeddings."""

    name: str
    schemes: dict[LayerSpec, Scheme]
    """The layers to quantize."""
    limits: GridLimits
    """What all the formats can hold."""
    regroups: bool
    seed: int
    blocks_after: int
    """How many later blocks have something to quantize."""
    sites: Sequence[Site] = ()
    """Where its activations are rounded."""
    methods: Mapping[str, str | None] = field(default_factory=dict)
    """Each layer's entry in the recipe's methods. None is the run's own algorithm."""
    link_filters: Sequence[LinkFilter] = ()
    """One for each step."""
    passes_data_on: bool = False
    """Whether the calibration data is needed after it."""
    is_table: bool = False
    is_tied: bool = False
    """Whether it is both tables at once."""


class BlockRecord(Options):
    """What the report says of a block. The resume state stores it."""

    notes: dict[str, list[str]] = Field(default_factory=dict)
    tokens_per_expert: dict[str, int] = Field(default_factory=dict)
    weight_errors: dict[str, float] = Field(default_factory=dict)
    seconds: dict[str, float] = Field(default_factory=dict)
    checksum: int | None = None
    """Of the block's bytes in the working files. Version 1 of the state has none."""


@dataclass(frozen=True)
class BlockResult:
    name: str
    weights: dict[str, QuantizedWeight]
    floats: dict[str, Tensor] = field(default_factory=dict)
    """Parameters to store in place of the source's."""
    record: BlockRecord = field(default_factory=BlockRecord)
    rescalings: Sequence[Rescaling] = ()
    """What steps folded into the block. A resumed run folds it again, into the float model."""
    ranges: dict[str, Tensor] = field(default_factory=dict)
    """The tensors that store its sites' static ranges, by their stored names."""


@dataclass(frozen=True)
class Tuned:
    """What tuning the whole model may change in one block, as it is stored."""

    grids: dict[str, Grid]
    vectors: dict[str, Tensor]

    def plain(self) -> dict[str, Any]:
        """In the types that torch loads without running code."""
        return {"grids": {n: vars(grid) for n, grid in self.grids.items()}, "vectors": self.vectors}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        return cls({name: Grid(**own) for name, own in plain["grids"].items()}, plain["vectors"])


class TuningJournal(Protocol):
    """Holds what steps have kept so far, for a run that is resumed."""

    def progress(self) -> tuple[int, int] | None:
        """How many steps are done, and the next one's own count. None if nothing is kept."""

    def read(self, block: str) -> Tuned: ...

    def write(self, progress: tuple[int, int], blocks: Iterable[tuple[str, Tuned]]) -> None: ...


def plan_blocks(
    target: Target, limits: GridLimits, link_filters: Sequence[LinkFilter] = ()
) -> list[BlockPlan]:
    units = {unit: contents for unit, contents in target.units.items() if unit}
    layout = target.plan.layout
    # The embeddings come last, and repair nothing. If tied, they are solved on the head's inputs.
    embeddings = layout.embeddings.name if layout.embeddings else None
    working = {unit for unit, own in units.items() if own.packed or own.sites} - {embeddings}
    tied_table_waits = layout.is_tied and embeddings in units
    methods = {layer.spec.name: layer.method for layer in target.plan.layers}
    blocks = []
    for number, (unit, contents) in enumerate(units.items()):
        working.discard(unit)
        blocks.append(
            BlockPlan(
                name=unit,
                schemes={layer.spec: layer.scheme for layer in contents.packed},
                limits=limits,
                regroups=target.plan.regroups,
                seed=seed_for(target.plan.recipe.seed, number),
                blocks_after=len(working),
                sites=contents.sites,
                methods={layer.spec.name: methods[layer.spec.name] for layer in contents.packed},
                link_filters=link_filters,
                passes_data_on=bool(working) or tied_table_waits,
                is_table=unit not in layout.blocks,
                is_tied=layout.is_tied and unit == embeddings,
            )
        )
    return blocks


def seed_for(seed: int, number: int) -> int:
    """A seed of its own for each block or process of a run."""
    return seed * 100_003 + number
