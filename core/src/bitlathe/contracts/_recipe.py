"""What the user asked for, apart from any model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, ConfigDict, Field

from bitlathe.contracts._weights import Scheme
from bitlathe.errors import RecipeError
from bitlathe.manifest import FLOAT_BITS, WHOLE_ROW, Activations, Options


def _check_group_size(size: int) -> int:
    if size < 1 and size != WHOLE_ROW:
        raise ValueError("must be positive, or -1 for one group per output channel")
    return size


def _check_embedding_bits(bits: int) -> int:
    if not (1 <= bits <= 8 or bits == FLOAT_BITS):
        raise ValueError(f"must be from 1 to 8, or {FLOAT_BITS} for float")
    return bits


Bits = Annotated[int, Field(ge=1, le=8)]
GroupSize = Annotated[int, AfterValidator(_check_group_size)]


class Rule(Options):
    """Gives the layers that it matches a scheme, or keeps them in float."""

    pattern: str = Field(min_length=1)
    match: Literal["segments", "name", "regex", "name_or_regex", "class"] = "segments"
    """`segments` is the user's own kind. The others let each tool's config keep its meaning:
    a whole name, a regex search, the first of those two that finds anything, or a class name."""
    quantize: bool = True
    bits: Bits | None = None
    group_size: GroupSize | None = None
    symmetric: bool | None = None
    number_type: str | None = None
    inputs: Activations | Literal["float"] | None = None
    method: str | None = None
    """One of the recipe's `methods`, in place of its own algorithm."""
    unless: tuple["Rule", ...] = ()
    """It passes over the layers that any of these match."""


class Method(Options):
    """An algorithm for some of the layers, with an observer and options of its own."""

    algorithm: str
    observer: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)


class LinkRule(Options):
    """Selects the links whose producer, and some of whose consumers, these regexes find."""

    producer: str
    consumers: tuple[str, ...]


class Step(Options):
    """A step plugin, with options that are its alone."""

    name: str
    options: dict[str, Any] = Field(default_factory=dict)
    links: tuple[LinkRule, ...] = ()
    """If there are any, the step sees only the links that they select."""
    ignore: tuple[str, ...] = ()
    """Regexes. The step sees no link whose producer, or all of whose consumers, they find."""


class Recipe(Options):
    """None leaves a choice to the planner. A plan's recipe has those choices filled in."""

    algorithm: str | None = None
    format: str | None = None
    observer: str | None = None
    range_observer: str | None = None
    """Chooses the static ranges of activations."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The selected plugins' options."""
    start: str | None = None
    """An algorithm whose results `algorithm` refines."""
    steps: tuple[Step, ...] = ()
    methods: dict[str, Method] = Field(default_factory=dict)
    """By the names that rules call them."""

    bits: Bits = 4
    group_size: GroupSize | None = None
    symmetric: bool = True
    number_type: str | None = None
    """None is plain integers, or for a format without them its first type."""
    inputs: Activations | None = None
    kv_cache: Activations | None = None
    signed_scales: bool = True
    rules: tuple[Rule, ...] = ()
    """The first rule that matches a layer decides. Fields it leaves out come from above."""
    quantize_unmatched: bool = True
    lm_head: bool = False
    embedding_bits: Annotated[int, AfterValidator(_check_embedding_bits)] | None = None
    """For the embeddings and the output layer. None leaves them to the format."""
    mix: str | None = None
    """The format's name for a way to vary the scheme by layer."""

    dataset: str | None = None
    dataset_config: str | None = None
    dataset_split: str | None = None
    dataset_column: str | None = None
    blend: float | None = Field(None, ge=0, lt=1)
    """The share of the sequences that come from the built-in corpus, beside a data set."""
    nsamples: int | None = Field(None, ge=1)
    seqlen: int | None = Field(None, ge=2)
    batch_size: int | None = Field(None, ge=1)
    seed: int = Field(0, ge=0, lt=2**32)
    offload_activations: bool = False

    @property
    def activations(self) -> list[Activations]:
        """Every way of rounding them that it names."""
        named = [self.inputs, self.kv_cache, *(rule.inputs for rule in self.rules)]
        return [each for each in named if isinstance(each, Activations)]


SCHEME_FIELDS = [field.name for field in fields(Scheme)]


def scheme_fields(source: Recipe | Rule | None) -> dict[str, Any]:
    """Those of a scheme's fields that a recipe or a rule sets."""
    values = {name: getattr(source, name, None) for name in SCHEME_FIELDS}
    given = {name: value for name, value in values.items() if value is not None}
    return given | {"inputs": None} if given.get("inputs") == "float" else given


class Dialect(Options):
    """A section of another tool's config. Its fields are the keys that have an effect."""

    model_config = ConfigDict(extra="allow")
    inert: ClassVar[Collection[str]] = ()
    """Keys that are known to change nothing in the weights."""
    unsupported: ClassVar[Mapping[str, str]] = {}
    """Keys that must be empty or false, each with what it would ask for."""

    def refusals(self) -> list[str]:
        extra = {key.lower(): value for key, value in (self.model_extra or {}).items()}
        asked = [key for key in self.unsupported if extra.get(key) not in (None, False, {}, [], "")]
        return [f"{self.unsupported[key]} ({key})" for key in asked]

    @staticmethod
    def settle(sections: Iterable["Dialect"]) -> list[str]:
        """Refuse all that `sections` cannot have, or return notes on the keys without effect."""
        refusals: dict[str, None] = {}
        idle: dict[str, bool] = {}
        for section in sections:
            refusals |= dict.fromkeys(section.refusals())
            # An empty key of the unsupported kind asks for nothing, and is not worth a word.
            extra = (k for k in section.model_extra or {} if k.lower() not in section.unsupported)
            idle |= {key: key.lower() in section.inert for key in extra}
        if refusals:
            raise RecipeError(f"it asks for what bitlathe cannot do: {'; '.join(refusals)}.")
        titles = {True: "Keys with no effect here", False: "Unknown keys, which have no effect"}
        lists = {title: [k for k in idle if idle[k] == known] for known, title in titles.items()}
        return [f"{title}: {', '.join(keys)}." for title, keys in lists.items() if keys]


@dataclass(frozen=True)
class Reading:
    """A recipe as a packer read it from a file."""

    recipe: Recipe
    notes: list[str] = field(default_factory=list)
    """Lines for the user: keys without effect, and choices made on their behalf."""
    regroups: bool = False
    """Whether a checkpoint with this config may carry a group index."""
    rotations: Sequence[tuple[Rule, Literal["input", "output"], int | None]] = ()
    """Such a checkpoint's rotations at run time: the layers, the side, and a size if not all."""
    lists_floats: bool = True
    """Whether such a config names the float layers. If not, they are those that are not packed."""
