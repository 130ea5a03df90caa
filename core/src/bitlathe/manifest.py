"""What a plugin's entry point refers to. Nothing here imports torch, and a manifest must not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from bitlathe.errors import RecipeError

__all__ = [
    "ALL_ROWS",
    "FLOAT_BITS",
    "GRID_FEATURES",
    "INTEGERS",
    "WHOLE_ROW",
    "Activations",
    "AdapterManifest",
    "AlgorithmManifest",
    "AllocatorManifest",
    "Capabilities",
    "ListenerManifest",
    "Manifest",
    "NumberType",
    "ObserverManifest",
    "Options",
    "PackerManifest",
    "Preset",
    "StepManifest",
]

WHOLE_ROW = -1
"""As a group size: one group for each output channel."""
ALL_ROWS = -1
"""As a number of rows that share a scale: the whole layer."""
FLOAT_BITS = 16
"""As a number of bits: the weights stay in float."""
GRID_FEATURES = frozenset({"levels", "offsets", "scale_levels", "outer_scales", "shared_rows"})
"""All that a `NumberType` can ask of a plugin beyond plain integers, as `Manifest.features`."""


class Options(BaseModel):
    """Validated settings. Each field of a plugin's options becomes a flag and a keyword argument.

    Letter case does not matter in names or in `Literal` choices, and numbers may be strings.
    A null stands for the default, unless the field admits None.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _forgive_spelling(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        cleaned: dict[str, Any] = {}
        for key, value in data.items():
            name = str(key).strip().lower()
            if name not in cls.model_fields:
                cleaned[str(key)] = value
                continue
            if name in cleaned:
                raise ValueError(f"{name} is given twice")
            allowed = _alternatives(cls.model_fields[name].annotation)
            if isinstance(value, str):
                plain = value.strip().lower()
                value = plain if plain in allowed or bool in allowed else value
            if value is not None or type(None) in allowed:
                cleaned[name] = value
        return cleaned

    @classmethod
    def parse(cls, data: Any, where: str) -> Self:
        """Validate `data`, raising a `RecipeError` that starts with `where`."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(str(part) for part in first["loc"])
            message = first["msg"].removeprefix("Value error, ")
            got = f" (got {first['input']!r:.60})" if place and first["type"] != "missing" else ""
            raise RecipeError(f"{where}: {place}{': ' if place else ''}{message}{got}") from None

    @classmethod
    def override(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """Lay the user's flags over a recipe's values. Extend it if options depend on others."""
        return {**stored, **given}


def _alternatives(annotation: Any) -> list[Any]:
    """The members of a union or literal, flattened."""
    if get_origin(annotation) in (None, list, dict, tuple):
        return [annotation]
    return [member for part in get_args(annotation) for member in _alternatives(part)]


@dataclass(frozen=True, kw_only=True)
class NumberType:
    """How a format turns codes into weights: w = scale * (level[code] - zero) + offset.

    Only plain integers have zero points. Floats have the format's `scale_dtype`.
    """

    name: str
    """What `--number-type` and `Scheme.number_type` call it."""
    levels: tuple[float, ...] | None = None
    """Ascending. None stands for the integers from 0."""
    offsets: bool = False
    """Whether each group has a float offset. Its schemes are then asymmetric."""
    scale_levels: tuple[float, ...] | None = None
    """The values that a stored scale can have, ascending, if it is no ordinary float."""
    offset_levels: tuple[float, ...] | None = None
    outer_block: tuple[int, int] | None = None
    """The (rows, columns) that share a second-level scale, which multiplies those levels."""
    rows_per_scale: int = 1
    shared_by_fused: bool = False
    """Whether a scale over `ALL_ROWS` also spans the layers that servers fuse with this one."""
    bits: tuple[int, ...] | None = None
    """The format's widths that it comes in. By default all, or for a table just enough."""
    group_sizes: tuple[int, ...] | None = None
    outer_divides: bool = False
    """Whether the second-level scale is stored as a float32 divisor. New ones are then powers of
    two, whose reciprocals are exact."""
    outer_is_implied: bool = False
    """Whether the second-level scale is not stored, since a runtime works it out as it loads: that
    which takes the block's largest scale to the top level. The scales are then ordinary floats."""

    def __post_init__(self) -> None:
        for table in filter(None, (self.levels, self.scale_levels, self.offset_levels)):
            if list(table) != sorted(set(table)):
                raise ValueError(f"the levels of {self.name} must ascend")
        if self.levels and not (len(self.levels) <= 256 and self.levels[0] < 0 < self.levels[-1]):
            raise ValueError(f"{self.name} needs at most 256 levels, on both sides of zero")
        if self.outer_block and not self.scale_levels:
            raise ValueError(f"the second-level scale of {self.name} needs scale_levels")

    @property
    def features(self) -> frozenset[str]:
        """What a plugin must understand to serve it."""
        has = {
            "levels": self.levels,
            "offsets": self.offsets,
            "scale_levels": self.scale_levels or self.offset_levels,
            "outer_scales": self.outer_block,
            "shared_rows": self.spans_rows,
        }
        return frozenset(name for name, value in has.items() if value)

    @property
    def spans_rows(self) -> bool:
        return self.rows_per_scale != 1 or (self.outer_block or (1, 1))[0] != 1


INTEGERS = NumberType(name="int")


@dataclass(frozen=True, kw_only=True)
class Activations:
    """How a runtime rounds a layer's inputs, or the keys and values that it caches."""

    bits: int
    number_type: str = INTEGERS.name
    """The packer's name for it. The packer also does the rounding."""
    per: Literal["tensor", "head", "token", "group"] = "token"
    """What shares a scale. A group is `group_size` channels of one token."""
    group_size: int | None = None
    symmetric: bool = True
    static: bool = False
    """Whether a scale comes from calibration. With groups, that is a second-level scale."""

    def __str__(self) -> str:
        kind = f"int{self.bits}" if self.number_type == INTEGERS.name else self.number_type
        extent = f"in groups of {self.group_size}" if self.group_size else f"per {self.per}"
        words = ["static" if self.static else "dynamic", *["asymmetric"] * (not self.symmetric)]
        return " ".join([*words, kind, extent])


@dataclass(frozen=True, kw_only=True)
class Preset:
    """A scheme that `--scheme` knows by name. None leaves a choice open."""

    bits: int
    group_size: int | None = None
    symmetric: bool | None = True
    number_type: str = INTEGERS.name
    inputs: Activations | None = None
    alternatives: tuple[str, ...] = ()
    """Other presets that a size budget may give some layers in its place."""
    steps: tuple[str, ...] = ()
    """Those that help it. They run unless the user names steps, or an algorithm without data."""
    mix: str | None = None
    """Becomes `Recipe.mix`, by which the packer gives some layers other schemes."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a format can hold."""

    bits: tuple[int, ...]
    group_sizes: tuple[int, ...] | None = None
    """None admits any size that divides the layer's input width, and -1."""
    asymmetric: bool = True
    symmetric: bool = True
    mixed_schemes: bool = True
    """Whether layers may differ in scheme. Any format must let a layer stay in float."""
    group_index: bool = False
    """Whether a group's columns may lie anywhere, as dynamic act-order needs."""
    signed_scales: bool = True
    scale_dtype: Literal["float16", "bfloat16", "float32", "model"] = "float16"
    lowest_zero: int = 0
    shape_multiples: tuple[int, int] = (1, 1)
    """A layer's (output, input) widths must be multiples of these, or it stays in float."""
    number_types: tuple[NumberType, ...] = (INTEGERS,)
    """The first is the default."""
    activations: bool = False
    """Whether it can declare rounded inputs and a rounded KV cache. It then needs the hooks for
    activations, and `write_config` refuses the kinds that it lacks."""
    rotations: bool = False
    """Whether it can declare `Layout.rotations`."""
    embeddings: Literal["float", "on request", "packed"] = "float"
    """Whether it can hold packed embeddings. `packed` makes that the default, for the head too."""
    fuses: bool = True
    """Whether its runtimes merge layers as `fused_into` says. If not, they only stack experts."""
    usual_group_size: int = 128
    """The largest that is taken when the user names none."""

    def narrowed_to(self, number_type: str) -> "Capabilities | None":
        """What the format can hold in one number type, if it has that."""
        kind = next((kind for kind in self.number_types if kind.name == number_type), None)
        if kind is None:
            return None
        enough = ((len(kind.levels) - 1).bit_length(),) if kind.levels else self.bits
        return replace(
            self,
            bits=kind.bits or enough,
            group_sizes=kind.group_sizes or self.group_sizes,
            asymmetric=kind.offsets or (self.asymmetric and not kind.levels),
            symmetric=not kind.offsets,
            number_types=(kind,),
        )

    def fits(self, shape: tuple[int, int]) -> bool:
        rows, columns = self.shape_multiples
        return shape[0] % rows == 0 and shape[1] % columns == 0


@dataclass(frozen=True, kw_only=True)
class Manifest:
    api_version: int
    """The version of the hooks that the plugin was written for. Write it as a literal: 1."""
    summary: str
    implementation: str
    """`module:Class`. It is imported only when selected, and called with the options."""
    options: type[Options] = Options
    features: frozenset[str] = frozenset()
    """What it understands beyond release 0.1.0: any of `GRID_FEATURES`, `start` for an algorithm
    that refines `Block.start`, and `ranges` for an observer of activations. The plan refuses a
    run that needs more. An observer with `panels` is given many experts as one `Panel`."""


@dataclass(frozen=True, kw_only=True)
class AlgorithmManifest(Manifest):
    calibration: Literal["none", "inputs", "reference"]
    """`inputs` runs data through the quantized model; `reference` through the float one too."""
    observer: str | Callable[[Any], str] = "minmax"
    """The default observer, or a function that picks it from the options."""
    regroups: Callable[[Any], bool] = lambda options: False
    """Whether, with these options, the results carry a group index."""
    efforts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Option presets for `--effort quick`, `standard` and `best`."""
    starts_from: Callable[[Any], str | None] = lambda options: None
    """The algorithm that gives it `Block.start`, with these options and no `--start`."""
    weighs_outputs: Callable[[Any], bool] = lambda options: False
    """Whether, with these options, it needs `Block.output_hessians`."""


@dataclass(frozen=True, kw_only=True)
class StepManifest(Manifest):
    """Changes the model before or after its layers are quantized. Its hooks decide when."""

    calibration: Literal["none", "inputs", "reference"]
    """As for an algorithm. All but `rewrite_parameter` need data."""
    unties: Callable[[Any], bool] = lambda options: False
    """Whether, with these options, a tied output layer needs a weight of its own."""
    as_algorithm: str | None = None
    """If given, `--algo` takes this step's name, and means the step before that algorithm."""
    keeps_aside: float = 0.0
    """The share of the calibration sequences that only `tune_model` may see, to test itself on."""
    changes_output: bool = False
    """Whether its rewriting is meant to change what the model computes. If not, that is proved."""


@dataclass(frozen=True, kw_only=True)
class PackerManifest(Manifest):
    capabilities: Capabilities | Callable[[Any], Capabilities]
    """What the format can hold, or a function that works it out from the options."""
    quant_method: str
    """The `quant_method` that this format's checkpoints declare in config.json."""
    config_files: tuple[str, ...] = ()
    """Files beside config.json that get a copy of the `quantization_config`."""
    recipe_files: tuple[str, ...] = ()
    """Other files that `--recipe FOLDER` looks for, before any config."""
    aliases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Other tools' values of `--format` for it, in lower case, each with the flags it implies."""
    container: str | None = None
    """The file that holds the weights, if not safetensors. It needs the container hooks."""
    presets: Mapping[str, Preset] = field(default_factory=dict)
    """Values of `--scheme`, in upper case."""
    kv_caches: Mapping[str, Activations] = field(default_factory=dict)
    """Values of `--kv-cache`, in lower case."""
    budget_presets: tuple[str, ...] = ()
    """Those that a size budget chooses among, if not just bits and group sizes."""
    container_pattern: str | None = None
    """A glob for the names that a container can have beside `container`, or for its parts."""
    container_files: tuple[str, ...] = ()
    """Other files that `write_container` puts beside it."""


@dataclass(frozen=True, kw_only=True)
class ObserverManifest(Manifest):
    """Chooses scales and zero points."""


@dataclass(frozen=True, kw_only=True)
class AdapterManifest(Manifest):
    """Refines the description of a model. Every installed adapter sees every model."""


@dataclass(frozen=True, kw_only=True)
class ListenerManifest(Manifest):
    """Follows a run. Every installed listener hears every run."""

    files: tuple[str, ...] = ()
    """The files that it adds to each checkpoint. They take the place of the source's."""
    timed_files: tuple[str, ...] = ()
    """Those of them that hold times, and so differ between two runs that are otherwise equal."""


@dataclass(frozen=True, kw_only=True)
class AllocatorManifest(Manifest):
    """Chooses each layer's scheme to fit a size budget."""
