"""How transformers renames and merges stored tensors. The one user of its private loading API."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from torch import Tensor
from transformers import conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)


class Conversion:
    def __init__(self, model: Any, keys: Iterable[str]) -> None:
        self._model = model
        self.state = dict(model.state_dict())
        transforms = _transforms(model)
        self._renamings = [t for t in transforms if isinstance(t, WeightRenaming)]
        self._mergers = [t for t in transforms if isinstance(t, WeightConverter)]
        self._converters = {pattern: c for c in self._mergers for pattern in c.source_patterns}

        self.sources: dict[str, list[str]] = defaultdict(list)
        """For each parameter or buffer, the stored tensors that it is made from."""
        self.unused: list[str] = []
        self._routes: dict[str, tuple[str, str]] = {}
        for key in sorted(keys, key=dot_natural_key):
            target, pattern = self._route(key)
            if target not in self.state and key in self.state:
                target, pattern = key, None
            if target not in self.state:
                self.unused.append(key)
            elif pattern is None:
                self.sources[target] = [key]
            else:
                self._routes[key] = target, pattern
                first, *others = self._converters[pattern].target_patterns
                for name in [target, *(target.replace(first, other) for other in others)]:
                    self.sources[name].append(key)
        self.sources = dict(self.sources)

    def destination(self, key: str) -> str | None:
        target, _ = self._route(key)
        return target if target in self.state else None

    def _route(self, key: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        return rename_source_key(key, self._renamings, self._mergers, prefix, self.state)

    def is_direct(self, parameter: str) -> bool:
        """Whether the parameter is one stored tensor, at most renamed."""
        return parameter in self.sources and self.sources[parameter][0] not in self._routes

    def build(self, parameter: str, read: Callable[[str], Tensor]) -> Tensor:
        keys = self.sources[parameter]
        if self.is_direct(parameter):
            return read(keys[0])
        target, pattern = self._routes[keys[0]]
        converter = deepcopy(self._converters[pattern])
        for key in keys:
            converter.add_tensor(target, key, self._routes[key][1], read(key))
        built: Any = converter.convert(target, model=self._model, config=self._model.config)
        return built[parameter][0] if isinstance(built[parameter], list) else built[parameter]


def as_saved(model: Any, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    """The stored tensors that these parameters are made from."""
    return revert_weight_conversion(model, parameters)


def _transforms(model: Any) -> list[Any]:
    """The model's conversions, with any merges that another library's loader has switched off.

    transformers keeps one table for the whole process, so it is mended only for this call.
    """
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")  # fills the table
    table = conversion_mapping._checkpoint_conversion_mapping_cache
    mended = dict(table)
    if conversion_mapping.USER_REGISTERED_MAPPINGS:
        for kind, own in conversion_mapping._build_checkpoint_conversion_mapping().items():
            if _merges(own) and not _merges(table[kind]):
                mended[kind] = own
    conversion_mapping._checkpoint_conversion_mapping_cache = mended
    try:
        return conversion_mapping.get_model_conversion_mapping(model)
    finally:
        conversion_mapping._checkpoint_conversion_mapping_cache = table


def _merges(transforms: list[Any]) -> bool:
    return any(isinstance(transform, WeightConverter) for transform in transforms)
