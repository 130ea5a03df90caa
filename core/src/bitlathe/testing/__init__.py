"""Conformance suites for plugins. `bitlathe plugins check NAME` runs them, and so can pytest."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path

import torch

from bitlathe._plugins.discovery import KINDS, Catalog, Plugin
from bitlathe._plugins.selection import Plugins
from bitlathe.errors import PluginError
from bitlathe.testing import _always_on, _packers, _quantizers
from bitlathe.testing._bench import Bench, require

__all__ = ["checks"]

Check = Callable[[Bench], None]
_SUITES: dict[str, Sequence[Check]] = {
    "algorithm": _quantizers.ALGORITHM,
    "observer": _quantizers.OBSERVER,
    "allocator": _quantizers.ALLOCATOR,
    "step": _quantizers.STEP,
    "packer": _packers.PACKER,
    "adapter": _always_on.ADAPTER,
    "listener": _always_on.LISTENER,
}


def checks(
    name: str, kind: str | None = None, model: str | None = None
) -> dict[str, Callable[[], None]]:
    """An installed plugin's checks, by title. Each one raises if the plugin fails it.

    They run on tiny random models. An adapter is checked on `model` too: a small one of its family.
    """
    if kind is not None and kind not in KINDS:
        raise PluginError(f"'{kind}' is no kind of plugin. There are: {', '.join(KINDS)}.")
    catalog = Catalog()
    kinds = [kind] if kind else sorted({p.kind for p in catalog.plugins if p.name == name})
    if len(kinds) != 1:
        remedy = f"pass --kind {' or '.join(kinds)}" if kinds else "install it with pip first"
        raise PluginError(f"{len(kinds) or 'No'} installed plugins are named '{name}': {remedy}.")
    plugin = catalog.get(kinds[0], name)
    if model and plugin.kind != "adapter":
        raise PluginError("Only an adapter is checked on a model of your own.")
    return {
        check.__name__.strip("_").replace("_", " "): partial(_run, check, plugin, model)
        for check in [
            _its_manifest_imports_no_torch,
            _its_options_and_hooks_are_valid,
            *_SUITES[plugin.kind],
        ]
    }


def _run(check: Check, plugin: Plugin, model: str | None) -> None:
    with tempfile.TemporaryDirectory() as folder, torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        check(Bench(plugin, Path(folder), model))


def _its_manifest_imports_no_torch(bench: Bench) -> None:
    entry = next(iter(entry_points(group=f"bitlathe.{bench.plugin.kind}s", name=bench.plugin.name)))
    script = "import sys; sys.path = sys.argv[2:]; __import__(sys.argv[1])"
    script += "; sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, entry.module, *sys.path], check=False)
    require(
        not done.returncode, f"importing {entry.module} imports torch, which slows every --help"
    )


def _its_options_and_hooks_are_valid(bench: Bench) -> None:
    for name, field in bench.plugin.manifest.options.model_fields.items():
        require(bool(field.description), f"the option {name} has no description for --help")
    Plugins([bench.plugin])
