"""The tests of readers, tokenizers and commands, on the lowest versions that the packages declare.

torch stays as it is installed: PyPI's other versions are CUDA builds of several gigabytes.
"""

import site
import subprocess
import sys
import tomllib
import venv

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version
from readers import ROOT

PROJECTS = ("core", "plugins/*", "observers/*", "packers/*")
TESTS = (
    "test_cli.py",
    "test_data.py",
    "test_data_files.py",
    "test_gguf.py",
    "test_gguf_tokenizer.py",
    "test_gguf_types.py",
    "test_llama_cpp.py",
    "test_mlx.py",
    "test_readers.py",
)
# These borrow auto-round from their own environment, and here it is in the one behind.
ELSEWHERE = (
    "tests/test_readers.py::test_each_width_and_symmetry[auto_round-4-True]",
    "tests/test_readers.py::test_auto_round_packs_asymmetric_4_bits_as_awq",
)
# The tests' own tools, in whichever versions run beside the lowest ones.
TOOLS = ("pytest>=8", "pandas", "scipy", "datasets>=3")


def lower_bounds():
    """For each library that a package needs, the highest of its lower bounds, or None."""
    bounds = {}
    for path in (path for folder in PROJECTS for path in ROOT.glob(f"{folder}/pyproject.toml")):
        for need in map(Requirement, tomllib.loads(path.read_text())["project"]["dependencies"]):
            declared = [Version(each.version) for each in need.specifier if each.operator == ">="]
            bounds.setdefault(canonicalize_name(need.name), []).extend(declared)
    libraries = (name for name in bounds if not name.startswith("bitlathe"))
    return {name: max(bounds[name], default=None) for name in libraries}


def succeed(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    return done.stdout


def test_every_library_has_a_lower_bound():
    assert [name for name, bound in lower_bounds().items() if bound is None] == []


@pytest.mark.long
def test_the_lowest_versions_work(tmp_path, monkeypatch):
    # An environment in front of this one, so that pip installs only what differs.
    venv.create(tmp_path)
    python = tmp_path / "bin/python"
    (packages,) = tmp_path.glob("lib/*/site-packages")
    behind = site.getsitepackages()[0]
    (packages / "behind.pth").write_text(f"import site; site.addsitedir({behind!r})\n")

    bounds = {name: bound for name, bound in lower_bounds().items() if name != "torch"}
    pins = [f"{name}=={bound}" for name, bound in bounds.items()]
    pip = [sys.executable, "-m", "pip", "--python", python]
    succeed(*pip, "install", "--no-compile", "--only-binary=:all:", *pins, *TOOLS)
    show = "import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))"
    assert list(map(Version, succeed(python, "-c", show, *bounds).split())) == [*bounds.values()]

    # A newer version behind may announce a plugin for pytest that the lowest one lacks.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    chosen = [f"tests/{name}" for name in TESTS] + [f"--deselect={name}" for name in ELSEWHERE]
    succeed(python, "-m", "pytest", "-q", "--tb=short", *chosen)
