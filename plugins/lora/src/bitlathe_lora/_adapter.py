"""Read a LoRA, as PEFT or mlx-lm saves one, as changes to its base."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from bitlathe.contracts import Change, Layout, StoredTensors
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_lora import _mlx, _peft
from bitlathe_lora._base import Base
from bitlathe_lora._heads import changed_config
from bitlathe_lora._settings import MlxSettings, read_settings

# Unsloth writes this whatever it loaded, and no repository has such a branch.
_NO_REVISION = "unsloth"


@dataclass(eq=False)
class Lora:
    options: Options

    @hookimpl
    def bitlathe_find_base(self, settings: Mapping[str, Any]) -> tuple[str, str | None]:
        known = read_settings(settings)
        if isinstance(known, MlxSettings):
            return known.model, None
        revision = None if known.revision == _NO_REVISION else known.revision
        return known.base_model_name_or_path, revision or None

    @hookimpl
    def bitlathe_read_adapter(
        self, settings: Mapping[str, Any], tensors: StoredTensors, layout: Layout
    ) -> dict[str, Change]:
        known = read_settings(settings)
        if isinstance(known, MlxSettings):
            return _mlx.read_changes(known, tensors, Base(layout))
        return _peft.read_changes(known, tensors, Base(layout))

    @hookimpl
    def bitlathe_change_config(
        self, settings: Mapping[str, Any], tensors: StoredTensors, layout: Layout
    ) -> dict[str, Any] | None:
        return changed_config(settings, tensors, layout)
