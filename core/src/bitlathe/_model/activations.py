"""The places where a runtime rounds activations, and how a running model is made to do the same."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from bitlathe import hooks
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import TensorSpec
from bitlathe.errors import ModelError
from bitlathe.manifest import Activations

Role = Literal["input", "key", "value"]
_CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")


@dataclass(frozen=True, eq=False)
class Site:
    """A layer's input, or an attention module's keys or values."""

    module: str
    role: Role
    scheme: Activations
    pool: str
    """Sites of one pool get one range, since servers keep one scale for them."""
    heads: int
    """The number of ranges: 1, unless each head has its own."""
    stored_name: str
    tensors: Mapping[str, TensorSpec]
    """Those that store its range, by suffix."""

    @property
    def stored_tensors(self) -> dict[str, TensorSpec]:
        return {f"{self.stored_name}.{suffix}": spec for suffix, spec in self.tensors.items()}


class Rounding:
    """Passes the activations at some sites through a function."""

    def __init__(self, sites: Iterable[Site], function: Callable[[Site, Tensor], Tensor]) -> None:
        self.inputs: dict[str, Site] = {}
        """By layer."""
        self._cached: dict[str, dict[Role, Site]] = {}
        self._function = function
        for site in sites:
            if site.role == "input":
                self.inputs[site.module] = site
            else:
                self._cached.setdefault(site.module, {})[site.role] = site

    def of_inputs(self, layer: str, values: Tensor) -> Tensor:
        site = self.inputs.get(layer)
        return self._function(site, values) if site and values.numel() else values

    def of_all_inputs(self, values: Mapping[str, Tensor], together: bool) -> list[Tensor]:
        """`of_inputs` by layer. With `together`, one call serves all if no scale spans tokens."""
        schemes = {layer in self.inputs and self.inputs[layer].scheme for layer in values}
        scheme = schemes.pop()
        is_by_token = scheme and not scheme.static and scheme.per in ("token", "group")
        if schemes or not (together and is_by_token):
            return [self.of_inputs(layer, own) for layer, own in values.items()]
        rounded = self.of_inputs(next(iter(values)), torch.cat(list(values.values())))
        return list(rounded.split([len(own) for own in values.values()]))

    def intercept_caches(self, model: nn.Module) -> ExitStack:
        """While open, keys and values are rounded on their way into the cache, after RoPE."""
        handles = ExitStack()
        for name, sites in self._cached.items():
            module = model.get_submodule(name)
            hook = partial(_replace_cache, partial(self._of_cached, sites))
            handles.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        return handles

    def _of_cached(self, sites: Mapping[Role, Site], role: Role, values: Tensor) -> Tensor:
        site = sites[role]
        if site.scheme.per == "head" and values.shape[1] != site.heads:
            raise ModelError(
                f"{site.module} caches {values.shape[1]} heads, and its config says {site.heads}: "
                "give the KV cache one scale for each tensor."
            )
        return self._function(site, values)


NO_ROUNDING = Rounding((), lambda site, values: values)


def as_a_runtime(sites: Iterable[Site], read: Callable[[str], Tensor], packer: Plugins) -> Rounding:
    """Rounds by the packer's arithmetic. `read` gives a stored range's tensors by name."""
    read = cache(read)

    def rounded(site: Site, values: Tensor) -> Tensor:
        stored = {key: read(f"{site.stored_name}.{key}").to(values.device) for key in site.tensors}
        result = packer.call(
            hooks.bitlathe_round_activations,
            values=values.detach().float(),
            role=site.role,
            scheme=site.scheme,
            stored=stored,
        ).to(values.dtype)
        # Gradients pass straight through the rounding.
        return result + (values - values.detach()) if values.requires_grad else result

    return Rounding(sites, rounded)


def cache_argument(module: nn.Module) -> str | None:
    """Its name differs between releases of transformers."""
    parameters = inspect.signature(module.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), None)


@dataclass(frozen=True)
class _RoundingCache:
    """Stands in for transformers' cache, or for the lack of one."""

    rounded: Callable[[Role, Tensor], Tensor]
    real: Any

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        pair = self.rounded("key", keys), self.rounded("value", values)
        return pair if self.real is None else self.real.update(*pair, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def _replace_cache(
    rounded: Callable[[Role, Tensor], Tensor], module: nn.Module, args: Any, kwargs: dict[Any, Any]
) -> Any:
    name = cache_argument(module)
    return args, kwargs | {name: _RoundingCache(rounded, kwargs.get(name))}
