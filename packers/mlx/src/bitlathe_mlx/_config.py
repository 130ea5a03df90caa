"""The quantization settings in config.json: each module's bits and group size."""

import re
from collections.abc import Mapping
from typing import Any

from pydantic import Field

from bitlathe.contracts import Dialect, Plan, Reading, Recipe
from bitlathe_mlx import AFFINE
from bitlathe_mlx._names import from_mlx, splits_mlp, to_mlx

_WHERE = "in its MLX settings"


class _Settings(Dialect):
    bits: int
    group_size: int
    mode: str = AFFINE.name

    def refusals(self) -> list[str]:
        return [] if self.mode == AFFINE.name else [f"MLX's mode {self.mode}"]


class _Config(_Settings):
    quant_method: str = "mlx"
    modules: dict[str, _Settings | bool] = Field(default_factory=dict)


def write_config(plan: Plan) -> dict[str, Any]:
    main = plan.main_scheme
    config: dict[str, Any] = {"quant_method": "mlx", "mode": AFFINE.name}
    config |= {"group_size": main.group_size, "bits": main.bits}
    for layer in plan.layers:
        scheme, spec = layer.scheme, layer.spec
        if scheme == main or (scheme is None and spec.float_reason):
            continue
        own = {"group_size": scheme.group_size, "bits": scheme.bits} if scheme else False
        config |= dict.fromkeys(
            to_mlx(spec.disk_name, splits_mlp(plan.layout.model.config))[0], own
        )
    return config


def read_config(document: Mapping[str, Any]) -> Reading | None:
    """mlx-lm's own names no method, so it is known by having nothing but these keys and modules."""
    settings = {key: document[key] for key in _Config.model_fields if key in document}
    modules = {key: value for key, value in document.items() if key not in settings}
    is_module = ("." in key or key == "lm_head" for key in modules)
    is_unnamed = {"bits", "group_size"} <= settings.keys() and all(is_module)
    if document.get("quant_method") != "mlx" and ("quant_method" in document or not is_unnamed):
        return None
    config = _Config.parse(settings | {"modules": modules}, _WHERE)
    sections = [own for own in config.modules.values() if isinstance(own, _Settings)]
    notes = Dialect.settle([config, *sections])
    rules = []
    for name, own in config.modules.items():
        fields = _fields(own) if isinstance(own, _Settings) else {"quantize": own}
        # Whether a Granite 4 model is meant is not known here, so both names are given.
        names = dict.fromkeys(from_mlx(name, splits)[0] for splits in (False, True))
        pattern = "|".join(re.escape(each).replace(r"\*", r"\d+") for each in names)
        rules.append({"pattern": f"^(?:{pattern})$", "match": "regex", **fields})
    fields = {"format": "mlx", "number_type": AFFINE.name, "symmetric": False, "rules": rules}
    return Reading(Recipe.parse(fields | _fields(config), _WHERE), notes, lists_floats=False)


def _fields(settings: _Settings) -> dict[str, Any]:
    return {"bits": settings.bits, "group_size": settings.group_size}
