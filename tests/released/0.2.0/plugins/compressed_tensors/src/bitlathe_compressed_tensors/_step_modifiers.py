"""llm-compressor's modifiers that change a model before it is rounded, as steps."""

from collections.abc import Iterable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from bitlathe.contracts import Dialect, LinkRule, Step
from bitlathe.errors import RecipeError
from bitlathe_compressed_tensors._arguments import Weights
from bitlathe_compressed_tensors._modifiers import LIFECYCLE_KEYS, Modifier
from bitlathe_compressed_tensors._sections import Group
from bitlathe_compressed_tensors._targets import Names, as_regex, is_class


def _named(entry: Any) -> Any:
    """SmoothQuant's pair has the balance layers first, and an old AWQ's has them last."""
    if not (isinstance(entry, list | tuple) and len(entry) == 2):
        return entry
    balance, smooth = entry if isinstance(entry[1], str) else reversed(entry)
    return {"smooth_layer": smooth, "balance_layers": balance}


class _Mapping(Dialect):
    smooth_layer: str
    balance_layers: Names


Mappings = list[Annotated[_Mapping, BeforeValidator(_named)]]
Rotations = Annotated[
    list[str], BeforeValidator(lambda names: [str(name).lower() for name in _listed(names)])
]


def _listed(value: Any) -> Iterable[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _rescaling(name: str, options: dict[str, Any], mappings: Mappings, ignore: Names) -> Step:
    links = tuple(
        LinkRule(
            producer=as_regex(mapping.smooth_layer),
            consumers=tuple(map(as_regex, mapping.balance_layers)),
        )
        for mapping in mappings
    )
    return Step(name=name, options=options, links=links, ignore=tuple(map(as_regex, ignore)))


class StepModifier(Dialect):
    inert: ClassVar = LIFECYCLE_KEYS

    def step(self) -> Step | None:
        return None

    def notes(self) -> list[str]:
        return []


class IMatrixGatherer(StepModifier):
    """The algorithm that a later modifier's observer selects gathers the same sums itself."""

    inert: ClassVar = {*LIFECYCLE_KEYS, "targets", "ignore", "weight_observer"}


class SmoothQuantModifier(StepModifier):
    smoothing_strength: float = 0.5
    algorithm: Literal["smoothquant", "log_equalization"] = "smoothquant"
    mappings: Mappings = Field(default_factory=list)
    ignore: Names = Field(default_factory=list)

    def step(self) -> Step:
        options = {
            "strength": self.smoothing_strength if self.algorithm == "smoothquant" else None,
            "method": self.algorithm,
            "measure": "range",
        }
        return _rescaling("smoothquant", options, self.mappings, self.ignore)

    def notes(self) -> list[str]:
        is_idle = self.algorithm != "smoothquant" and "smoothing_strength" in self.model_fields_set
        return ["smoothing_strength has no effect on log equalization."] * is_idle


class LogarithmicEqualizationModifier(SmoothQuantModifier):
    algorithm: Literal["smoothquant", "log_equalization"] = "log_equalization"


class AwqModifier(Modifier):
    """Older releases put the scheme inside it, and the oldest only its bits and group size."""

    mappings: Mappings = Field(default_factory=list)
    duo_scaling: bool | Literal["both"] = True
    n_grid: int = 20
    apply_clip: bool = True
    bits: int | None = None
    group_size: int = 128
    symmetric: bool = False

    inert: ClassVar = {*Modifier.inert, "max_chunk_memory", "smooth_layer_quantization"}

    def groups(self) -> list[Group]:
        if (listed := super().groups()) or self.bits is None:
            return listed
        weights = Weights(num_bits=self.bits, group_size=self.group_size, symmetric=self.symmetric)
        return [Group(targets=self.targets, weights=weights)]

    def step(self) -> Step:
        options = {"duo_scaling": self.duo_scaling, "grid": self.n_grid, "clip": self.apply_clip}
        return _rescaling("awq", options, self.mappings, [] if self.groups() else self.ignore)


class _RotatingModifier(StepModifier):
    transform_type: Literal["hadamard", "random-hadamard", "random-matrix"] = "hadamard"
    transform_block_size: int | None = None

    inert: ClassVar = {*LIFECYCLE_KEYS, "precision", "mappings", "norm_mappings"}
    unsupported: ClassVar = {"randomize": "shuffled rotations", "learnable": "learned rotations"}

    def _step(self, asked: list[str], known: set[str]) -> Step | None:
        if unknown := set(asked) - known:
            raise RecipeError(f"it names the unknown rotation {min(unknown)}.")
        return rotating_step(asked, self.transform_block_size)

    def notes(self) -> list[str]:
        if self.transform_type == "hadamard":
            return []
        return [
            f"{self.transform_type} runs as Hadamard rotations: with random signs where they are "
            "folded, and plain at run time, for which vLLM has a fast kernel."
        ]


class SpinQuantModifier(_RotatingModifier):
    rotations: Rotations = Field(default_factory=lambda: ["r1", "r2"])

    # A saved recipe spells out the config that the other keys gave.
    inert: ClassVar = {*_RotatingModifier.inert, "transform_config"}

    def step(self) -> Step | None:
        return self._step(self.rotations, {"r1", "r2", "r3", "r4"})

    def notes(self) -> list[str]:
        left_out = (
            "R3 is left out: it changes only the KV cache's rounding, and no runtime runs it."
        )
        return super().notes() + [left_out] * ("r3" in self.rotations)


class QuipModifier(_RotatingModifier):
    rotations: Rotations = Field(default_factory=lambda: ["v"])
    transform_type: Literal["hadamard", "random-hadamard", "random-matrix"] = "random-hadamard"
    targets: Names = Field(default_factory=list)
    ignore: Names = Field(default_factory=list)

    inert: ClassVar = {*_RotatingModifier.inert, "transform_config"}

    def step(self) -> Step | None:
        step = self._step(self.rotations, {"u", "v"})
        targets = [] if any(map(is_class, self.targets)) else self.targets
        scope = {
            "targets": list(map(as_regex, targets)),
            "ignore": list(map(as_regex, self.ignore)),
        }
        return step and step.model_copy(update={"options": step.options | scope})


def rotating_step(names: Iterable[str], block_size: int | None) -> Step | None:
    """From SpinQuant's and QuIP's names for rotations, in lower case."""
    asked = set(names) & {"r1", "r2", "r4", "u", "v"}
    options = {
        "residual": "r1" in asked,
        "values": "r2" in asked,
        "online_inputs": "all" if "v" in asked else "mlp" if "r4" in asked else "none",
        "online_outputs": "u" in asked,
        "block_size": block_size,
    }
    return Step(name="rotate", options=options) if asked else None
