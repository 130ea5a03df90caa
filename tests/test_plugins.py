"""A stranger's plugins, found through real entry points."""

import json
import re

import pytest
from outputs import files
from readers import ROOT
from strangers import ALGORITHM
from test_cli import cli

import bitlathe
from bitlathe._plugins.discovery import RESERVED_OPTIONS, Catalog
from bitlathe.errors import PluginError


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
        (
            "bad",
            "class Own(Options): quiet: bool\nMANIFEST = ObserverManifest(**ABOUT, options=Own)",
            "option 'quiet'",
        ),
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


def test_a_used_name_harms_only_the_newcomers(install, saved):
    install("adapter", "moe", "MANIFEST = AdapterManifest(**ABOUT)")
    for _ in range(2):
        install("observer", "own", "MANIFEST = ObserverManifest(**ABOUT)")
    plan = bitlathe.plan(saved("mixtral"))
    assert any(spec.is_expert for spec, _ in plan.quantized)
    assert any("adapter 'moe' from stranger" in note for note in plan.notes)
    with pytest.raises(PluginError, match="uses this name too"):
        bitlathe.plan(saved("mixtral"), observer="own")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("None", "no Grid"),
        ("Grid(grid.scales.T, grid.zeros.T)", "wrong shape"),
        ("Grid(grid.scales * 1.0001, grid.zeros)", "not rounded"),
        ("Grid(grid.scales * 0, grid.zeros)", "scale of zero"),
        ("Grid(grid.scales, grid.zeros * 0.5 + 0.25)", "not whole numbers"),
    ],
)
@pytest.mark.parametrize("algo", ["rtn", "gptq"])
def test_a_wrong_observer_is_named(algo, fault, cause, install, llama, run):
    code = f"""
class Plugin(Base):
    @hookimpl
    def bitlathe_observe(self, weight, scheme, limits):
        grid = limits.cover(*scheme.grouped(weight).aminmax(dim=-1), scheme)
        return {fault}

MANIFEST = ObserverManifest(**ABOUT)
"""
    install("observer", "own", code)
    with pytest.raises(PluginError, match=f"observer 'own' failed.*{cause}"):
        run(llama, algo=algo, observer="own", asym=True)


def test_a_recipes_options_stay_with_their_algorithm(llama):
    recipe = {"quant_method": "gptq", "bits": 4, "group_size": 32, "damp_percent": 0.01}
    assert bitlathe.plan(llama, recipe=recipe).recipe.options["damp"] == 0.01
    plan = bitlathe.plan(llama, recipe=recipe, algo="lathe")
    assert plan.recipe.options["damp"] == bitlathe.plan(llama).recipe.options["damp"] != 0.01
    assert re.search("for other plugins: .*damp", " ".join(plan.notes))


def test_a_newcomers_options_change_no_command(install, llama):
    fields = "iters: bool = False; actorder: int = 0; clip_steps: int = 0; shrink: float = 1.0"
    install("algorithm", "a", ALGORITHM.replace("FAULT", "").replace("shrink: float = 1.0", fields))
    cases = {
        "iters 5": "autoround",
        "actorder none": "gptq",
        "clip-steps 5": "lathe",
        "shrink 2": "a",
    }
    for words, algorithm in cases.items():
        plan = json.loads(cli("plan", llama, *f"--{words}".split(), "--json").stdout)
        assert plan["recipe"]["algorithm"] == algorithm


def test_only_the_first_releases_names_are_reserved():
    listing = (ROOT / "tests/released/0.1.0/surface.txt").read_text()
    flags = re.findall(
        r"--([\w-]+)", " ".join(re.findall("^bitlathe (?:quan|conv).*", listing, re.M))
    )
    arguments = {"model", "checkpoint", "quiet", "listeners", "as_json", "help"}
    assert RESERVED_OPTIONS - arguments <= {flag.replace("-", "_") for flag in flags}


@pytest.mark.parametrize("hook", ["write_container", "open_container"])
def test_a_container_packer_that_lacks_a_hook_is_refused_at_once(hook, install, llama):
    code = f"""
from bitlathe_gguf import MANIFEST as ORIGINAL
from bitlathe_gguf._packer import Gguf

kept = {{name: own for name, own in vars(Gguf).items() if name.startswith("bitlathe_")}}
del kept["bitlathe_{hook}"]
Plugin = type("Plugin", (Base,), kept)
MANIFEST = dataclasses.replace(ORIGINAL, **ABOUT, aliases={{}}, presets={{}}, budget_presets=())
"""
    install("packer", "partial", code)
    with pytest.raises(PluginError, match=f"does not implement bitlathe_{hook}"):
        bitlathe.plan(llama, format="partial")


def test_an_algorithm_for_integers_alone_is_told_of_the_manifests_features(install, llama):
    install("algorithm", "own", ALGORITHM.replace("FAULT", ""))
    with pytest.raises(bitlathe.errors.RecipeError, match="manifest's `features`"):
        bitlathe.plan(llama, algo="own", scheme="NVFP4A16")
