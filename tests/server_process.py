"""Build a server's own model for each checkpoint, and load the weights with its own loader.

    python server_process.py (vllm | sglang) FOLDER...

The server's unpacked wheel must be on PYTHONPATH. It is told that it has an H100, its compiled
kernels and other missing packages are stand-ins, and so nothing can be computed. For each folder
the last line of output has the error, or else the parameters.
"""

import importlib.abc
import importlib.machinery
import json
import os
import runpy
import sys
import tempfile
import traceback
import types
from pathlib import Path
from unittest.mock import MagicMock, patch

os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_CACHE_ROOT": (SCRATCH := tempfile.mkdtemp(dir=".")),
}

import torch
from safetensors.torch import load_file

SERVER, *FOLDERS = sys.argv[1:]
RENDEZVOUS = {"world_size": 1, "rank": 0, "local_rank": 0, "backend": "gloo"}
RENDEZVOUS["distributed_init_method"] = Path(SCRATCH, "rendezvous").resolve().as_uri()
# Parameters are filled with this byte first. One that still has it throughout was not loaded.
UNTOUCHED = 0x5A


class AnyClass(type):
    def __getattr__(cls, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return MagicMock()

    def __getitem__(cls, _):
        return cls


class StandIn(types.ModuleType):
    __version__ = "99.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        members = dict.fromkeys(("__init__", "__init_subclass__"), lambda *_, **__: None)
        members["__get_pydantic_core_schema__"] = classmethod(lambda *_: {"type": "any"})
        value = AnyClass(name, (), members) if name[0].isupper() else MagicMock(name=name)
        setattr(self, name, value)
        return value


class MissingPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The last finder. It answers only the server's own import statements."""

    def find_spec(self, name, path, target=None):
        frame = sys._getframe(1)
        while (importer := frame.f_globals["__name__"]).startswith(("importlib", "_frozen")):
            if importer == "importlib.util":  # which only asks whether it is installed
                return None
            frame = frame.f_back
        is_part = isinstance(sys.modules.get(name.rpartition(".")[0]), StandIn)
        is_compiled = "._" in name or "flash_attn" in name
        if is_part or (importer.startswith(SERVER) and ("." not in name or is_compiled)):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandIn(spec.name)

    def exec_module(self, module):
        pass


def pretend_an_h100():
    card = types.SimpleNamespace(major=9, minor=0, total_memory=80 << 30, multi_processor_count=132)
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: "NVIDIA H100"
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.Stream = torch.cuda.Event = MagicMock


def vllm_builder():
    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    torch.ops._C = MagicMock()
    torch.library.register_fake = lambda *_, **__: lambda function: function
    platforms.current_platform = NonNvmlCudaPlatform()
    from vllm import config, distributed
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda function: function()  # which would lack the stand-ins

    def build(folder):
        model = config.ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True)
        whole = config.VllmConfig(model_config=model, device_config=config.DeviceConfig("cpu"))
        with config.set_current_vllm_config(whole):
            with patch.object(NonNvmlCudaPlatform, "is_cuda_alike", lambda _: False):
                distributed.init_distributed_environment(**RENDEZVOUS)
                distributed.destroy_model_parallel()  # a model with experts has further groups
                distributed.initialize_model_parallel(1, 1, backend="gloo")
            torch.set_default_dtype(model.dtype)
            return initialize_model(whole)

    return build


def sglang_builder():
    # The kernels' package has the table of number types, of which vLLM has the original.
    (table,) = (path for folder in sys.path for path in Path(folder).glob("vllm/scalar_type.py"))
    sys.modules["sgl_kernel.scalar_type"] = types.SimpleNamespace(**runpy.run_path(str(table)))
    torch.version.cuda, torch.cuda.is_available = "12.9", lambda: True
    torch.cuda.device_count = lambda: 1
    torch.library.register_fake = lambda *_, **__: lambda function: function
    from sglang.srt import runtime_context
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import parallel_state
    from sglang.srt.model_loader import loader

    runtime_context.get_context().override_server_args(device="cpu").install()
    ranks = runtime_context.SpawnRanks(world_rank=0, gpu_id=0)
    runtime_context.publish(runtime_context.get_server_args(), role="scheduler", ranks=ranks)
    with patch.object(parallel_state, "is_cuda_alike", lambda: False):
        parallel_state.init_distributed_environment(**RENDEZVOUS)
        parallel_state.initialize_model_parallel(backend="gloo")

    def build(folder):
        model = ModelConfig(folder)
        torch.set_default_dtype(model.dtype)
        shared = loader.resolve_model_shared_experts(model, LoadConfig())
        with runtime_context.get_model().override(shared_experts=shared):
            quantization = loader._get_quantization_config(model, LoadConfig())
            return loader._initialize_model(model, LoadConfig(), quantization)

    return build


def as_bytes(parameter):
    return parameter.data.reshape(-1).view(torch.uint8)


def load(build, folder):
    model = build(folder)
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if not name.endswith("input_scale"):  # whose loaders go by its first value
            as_bytes(parameter).fill_(UNTOUCHED)
    before = {name: as_bytes(parameter).clone() for name, parameter in parameters.items()}
    files = sorted(Path(folder).glob("*.safetensors"))
    model.load_weights(item for path in files for item in load_file(path).items())
    return {
        name: {
            "bytes": parameter.nbytes,
            "count": parameter.numel(),
            "is_loaded": not as_bytes(parameter).equal(before[name]),
        }
        for name, parameter in parameters.items()
    }


def main():
    sys.meta_path.append(MissingPackages())
    pretend_an_h100()
    build = vllm_builder() if SERVER == "vllm" else sglang_builder()
    replies = {}
    for folder in FOLDERS:
        try:
            replies[folder] = {"parameters": load(build, folder)}
        except Exception:
            replies[folder] = {"error": traceback.format_exc()}
    print(json.dumps(replies), flush=True)
    os._exit(0)  # the servers' handlers at exit expect a real card


if __name__ == "__main__":
    main()
