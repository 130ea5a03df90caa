"""vLLM's and SGLang's wheels, unpacked, and what their model files say of fused layers."""

import ast
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections import defaultdict
from functools import cache
from pathlib import Path

from filelock import FileLock

WHEELS = ["vllm==0.36.0", "sglang==1.0.1", "msgspec", "cachetools"]
SERVERS = {"vLLM": "vllm", "SGLang": "sglang"}
UNPACKED = Path(__file__).resolve().parents[1] / "build/servers"
_MODEL_FOLDERS = {
    "vLLM": ["vllm/model_executor/models", "vllm/models"],
    "SGLang": ["sglang/srt/models"],
}


@cache
def unpacked():
    """The folder to put on PYTHONPATH. The wheels are downloaded once, and not installed."""
    UNPACKED.mkdir(parents=True, exist_ok=True)
    ready = UNPACKED / "ready"
    with FileLock(UNPACKED / "lock"):
        if not (ready.exists() and ready.read_text().split() == WHEELS):
            _download()
            ready.write_text(" ".join(WHEELS))
    return UNPACKED


def _download():
    with tempfile.TemporaryDirectory() as wheels:
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", wheels]
        subprocess.run([*download, *WHEELS], check=True)
        for old in filter(Path.is_dir, UNPACKED.iterdir()):
            shutil.rmtree(old)
        for path in Path(wheels).glob("*.whl"):
            with zipfile.ZipFile(path) as wheel:
                is_server = path.name.startswith(tuple(SERVERS.values()))
                names = [name for name in wheel.namelist() if not (is_server and ".so" in name)]
                wheel.extractall(UNPACKED, names)


@cache
def _classes(server):
    """The files that define each class."""
    found = defaultdict(list)
    for folder in _MODEL_FOLDERS[server]:
        for path in sorted((unpacked() / folder).rglob("*.py")):
            for name in re.findall(r"^class (\w+)", path.read_text(), re.MULTILINE):
                found[name].append(path)
    return found


@cache
def _vllm_aliases():
    """vLLM serves some architectures with a class of another name."""
    registry = (unpacked() / "vllm/model_executor/models/registry.py").read_text()
    return dict(re.findall(r'"(\w+)": \(\s*"[\w.]+",\s*"(\w+)"', registry))


@cache
def _tree(path):
    return ast.parse(path.read_text())


@cache
def model_files(server, architecture):
    """The files of the server's class for it, and of the model classes which that uses."""
    name = _vllm_aliases().get(architecture) if server == "vLLM" else architecture
    found, waiting = {}, [(name, path) for path in _classes(server).get(name, [])]
    while waiting:
        name, path = entry = waiting.pop()
        if entry in found or path.stem in ("config", "interfaces"):
            continue
        (found[entry],) = (node for node in _tree(path).body if getattr(node, "name", "") == name)
        for used in {each.id for each in ast.walk(found[entry]) if isinstance(each, ast.Name)}:
            paths = _classes(server).get(used, [])
            if re.search("Model|For[A-Z]", used):
                waiting += [(used, own) for own in ([path] if path in paths else paths)]
    return sorted({path for _, path in found})


def is_generic(architecture):
    """Whether vLLM runs transformers' code for it, and finds what to fuse by tracing that."""
    return _vllm_aliases().get(architecture, "").startswith("Transformers")


def fused_parts(server, architecture):
    """Pairs of a fused module's name and the stored name of one of its parts, both as endings."""
    nodes = (node for path in model_files(server, architecture) for node in ast.walk(_tree(path)))
    pairs = {pair for node in nodes for pair in _pairs_in(node) if pair[0] != pair[1]}
    pairs = {(fused.strip("."), str(part).strip(".")) for fused, part in pairs}
    # Where one table also names the parent, that narrows what the other table says.
    narrowed = {fused.rpartition(".")[2] for fused, _ in pairs if "." in fused}
    return {(fused, part) for fused, part in pairs if fused not in narrowed}


def _pairs_in(node):
    match node:
        # stacked_params_mapping has (fused, part, shard).
        case ast.Tuple([ast.Constant(str(fused)), ast.Constant(str(part)), shard]):
            if re.fullmatch(r"'[qkv]'|\d|\([\d, ]+\)", ast.unparse(shard)):
                yield fused, part
        case ast.Dict(keys, values):
            for key, value in zip(keys, values, strict=True):
                match key, value:
                    # orig_to_new_stacked has {part: (fused, shard)}.
                    case ast.Constant(str(part)), ast.Tuple([ast.Constant(str(fused)), _]):
                        yield fused, part
                    # packed_modules_mapping has {fused: parts}.
                    case ast.Constant(str(fused)), ast.List(parts):
                        yield from _each_part(fused, parts)
        case ast.Assign([ast.Subscript(_, ast.Constant(str(fused)))], ast.List(parts)):
            yield from _each_part(fused, parts)


def _each_part(fused, parts):
    return [(fused, part.value) for part in parts if isinstance(part, ast.Constant)]
