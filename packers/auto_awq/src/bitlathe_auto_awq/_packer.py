from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from bitlathe.contracts import Plan, QuantizedWeight, Reading, Runtime, Scheme, TensorSpec
from bitlathe.errors import RecipeError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_auto_awq import dialect
from bitlathe_auto_awq import tensors as layout
from bitlathe_serving import rules


@dataclass(eq=False)
class AutoAwq:
    options: Options

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        return dialect.read(document) if dialect.recognises(document) else None

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        if plan.quantizes_head:
            raise RecipeError(
                "The format auto_awq cannot declare a packed output layer. Use --format auto_round."
            )
        return {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": plan.main_scheme.group_size,
            # Zero points are stored for symmetric layers too, and servers insist on this flag.
            "zero_point": True,
            "modules_to_not_convert": _float_layers(plan),
        }

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme
    ) -> dict[str, TensorSpec]:
        return layout.describe(shape, scheme)

    @hookimpl
    def bitlathe_pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        return layout.pack(weight)

    @hookimpl
    def bitlathe_unpack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme
    ) -> QuantizedWeight:
        return layout.unpack(tensors, shape, scheme)

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan) -> list[Runtime]:
        everyone = rules.group_size_fault(plan.schemes)
        kinds = {spec.kind for spec, _ in plan.quantized}
        if kinds - {"Linear", "Conv1D"}:
            everyone = "it does not load a packed router"
        elif "Conv1D" in kinds:
            everyone = "it loads only Linear layers in this format; use --format auto_round"
        refusal = everyone or _cpu_kernel_fault(plan)
        if any(spec.is_expert for spec, _ in plan.quantized):
            refusal = "it does not load packed experts in this format; use --format auto_round"
        refusal = rules.own_experts_fault(plan) or rules.setup_fault(plan) or refusal
        servers = everyone or rules.layer_fault(plan)
        if any(spec.is_expert and scheme.group_size == -1 for spec, scheme in plan.quantized):
            servers = servers or "its AWQ kernels need groups in experts"
        sglang = servers or rules.sglang_expert_fault(plan, keeps_names=False)
        transformers = Runtime.transformers(plan, refusal, "gptqmodel")
        return [transformers, rules.vllm(servers), rules.sglang(sglang)]


def _cpu_kernel_fault(plan: Plan) -> str | None:
    """With one group a row, GPTQModel gives torch's int4 kernel a width that torch refuses."""
    widths = {scheme.group_width(spec.shape[1]) for spec, scheme in plan.quantized}
    if widths <= {32, 64, 128, 256}:
        return None
    return "on a CPU, GPTQModel's 4-bit kernel needs --group-size 32, 64 or 128"


def _float_layers(plan: Plan) -> list[str]:
    conflicts, names = plan.fused_conflicts, plan.layout.unloaded_modules
    for spec in (layer.spec for layer in plan.layers if not layer.scheme):
        # Servers know a block's experts by one name only.
        as_set = spec.is_expert and spec.fused_into not in conflicts
        names += [name.rsplit(".", 2)[0] if as_set else name for name in spec.spellings]
    return list(dict.fromkeys(names))
