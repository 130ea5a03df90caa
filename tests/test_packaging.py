"""The bundle equals its members, and each way of installing works outside the checkout."""

import ast
import site
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement
from readers import ROOT

MEMBERS = [ROOT / "core", *(p.parent for p in sorted(ROOT.glob("[op]*s/*/pyproject.toml")))]
EXAMPLES = sorted(path.parent for path in ROOT.glob("examples/*/pyproject.toml"))


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text())


def imports(folder):
    """The dotted names that a member's source imports."""
    for path in folder.glob("src/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_installed_bundle_is_the_union_of_its_members():
    bundle, members = distribution("bitlathe"), [project(folder)["project"] for folder in MEMBERS]
    declared = {
        (group, name, target)
        for member in members
        for group, entries in member.get("entry-points", {}).items()
        for name, target in entries.items()
    }
    installed = {(entry.group, entry.name, entry.value) for entry in bundle.entry_points}
    assert installed == declared | {("console_scripts", "bitlathe", "bitlathe.__main__:main")}
    needs = {need for m in members for need in m["dependencies"] if not need.startswith("bitlathe")}
    assert set(map(Requirement, needs)) <= set(map(Requirement, bundle.requires))
    assert {member["version"] for member in members} == {bundle.version}
    assert all(list(folder.glob("src/*/py.typed")) for folder in MEMBERS)


def test_no_floor_is_below_what_transformers_needs():
    ours = {need.name: need for need in map(Requirement, distribution("bitlathe").requires)}
    for name, floor in (("huggingface-hub", "1.30"), ("safetensors", "0.7")):
        assert floor not in ours[name].specifier


@pytest.mark.parametrize("folder", [*MEMBERS, *EXAMPLES], ids=lambda folder: folder.name)
def test_a_member_imports_only_the_public_names_of_members_that_it_declares(folder):
    about = project(folder)["project"]
    for name in imports(folder):
        package, *path = name.split(".")
        owner = package.replace("_", "-")
        if owner.startswith("bitlathe") and owner != about["name"]:
            assert owner in about["dependencies"], name
            assert not any(part.startswith("_") for part in path), name


class Environment:
    """A new environment that borrows this one's third-party packages, and nothing of ours."""

    def __init__(self, folder):
        venv.create(folder)
        self.folder, self.python = folder, folder / "bin/python"
        (packages,) = folder.glob("lib/*/site-packages")
        (borrowed := folder / "borrowed").mkdir()
        for entry in (ROOT / site.getsitepackages()[0]).iterdir():
            if "bitlathe" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        (packages / "z_borrowed.pth").write_text(f"{borrowed}\n")

    def pip(self, *words):
        subprocess.run([self.python, "-m", "pip", "-q", *words], check=True, cwd=self.folder)

    def install(self, *targets):
        self.pip("install", "--no-index", "--no-build-isolation", *targets)

    def bitlathe(self, *words):
        command = [self.folder / "bin/bitlathe", *words]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)


@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_the_bundle_installs_and_quantizes(origin, llama, tmp_path):
    environment, target = Environment(tmp_path / "env"), f"git+file://{ROOT}"
    if origin == "wheel":
        subprocess.run(
            [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
            cwd=ROOT,
            check=True,
        )
        (target,) = tmp_path.glob("*.whl")
    environment.install(target)
    if origin == "wheel":
        # A plugin installed by itself shadows its bundled copy, and leaves it whole when it goes.
        environment.install(ROOT / "observers/minmax")
        assert "bitlathe-minmax" in environment.bitlathe("plugins").stdout
        environment.pip("uninstall", "-y", "bitlathe-minmax")
    flags = ["--algo", "rtn"] if origin == "wheel" else ["--nsamples", "2", "--seqlen", "64"]
    done = environment.bitlathe("quantize", llama, "-o", "out", *flags)
    assert "Wrote and verified" in done.stdout, done.stderr


def test_the_smallest_install(llama, tmp_path):
    environment = Environment(tmp_path / "env")
    members = "core", "plugins/rtn", "observers/minmax", "plugins/serving", "packers/auto_gptq"
    environment.install(*(ROOT / member for member in members))
    words = ["quantize", llama, "-o", "out", "--format", "auto_gptq", "--algo"]
    assert "Wrote and verified" in environment.bitlathe(*words, "rtn").stdout

    (environment.folder / "packers").symlink_to(ROOT / "packers")  # as in a checkout
    words = ["plan", llama, "--algo", "rtn", "--format", "auto_awq"]
    environment.install(environment.bitlathe(*words).stderr.partition("pip install ")[2].strip())
    assert environment.bitlathe(*words).returncode == 0


def test_generated_plugins_and_the_examples(saved, tmp_path):
    environment = Environment(tmp_path / "env")
    kinds = ["algorithm", "observer", "packer", "adapter", "step"]
    environment.install(ROOT)
    for kind in kinds:
        assert not environment.bitlathe("plugins", "new", kind, f"my-{kind}", "-o", kind).returncode
    again = environment.bitlathe("plugins", "new", "packer", "b", "-o", "packer")
    assert "not empty" in again.stderr
    environment.install(*(f"./{kind}" for kind in kinds), *EXAMPLES)
    assert "BROKEN" not in environment.bitlathe("plugins").stdout
    tests = [
        environment.python,
        "-m",
        "pytest",
        "-rp",
        "--rootdir=.",
        "--import-mode=importlib",
        *kinds,
    ]
    done = subprocess.run(tests, cwd=environment.folder, capture_output=True, text=True)
    assert not done.returncode and "skipped" not in done.stdout, done.stdout
    assert all(f"PASSED {kind}" in done.stdout for kind in kinds)

    odd = saved(intermediate_size=8192 + 64, head_dim=24)
    flags = ["--format", "tiled", "--algo", "descent", "--passes", "1"]
    done = environment.bitlathe("plan", odd, *flags)
    assert "multiples of 16 x 64" in done.stdout and "has over 8192 inputs" in done.stdout
    assert done.returncode == 1
