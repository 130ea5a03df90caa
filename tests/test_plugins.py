"""A stranger's plugins, found through real entry points."""

import itertools
import sys

import pytest
from outputs import files

import bitlathe
from bitlathe._plugins.discovery import Catalog
from bitlathe.errors import PluginError

HEADER = """
import dataclasses, torch
from bitlathe.contracts import *
from bitlathe.hooks import hookimpl
from bitlathe.manifest import *

class Base:
    def __init__(self, options):
        self.options = options

ABOUT = dict(api_version=1, summary="A test.", implementation=__name__ + ":Plugin")
"""
ALGORITHM = """
class Own(Options):
    shrink: float = 1.0

class Plugin(Base):
    @hookimpl
    def bitlathe_quantize_block(self, block):
        results = {}
        for name, layer in block.layers.items():
            grid = block.observe(layer.weight * self.options.shrink, layer.scheme)
            result = results[name] = QuantizedWeight.nearest(layer.weight, grid, layer.scheme)
        FAULT
        return results

MANIFEST = AlgorithmManifest(**ABOUT, options=Own, calibration="none")
"""
numbers = itertools.count()


@pytest.fixture
def install(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()

    def add(kind, name, code):
        module = f"stranger_{next(numbers)}"
        (site / f"{module}.py").write_text(HEADER + code)
        (info := site / f"{module}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[bitlathe.{kind}s]\n{name} = {module}:MANIFEST\n")
        monkeypatch.syspath_prepend(site)

    yield add
    for module in [name for name in sys.modules if name.startswith("stranger_")]:
        del sys.modules[module]


def test_an_algorithm_with_an_option(install, llama, tmp_path):
    def weights(**options):
        result = bitlathe.quantize(llama, tmp_path / "out", overwrite=True, quiet=True, **options)
        return files(result.output)["model.safetensors"]

    install("algorithm", "own", ALGORITHM.replace("FAULT", ""))
    assert weights(algo="rtn") == weights(algo="own") != weights(algo="own", shrink=0.5)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("raise SystemExit(0)", "SystemExit"),
        ("del results[name]", "is missing"),
        ("result.codes.add_(16)", "codes"),
        ("result.grid.scales.mul_(1.0001)", "not rounded"),
        ("result.grid.scales.mul_(torch.nan)", "NaN"),
        ("result.grid.zeros.add_(1)", "zero points"),
        ("next(block.stages())", "calibration='inputs'"),
    ],
)
def test_a_wrong_algorithm_is_named(fault, cause, install, llama, tmp_path):
    install("algorithm", "own", ALGORITHM.replace("FAULT", fault))
    with pytest.raises(PluginError, match=f"algorithm 'own' failed.*{cause}"):
        bitlathe.quantize(llama, tmp_path / "out", algo="own", quiet=True)


def test_a_packer_that_loses_something_is_caught(install, llama, run):
    code = """
from bitlathe_auto_gptq import MANIFEST as ORIGINAL
from bitlathe_auto_gptq._packer import AutoGptq

class Plugin(AutoGptq):
    @hookimpl
    def bitlathe_pack(self, weight, config):
        tensors = super().bitlathe_pack(weight, config)
        return tensors | {"scales": tensors["scales"].abs()}

MANIFEST = dataclasses.replace(ORIGINAL, **ABOUT)
"""
    install("packer", "lossy", code)
    with pytest.raises(PluginError, match=r"packer 'lossy' failed.*does not unpack"):
        run(llama, format="lossy")


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("bad", "raise ValueError('oops')", "ValueError: oops"),
        ("bad", "assert False", "AssertionError"),
        ("bad", "raise SystemExit(3)", "SystemExit"),
        ("bad", "MANIFEST = 1", "no ObserverManifest"),
        ("bad", "MANIFEST = ObserverManifest(**ABOUT | {'api_version': 2})", "plugin API 2"),
        ("mse", "MANIFEST = ObserverManifest(**ABOUT)", "both use this name"),
    ],
)
def test_a_broken_plugin_is_an_error_only_when_selected(name, code, cause, install, llama):
    install("observer", name, code)
    (broken,) = (plugin for plugin in Catalog().plugins if plugin.fault)
    assert cause in broken.fault
    assert bitlathe.plan(llama, algo="rtn").quantized
    with pytest.raises(PluginError, match=cause):
        bitlathe.plan(llama, algo="rtn", observer=name)


def test_a_misspelt_hook_is_refused(install, llama):
    code = "class Plugin(Base):\n    @hookimpl\n    def bitlathe_noticed(self): ...\n"
    install("listener", "own", code + "MANIFEST = ListenerManifest(**ABOUT)")
    with pytest.raises(PluginError, match=r"listener 'own'.*bitlathe_noticed"):
        bitlathe.plan(llama)


def test_a_broken_adapter_stops_a_run_until_it_is_disabled(install, llama, run):
    install("adapter", "bad", "raise ImportError('gone')")
    with pytest.raises(PluginError, match="--disable bad"):
        run(llama)
    assert run(llama, disable=["bad"]).output.exists()
