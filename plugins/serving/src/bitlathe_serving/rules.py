"""What vLLM and SGLang refuse on a GPU in any format, and transformers in several."""

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from bitlathe.contracts import LayerSpec, Plan, Runtime, Scheme
from bitlathe.manifest import WHOLE_ROW
from bitlathe_serving._fusing import SGLANG_NAMES

__all__ = [
    "fused_names",
    "group_size_fault",
    "layer_fault",
    "marlin_fault",
    "own_experts_fault",
    "setup_fault",
    "sglang",
    "sglang_expert_fault",
    "vllm",
]

_KERNEL_GROUP_SIZES = (WHOLE_ROW, 32, 64, 128)
_TILES = ((64, 128), (128, 64))


def layer_fault(plan: Plan) -> str | None:
    """Why a server would refuse the choice of quantized layers."""
    specs = [spec for spec, _ in plan.quantized]
    if plan.layout.task:
        return "its loading of quantized models is known only for decoders with an output layer"
    if conflicts := plan.fused_conflicts:
        return f"the layers fused into {next(iter(conflicts))} differ in scheme"
    if any(spec.float_reason and spec.block for spec in specs):
        return "it expects routers and the like in float"
    if any(spec.is_expert and spec.bias for spec in specs):
        return "it is not known to load packed experts that have biases"
    if any(spec.is_expert and not spec.name.endswith("_proj") for spec in specs):
        return "it knows packed experts only as gate, up and down projections"
    return None


def own_experts_fault(plan: Plan) -> str | None:
    """Why transformers would not load packed experts, whichever library reads the format."""
    holders = {spec.fused_into or "" for spec, _ in plan.quantized if spec.is_expert}
    own = [
        name for name in holders if not hasattr(plan.layout.model.get_submodule(name), "has_gate")
    ]
    flags = " ".join(sorted({f"--ignore {name.rpartition('.')[2]}" for name in own}))
    return f"it has no route to packed experts of this class; use {flags}" if own else None


def setup_fault(plan: Plan, emptied: Sequence[LayerSpec] | None = None) -> str | None:
    """As transformers loads some models, such as T5, it reaches for their layers' weights.

    Most libraries replace each packed layer. One that does not passes those that lose `weight`.
    """
    specs = [spec for spec, _ in plan.quantized] if emptied is None else emptied
    code = _setup_code(plan)
    by_name = {*re.findall(r"module(?:\.\w+)*\.(\w+)\.weight\b", code)}
    by_name |= {*re.findall(r"init_weight\(module\.(\w+)", code)}
    by_class = re.findall(r"isinstance\(module, (?:nn\.)?(\w+)\):\s+.*module\.weight", code)
    is_reached = any(spec.name.split(".")[-1] in by_name for spec in specs if not spec.is_expert)
    is_for_all = "elif module.weight" in code
    is_reached |= any(is_for_all or spec.kind in by_class for spec in emptied or ())
    return "it fails as it sets up this model's packed layers" if is_reached else None


def _setup_code(plan: Plan) -> str:
    """The `_init_weights` of the innermost model that holds the blocks, if the family has one."""
    path = plan.layout.blocks[0].split(".")
    owners = (plan.layout.model.get_submodule(".".join(path[:depth])) for depth in range(len(path)))
    function = [owner._init_weights for owner in owners if hasattr(owner, "_init_weights")][-1]
    is_own = function.__module__.startswith("transformers.models.")
    return inspect.getsource(function) if is_own else ""


def group_size_fault(schemes: Iterable[Scheme]) -> str | None:
    """Why the GPU kernels that runtimes have in common would refuse these schemes."""
    if any(scheme.group_size not in _KERNEL_GROUP_SIZES for scheme in schemes):
        return "its kernels need a group size of -1, 32, 64 or 128"
    return None


def fused_names(spec: LayerSpec) -> list[str]:
    """The module that a server merges a dense layer into, under each spelling of its parent.

    SGLang does not always look a fused module up by its parts, so configs name it as well.
    """
    parent, _, leaf = (spec.fused_into or "").rpartition(".")
    if not leaf or parent != spec.name.rpartition(".")[0]:
        return []
    parents = dict.fromkeys(name.rpartition(".")[0] for name in spec.spellings)
    leaves = dict.fromkeys((leaf, SGLANG_NAMES.get(leaf, leaf)))
    return [f"{parent}.{leaf}" for parent in parents for leaf in leaves]


def marlin_fault(
    plan: Plan, schemes: Iterable[Scheme], tiles: Sequence[tuple[int, int]] = _TILES
) -> str | None:
    """Why a server would refuse the dense layers that have these schemes.

    Each must be a whole number of one of `tiles`, which are (outputs, inputs).
    """
    wanted, outputs, inputs = set(schemes), Counter[str](), {}
    for spec, scheme in plan.quantized:
        if scheme in wanted and not spec.is_expert:
            outputs[spec.fused_into or spec.name] += spec.shape[0]
            inputs[spec.fused_into or spec.name] = spec.shape[1]
    for name, count in outputs.items():
        if all(count % rows or inputs[name] % columns for rows, columns in tiles):
            sizes = " or ".join(f"{rows} x {columns}" for rows, columns in tiles)
            return f"its kernel needs shapes in multiples of {sizes}, unlike {name}"
    return None


def sglang_expert_fault(plan: Plan, keeps_names: bool) -> str | None:
    """`keeps_names` says whether the format stores experts under the source's own names."""
    experts = [layer for layer in plan.layers if layer.spec.is_expert]
    is_numbered = any((layer.spec.source_name or "").endswith(".w1") for layer in experts)
    if not is_numbered or not any(layer.scheme for layer in experts):
        return None
    if not keeps_names:
        return "it knows these experts only as w1, w2 and w3; use --format compressed_tensors"
    if any(layer.scheme != plan.main_scheme for layer in experts):
        return "it gives all of this model's experts the main scheme"
    return None


def vllm(refusal: str | None) -> Runtime:
    return Runtime("vLLM", refusal, "vllm serve {shell_folder}")


def sglang(refusal: str | None) -> Runtime:
    return Runtime("SGLang", refusal, "python -m sglang.launch_server --model-path {shell_folder}")
