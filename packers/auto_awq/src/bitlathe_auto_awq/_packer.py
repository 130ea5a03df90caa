from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

from bitlathe.contracts import (
    Plan,
    QuantizedWeight,
    Reading,
    RunningModel,
    Runtime,
    Scheme,
    TensorSpec,
)
from bitlathe.errors import RecipeError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_auto_awq import dialect
from bitlathe_auto_awq import tensors as layout
from bitlathe_serving import loading, rules, running
from bitlathe_serving.loading import Fault, loud, silent

_ONLY_LINEAR = "it loads only Linear layers in this format"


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
    def bitlathe_write_model_config(
        self, plan: Plan, model_config: Mapping[str, Any]
    ) -> dict[str, Any]:
        return loading.with_stop(model_config, _transformers_fault(plan))

    @hookimpl
    def bitlathe_start_runtime(
        self, runtime: Runtime, folder: Path, plan: Plan, trust_remote_code: bool
    ) -> AbstractContextManager[RunningModel] | None:
        return running.start(runtime, folder, plan, trust_remote_code)

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan) -> list[Runtime]:
        servers = rules.group_size_fault(plan.schemes) or rules.layer_fault(plan)
        if any(spec.kind == "Conv1D" for spec, _ in plan.quantized):
            servers = _ONLY_LINEAR + loading.use_auto_round(plan)
        if any(spec.is_expert and scheme.group_size == -1 for spec, scheme in plan.quantized):
            servers = servers or "its AWQ kernels need groups in experts"
        sglang = servers or rules.sglang_expert_fault(plan, keeps_names=False)
        transformers = loading.runtime(plan, _transformers_fault(plan), "gptqmodel")
        return [transformers, rules.vllm(servers), rules.sglang(sglang)]


def _transformers_fault(plan: Plan) -> Fault | None:
    specs, advice = [spec for spec, _ in plan.quantized], loading.use_auto_round(plan)
    if any(spec.kind == "Conv1D" for spec in specs):
        return loud(_ONLY_LINEAR + advice)
    if reason := rules.setup_fault(plan):
        return loud(reason + advice)
    if reason := rules.own_experts_fault(plan):
        return silent(reason)
    if any(spec.is_expert for spec in specs) and not loading.has_plain_experts(plan, "awq"):
        return silent(f"it does not load packed experts in this format{advice}")
    if any(spec.float_reason and spec.kind != "Linear" for spec in specs):
        return silent("it does not load a packed router")
    # The servers no longer take these scales, so they cannot be stored.
    if plan.layout.model.config.model_type in AWQ_SCALES_MAPPINGS:
        return silent(f"for this family it needs scales for the activations{advice}")
    kernels = rules.group_size_fault(plan.schemes) or _cpu_kernel_fault(plan)
    return loading.weight_reading_fault(plan) or loud(kernels)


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
