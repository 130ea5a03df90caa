"""The plugins of one run, behind one pluggy manager."""

import pkgutil
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import pluggy

from bitlathe import hooks
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe.errors import BitlatheError, PluginError

Arguments = ParamSpec("Arguments")
Reply = TypeVar("Reply")

_REQUIRED_HOOKS = {
    "algorithm": ["quantize_block"],
    "observer": ["observe"],
    "packer": ["write_config", "read_config", "describe_tensors", "pack", "unpack"],
    "allocator": ["measure_block", "allocate"],
}
# How the allocators of CPUs, CUDA and ROCm, their matrix libraries, Metal and XPUs say it.
_OUT_OF_MEMORY = (
    *("out of memory", "allocate memory", "not enough memory", "_alloc_failed", "bad_alloc"),
    *("invalid buffer size", "insufficient memory", "out_of_device_memory", "out_of_host_memory"),
)


class Plugins:
    def __init__(
        self,
        selected: Iterable[Plugin],
        options: Mapping[str, Any] | None = None,
        listeners: Sequence[object] = (),
        companions: Sequence["Plugins"] = (),
        methods: Mapping[str, "Plugins"] | None = None,
    ) -> None:
        self.selected = list(selected)
        self.companions = companions
        """The steps, an algorithm to start from, and the observer of ranges, in that order. Each
        answers its hooks by itself."""
        self.methods = methods or {}
        """For each of the recipe's methods, its algorithm and observer."""
        self._manager = pluggy.PluginManager("bitlathe")
        self._manager.add_hookspecs(hooks)
        self.options = [plugin.options(options or {}) for plugin in self.selected]
        for plugin, own in zip(self.selected, self.options, strict=True):
            self._register(str(plugin), plugin, own)
        for number, listener in enumerate(listeners):
            self._register(f"listener {type(listener).__name__} ({number + 1})", listener, None)

    def _register(self, label: str, source: object, options: object) -> None:
        try:
            if isinstance(source, Plugin):
                instance = pkgutil.resolve_name(source.manifest.implementation)(options)
                for hook in _required_hooks(source):
                    if not hasattr(instance, f"bitlathe_{hook}"):
                        raise TypeError(f"it does not implement bitlathe_{hook}")
                if source.kind == "step":
                    _check_step(instance, source.manifest.calibration)
                source = instance
            self._manager.register(source, label)
            self._manager.check_pending()
        except BitlatheError:
            raise
        except (Exception, SystemExit) as error:
            raise PluginError(f"The {label} cannot be loaded: {_describe(error)}") from error

    def of_kind(self, kind: str) -> list[Plugin]:
        return [plugin for plugin in self.selected if plugin.kind == kind]

    def steps_with(self, hook: Callable[..., Any]) -> list["Plugins"]:
        steps = (each for each in self.companions if each.of_kind("step"))
        return [
            step for step in steps if getattr(step._manager.hook, hook.__name__).get_hookimpls()
        ]

    def call(
        self, hook: Callable[Arguments, Reply], *_: Arguments.args, **arguments: Arguments.kwargs
    ) -> Reply:
        """The first answer to `hook`, which is one of the functions in `bitlathe.hooks`."""
        return self._call(hook.__name__, arguments)

    def collect(
        self,
        hook: Callable[Arguments, Reply | None],
        *_: Arguments.args,
        **arguments: Arguments.kwargs,
    ) -> list[Reply]:
        """Every answer to a hook that all plugins hear."""
        everyone = (self, *self.companions, *self.methods.values())
        return [reply for each in everyone for reply in each._call(hook.__name__, arguments)]

    def _call(self, name: str, arguments: Mapping[str, Any]) -> Any:
        """An unexpected exception is blamed on the plugin that it came from."""
        try:
            return getattr(self._manager.hook, name)(**arguments)
        except BitlatheError:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise PluginError(f"The {self._culprit(error)} failed: {_describe(error)}") from error

    def notice(self, message: str) -> None:
        self.collect(hooks.bitlathe_notice, message=message)

    def _culprit(self, error: BaseException) -> str:
        labels = {id(plugin): label for label, plugin in self._manager.list_name_plugin()}
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        owners = [labels.get(id(frame.f_locals.get("self"))) for frame in reversed(frames)]
        return next(filter(None, owners), "plugin")


def _required_hooks(plugin: Plugin) -> list[str]:
    required = _REQUIRED_HOOKS.get(plugin.kind, [])
    if plugin.kind == "packer" and plugin.manifest.container:
        return [*required, "write_container", "open_container"]
    return required


def _check_step(step: object, calibration: str) -> None:
    calibrated = "rescale_block", "clip_block", "tune_model"
    needs_data = any(hasattr(step, f"bitlathe_{hook}") for hook in calibrated)
    if not (needs_data or hasattr(step, "bitlathe_rewrite_parameter")):
        raise TypeError("it implements none of a step's hooks")
    if needs_data and calibration == "none":
        raise TypeError("its hooks need data, and its manifest has calibration='none'")


def always_on(catalog: Catalog, kinds: Iterable[str], disabled: Sequence[str]) -> list[Plugin]:
    """The installed plugins of kinds that take part without being selected."""
    optional = [*catalog.of_kind("adapter"), *catalog.of_kind("listener")]
    if unknown := set(disabled) - {plugin.name for plugin in optional}:
        raise PluginError(f"--disable names no installed adapter or listener: {min(unknown)}")
    active = [p for p in optional if p.kind in kinds and p.name not in disabled]
    working = {plugin.name for plugin in catalog.working("adapter")}
    for plugin in active:
        # Going on without an adapter would silently change which layers are quantized.
        if plugin.fault and plugin.kind == "adapter" and plugin.name not in working:
            raise PluginError(
                f"The {plugin} cannot be used: {plugin.fault}. "
                f"Repair it, or pass --disable {plugin.name}."
            )
    return [plugin for plugin in active if not plugin.fault]


def is_out_of_memory(error: BaseException) -> bool:
    refused = any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and refused)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
