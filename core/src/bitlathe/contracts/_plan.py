"""A recipe resolved against one model."""

import re
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from bitlathe.contracts._layout import LayerSpec, Layout
from bitlathe.contracts._limits import GridLimits
from bitlathe.contracts._recipe import Recipe, Rule
from bitlathe.contracts._weights import Scheme


def shell_word(path: str) -> str:
    """As this system's shell takes it. cmd.exe knows only double quotes, which no path holds."""
    if sys.platform != "win32":
        return shlex.quote(path)
    return path if re.fullmatch(r"[\w.:/\\-]+", path) else f'"{path}"'


@dataclass(frozen=True)
class PlannedLayer:
    spec: LayerSpec
    scheme: Scheme | None
    """None keeps it in float."""
    reason: str
    rule: Rule | None = None
    """The rule that gave it its scheme, if any."""

    @property
    def method(self) -> str | None:
        """Its entry in the recipe's `methods`. None is the recipe's own algorithm."""
        return self.rule.method if self.rule else None


@dataclass(frozen=True)
class Runtime:
    name: str
    refusal: str | None
    """Why it will not load the checkpoint, or None if it will."""
    usage: str
    """How to load it. `{folder}` stands for the checkpoint as a Python string, and
    `{shell_folder}` as a shell word."""
    remarks: tuple[str, ...] = ()
    """How it runs the checkpoint, such as on which cards it rounds the activations too."""

    def usage_for(self, folder: str) -> str:
        # A file's name goes inside the folder's quotes.
        parts = re.split(r"\{shell_folder\}((?:/[\w.-]+)*)", self.usage)
        parts[::2] = [part.format(folder=repr(folder)) for part in parts[::2]]
        parts[1::2] = [shell_word(folder + name) for name in parts[1::2]]
        return "".join(parts)

    # These helpers keep the rules of release 0.1.0 for its packers. Today's are in a plugin.

    @staticmethod
    def group_size_fault(schemes: Iterable[Scheme]) -> str | None:
        """Why the GPU kernels that runtimes have in common would refuse these schemes."""
        if any(scheme.group_size not in (-1, 32, 64, 128) for scheme in schemes):
            return "its kernels need a group size of -1, 32, 64 or 128"
        return None

    @classmethod
    def transformers(
        cls, plan: "Plan", refusal: str | None, packages: str, config: str | None = None
    ) -> "Runtime":
        """`config` is a `quantization_config` argument that the caller must pass."""
        multimodal = hasattr(plan.layout.model.config, "vision_config")
        auto = "AutoModelForImageTextToText" if multimodal else "AutoModelForCausalLM"
        auto = plan.layout.task.auto_class if plan.layout.task else auto
        extra = f", quantization_config={config}" if config else ""
        call = f"{auto}.from_pretrained({{folder}}, device_map='auto'{extra})"
        return cls("transformers", refusal, f"{call}  # pip install {packages}")

    @classmethod
    def vllm(cls, refusal: str | None) -> "Runtime":
        return cls("vLLM", refusal, "vllm serve {shell_folder}")

    @classmethod
    def sglang(cls, refusal: str | None) -> "Runtime":
        return cls("SGLang", refusal, "python -m sglang.launch_server --model-path {shell_folder}")


@dataclass(frozen=True)
class Choice:
    """Layers that must share a scheme, and the schemes that they may have."""

    layers: tuple[str, ...]
    sizes: dict[Scheme, int]
    """The bytes that the layers take together, with their scales and zero points."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Plan:
    """What a run will do, in one format."""

    model: str
    source_folder: Path
    """The source's files. Its tokenizer and other side files are there once a run has started."""
    recipe: Recipe
    layout: Layout
    layers: list[PlannedLayer]
    limits: GridLimits
    regroups: bool = False
    """Whether the weights carry a group index."""
    exact: bool = False
    """Whether no weight may change, as in a conversion. A container must then round nothing."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    matches: list[tuple[Rule, int]] = field(default_factory=list)
    """How many layers each rule matches."""
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Reasons why `quantize` stops unless it is forced."""
    runtimes: list[Runtime] = field(default_factory=list)
    tensor_parallel_sizes: list[int] = field(default_factory=list)
    source_bytes: int = 0
    output_bytes: int = 0
    bits_per_weight: float = 0.0
    """Over the quantized layers, counting scales and zero points."""
    quantized_share: float = 0.0
    """The share of the model's weights that is quantized."""
    peak_memory: int = 0
    fuses: bool = True
    """As in the format's `Capabilities`."""
    size_advice: str | None = None
    """How to make the output much smaller, if there is an easy way."""
    peak_device_memory: int = 0
    """On an accelerator. It includes the activations that are kept there because there is room."""

    @property
    def quantized(self) -> list[tuple[LayerSpec, Scheme]]:
        return [(layer.spec, layer.scheme) for layer in self.layers if layer.scheme]

    @property
    def main_scheme(self) -> Scheme:
        """The scheme that most layers have."""
        return Counter(scheme for _, scheme in self.quantized).most_common(1)[0][0]

    @property
    def quantizes_head(self) -> bool:
        return any(spec.name == self.layout.head for spec, _ in self.quantized)

    @property
    def embedding_scheme(self) -> Scheme | None:
        return next((s for spec, s in self.quantized if spec is self.layout.embeddings), None)

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(scheme for _, scheme in self.quantized))

    @property
    def serving_fault(self) -> str | None:
        """Why runtimes that fuse layers would refuse the result, by release 0.1.0's rules."""
        if conflicts := self.fused_conflicts:
            return f"the layers fused into {next(iter(conflicts))} differ in scheme"
        if any(spec.float_reason and spec.block for spec, _ in self.quantized):
            return "it expects routers and the like in float"
        if any(spec.is_expert and spec.bias for spec, _ in self.quantized):
            return "it is not known to load packed experts that have biases"
        return None

    @property
    def fused_conflicts(self) -> dict[str, list[PlannedLayer]]:
        """The fused sets whose members differ in scheme, by the fused module's name."""
        sets = defaultdict(list)
        for layer in self.layers:
            if layer.spec.fused_into:
                sets[self.fused_set(layer.spec)].append(layer)
        return {name: group for name, group in sets.items() if len({m.scheme for m in group}) > 1}

    def fused_set(self, spec: LayerSpec) -> str:
        """A name that the layers which need one scheme have in common."""
        if self.fuses or not spec.fused_into:
            return spec.fused_into or spec.name
        if spec.name.startswith(f"{spec.fused_into}."):
            return f"{spec.fused_into}.*.{spec.name.rpartition('.')[2]}"
        return spec.name
