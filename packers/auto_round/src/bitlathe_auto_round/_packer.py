from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bitlathe.contracts import (
    Plan,
    QuantizedWeight,
    Reading,
    RunningModel,
    Runtime,
    Scheme,
    TensorSpec,
)
from bitlathe.errors import ModelError, RecipeError
from bitlathe.hooks import hookimpl
from bitlathe_auto_awq import tensors as awq
from bitlathe_auto_gptq import tensors as layout
from bitlathe_auto_round import AutoRoundFormatOptions, _dialect
from bitlathe_serving import loading, rules, running

_PORTABLE = "auto_round:auto_gptq"
_AWQ = "auto_round:auto_awq"
_ZERO_OFFSETS = {_PORTABLE: 1, "auto_round:gptq": 1, "auto_round": 0, "auto_round:gptqmodel": 0}


@dataclass(eq=False)
class AutoRoundFormat:
    options: AutoRoundFormatOptions

    # First, because AutoRound also writes configs that name the GPTQ format.
    @hookimpl(tryfirst=True)
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        return _dialect.read(document) if _dialect.recognises(document) else None

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        symmetric = all(scheme.symmetric for scheme in plan.schemes)
        packing = self.options.packing_format or _best_packing(plan)
        if packing == _PORTABLE and not symmetric:
            raise RecipeError(
                f"{_PORTABLE} is for symmetric layers: use --packing-format {_best_packing(plan)}."
            )
        config = {
            "quant_method": "auto-round",
            **_fields(plan.main_scheme),
            "packing_format": packing,
            "block_name_to_quantize": ",".join(plan.layout.block_lists),
        }
        return config | {"extra_config": extra} if (extra := _exceptions(plan)) else config

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme, config: Mapping[str, Any]
    ) -> dict[str, TensorSpec]:
        if _is_awq(config):
            return awq.describe(shape, scheme)
        _zero_offset(config)
        return layout.describe(shape, scheme, with_index=False)

    @hookimpl
    def bitlathe_pack(
        self, weight: QuantizedWeight, config: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        if _is_awq(config):
            return awq.pack(weight)
        return layout.pack(weight, _zero_offset(config), with_index=False)

    @hookimpl
    def bitlathe_unpack(
        self,
        tensors: Mapping[str, Tensor],
        shape: tuple[int, int],
        scheme: Scheme,
        config: Mapping[str, Any],
    ) -> QuantizedWeight:
        if _is_awq(config):
            return awq.unpack(tensors, shape, scheme)
        return layout.unpack(tensors, shape, scheme, _zero_offset(config))

    @hookimpl
    def bitlathe_write_model_config(
        self, plan: Plan, model_config: Mapping[str, Any], config: Mapping[str, Any]
    ) -> dict[str, Any]:
        return loading.with_stop(model_config, _transformers_fault(plan, config))

    @hookimpl
    def bitlathe_start_runtime(
        self, runtime: Runtime, folder: Path, plan: Plan, trust_remote_code: bool
    ) -> AbstractContextManager[RunningModel] | None:
        return running.start(runtime, folder, plan, trust_remote_code)

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan, config: Mapping[str, Any]) -> list[Runtime]:
        servers = rules.layer_fault(plan)
        if _is_awq(config):
            servers = servers or _awq_fault(plan.schemes) or _awq_expert_fault(plan)
        elif not _zero_offset(config):
            servers = f"it refuses the plain auto_round packing{_way_to_serve(plan)}"
        else:
            marlin = [scheme for scheme in plan.schemes if scheme.bits in (4, 8)]
            servers = rules.group_size_fault(marlin) or servers
        sglang = servers or rules.sglang_expert_fault(plan, keeps_names=False)
        if not (sglang or _is_awq(config)):
            is_narrow = any(scheme.bits not in (4, 8) for scheme in plan.schemes)
            sglang = "it loads this format only at 4 or 8 bits" if is_narrow else None
            sglang = sglang or rules.marlin_fault(plan, plan.schemes)
        return [*_in_python(plan, config), rules.vllm(servers), rules.sglang(sglang)]


def _transformers_fault(plan: Plan, config: Mapping[str, Any]) -> loading.Fault | None:
    # GPTQModel's kernels also take groups of 16, which the servers' do not.
    as_awq = [scheme for scheme in plan.schemes if _is_awq(config) and scheme.group_size != 16]
    return loading.auto_round_fault(plan) or loading.silent(_awq_fault(as_awq))


def _in_python(plan: Plan, config: Mapping[str, Any]) -> list[Runtime]:
    """transformers, and for an embedding model sentence-transformers."""
    packages = "auto-round gptqmodel" if _is_awq(config) else "auto-round"
    runtimes = [loading.through_auto_round(plan, _transformers_fault(plan, config), packages)]
    if not (task := plan.layout.task):
        return runtimes
    if task.auto_class == "AutoModel":
        usage = f"SentenceTransformer({{folder}}){loading.INSTALL}sentence-transformers {packages}"
        runtimes.append(replace(runtimes[0], name="sentence-transformers", usage=usage))
    # GPTQModel's AWQ kernels compute in 16 bits alone.
    return runtimes if _is_awq(config) else [_in_float32(runtime) for runtime in runtimes]


def _in_float32(runtime: Runtime) -> Runtime:
    """auto-round forces 16 bits, in which most CPUs multiply a batch dozens of times slower."""
    usage = runtime.usage.replace(loading.INSTALL, f".to(torch.float32){loading.INSTALL}")
    remark = "float32 keeps it fast on a CPU; on a GPU, leave out .to(torch.float32)"
    return replace(runtime, usage=usage, remarks=() if runtime.refusal else (remark,))


def _is_awq(config: Mapping[str, Any]) -> bool:
    return config.get("packing_format") == _AWQ


def _best_packing(plan: Plan) -> str:
    if all(scheme.symmetric for scheme in plan.schemes):
        return _PORTABLE
    return "auto_round" if _awq_fault(plan.schemes) else _AWQ


def _way_to_serve(plan: Plan) -> str:
    """Advice for a plan with the plain packing, where one flag is enough."""
    if rules.layer_fault(plan) or rules.group_size_fault(plan.schemes):
        return ""
    if (packing := _best_packing(plan)) != "auto_round":
        return f"; use --packing-format {packing}"
    if any(spec.kind == "Conv1D" for spec, _ in plan.quantized):
        return ""
    if all(scheme.bits in (4, 8) for scheme in plan.schemes):
        return "; use --format compressed_tensors"
    return "; for vLLM, use --format compressed_tensors"


def _awq_fault(schemes: list[Scheme]) -> str | None:
    if any(scheme.bits != 4 for scheme in schemes):
        return "its AWQ kernels need 4 bits"
    return rules.group_size_fault(schemes)


def _awq_expert_fault(plan: Plan) -> str | None:
    whole = any(spec.is_expert and scheme.group_size == -1 for spec, scheme in plan.quantized)
    return "its AWQ kernels need groups in experts" if whole else None


def _zero_offset(config: Mapping[str, Any]) -> int:
    packing = config.get("packing_format") or _PORTABLE
    if packing not in _ZERO_OFFSETS:
        raise ModelError(f"The auto_round packer cannot read the packing_format {packing}.")
    return _ZERO_OFFSETS[packing]


def _fields(scheme: Scheme | None) -> dict[str, Any]:
    if scheme is None:
        return {"bits": 16, "data_type": "float"}
    grid = {"bits": scheme.bits, "group_size": scheme.group_size, "sym": scheme.symmetric}
    return grid | {"data_type": "int"}


def _exceptions(plan: Plan) -> dict[str, Any]:
    """Exact names, in every spelling, of the layers that the base scheme would get wrong."""
    main, conflicts = plan.main_scheme, plan.fused_conflicts
    extra = dict.fromkeys(plan.layout.unloaded, _fields(None))
    for layer in plan.layers:
        spec = layer.spec
        if layer.scheme != (main if spec.block else None):
            names = spec.spellings
            if spec.is_expert and spec.fused_into not in conflicts:
                # Servers know a block's experts by one name only.
                names = [name.rsplit(".", 2)[0] for name in names]
            elif spec.fused_into not in conflicts:
                names += rules.fused_names(spec)
            extra |= dict.fromkeys(names, _fields(layer.scheme))
    return extra
