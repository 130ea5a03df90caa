from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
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
from bitlathe.hooks import hookimpl
from bitlathe_auto_gptq import AutoGptqOptions, dialect
from bitlathe_auto_gptq import tensors as layout
from bitlathe_auto_gptq._config import write_config
from bitlathe_auto_gptq._runtimes import check_runtimes, stop_gptqmodel, transformers_fault
from bitlathe_serving import loading, running


@dataclass(eq=False)
class AutoGptq:
    options: AutoGptqOptions

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        return dialect.read(document) if dialect.recognises(document) else None

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        config = write_config(plan, self.options.checkpoint_format)
        return config | stop_gptqmodel(plan, config)

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme
    ) -> dict[str, TensorSpec]:
        return layout.describe(shape, scheme, with_index=True)

    @hookimpl
    def bitlathe_pack(
        self, weight: QuantizedWeight, config: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        return layout.pack(weight, dialect.zero_offset(config), with_index=True)

    @hookimpl
    def bitlathe_unpack(
        self,
        tensors: Mapping[str, Tensor],
        shape: tuple[int, int],
        scheme: Scheme,
        config: Mapping[str, Any],
    ) -> QuantizedWeight:
        return layout.unpack(tensors, shape, scheme, dialect.zero_offset(config))

    @hookimpl
    def bitlathe_write_model_config(
        self, plan: Plan, model_config: Mapping[str, Any], config: Mapping[str, Any]
    ) -> dict[str, Any]:
        return loading.with_stop(model_config, transformers_fault(plan, config))

    @hookimpl
    def bitlathe_start_runtime(
        self, runtime: Runtime, folder: Path, plan: Plan, trust_remote_code: bool
    ) -> AbstractContextManager[RunningModel] | None:
        return running.start(runtime, folder, plan, trust_remote_code)

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan, config: Mapping[str, Any]) -> list[Runtime]:
        return check_runtimes(plan, config)
