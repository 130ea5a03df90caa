"""A pretended `cuda` device in CPU memory, for a CPU-only torch. Import it before torch.

Its tensors report cuda:0, so `is_cuda` branches, CUDA's autocast and autograd's device thread all
run. Mixing devices, `.numpy()` and CPU generators raise as on CUDA. `card` counts launches, waits
for the host, transfers and live bytes. The kernels are the CPU's, so it says nothing of CUDA's
numerics, of NCCL or of speed.
"""

import ctypes
import importlib.util
import subprocess
import sys
import threading
import weakref
from collections import Counter
from dataclasses import replace
from pathlib import Path


def _load_shim():
    here = Path(__file__).resolve().parent
    home = Path(importlib.util.find_spec("torch").origin).parent
    library = here.parents[1] / f"build/pretend-gpu-{home.stat().st_ino}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        words = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{home}/include", here / "shim.cpp"]
        words += [f"-L{home}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{home}/lib"]
        subprocess.run([*words, "-o", library.with_suffix(".new")], check=True)
        library.with_suffix(".new").replace(library)
    ctypes.CDLL(str(library))


assert "torch" not in sys.modules, "import pretend first"
_load_shim()

import torch  # noqa: E402

aten, CUDA, CPU = torch.ops.aten, torch.device("cuda", 0), torch.device("cpu")
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
WAITS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
WAITS |= {"_linalg_check_errors", "is_nonzero"}
NO_LAUNCH = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided", "detach"}
NO_LAUNCH |= {"_unsafe_view", "is_set_to", "_local_scalar_dense", "is_same_size"}
FACTORIES = """empty.memory_format empty_strided zeros ones full arange arange.start
arange.start_step scalar_tensor eye linspace rand randn rand.generator randn.generator
randperm.generator copy_"""


class Card:
    def __init__(self):
        self.live, self._sizes, self._lock = 0, {}, threading.RLock()
        self.reset()

    def reset(self, capacity=80e9, has_bfloat16=True):
        self.capacity, self.has_bfloat16 = capacity, has_bfloat16
        self.counts, self.peak = Counter(), self.live

    def allocate(self, storage):
        with self._lock:
            if (key := storage._cdata) in self._sizes:
                return
            if self.live + storage.nbytes() > self.capacity:
                raise torch.OutOfMemoryError("CUDA out of memory, in pretence.")
            self._sizes[key] = storage.nbytes()
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._free, key)

    def _free(self, key):
        with self._lock:
            self.live -= self._sizes.pop(key)


card = Card()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        card.allocate(inner.untyped_storage())
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        layout |= {"dtype": inner.dtype, "device": CUDA}
        self = cls._make_wrapper_subclass(cls, inner.shape, **layout)
        self.inner = inner
        return self

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.inner = other.inner

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy.")

    def __repr__(self):
        return f"OnDevice({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, args, kwargs or {})


# Not closures of `run`: those would form cycles, and keep tensors alive until a collection.
def _unwrap(value, wrappers, on_cpu):
    if isinstance(value, OnDevice):
        wrappers[id(value.inner)] = value
        return value.inner
    if isinstance(value, list | tuple):
        return [_unwrap(item, wrappers, on_cpu) for item in value]
    if isinstance(value, torch.Generator):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    if isinstance(value, torch.Tensor):
        on_cpu.append(value)
    return value


def _wrap(value, wrappers):
    """A tensor that was changed in place keeps its wrapper."""
    if isinstance(value, list | tuple):
        return type(value)(_wrap(item, wrappers) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    if (own := wrappers.get(id(value))) is None:
        return OnDevice(value)
    if (own.shape, own.stride()) != (value.shape, value.stride()):
        torch._C.TensorBase.data.__set__(own, OnDevice(value))
    return own


def run(function, outer_args, outer_kwargs):
    name, on_cpu, wrappers = function._opname, [], {}
    args = _unwrap(outer_args, wrappers, on_cpu)
    kwargs = {key: _unwrap(value, wrappers, on_cpu) for key, value in outer_kwargs.items()}
    target = kwargs.get("device")
    leaves = target is not None and target.type != "cuda"
    if target is not None:
        kwargs["device"] = CPU
    if name == "copy_" and on_cpu:
        leaves = on_cpu[0] is args[0]
    if name in ("copy_", "_to_copy") and (on_cpu or leaves):
        source = args[name == "copy_"]
        card.counts["bytes to host" if leaves else "bytes to device"] += source.nbytes
        # A copy to the host that is asked not to block gets pinned memory to land in.
        is_pinned = name == "_to_copy" if leaves else getattr(source, "is_pretend_pinned", False)
        non_blocking = kwargs.get("non_blocking") or any(args[2:])
        card.counts["waits"] += not (is_pinned and non_blocking)
    else:
        _require_one_device(function, args, outer_args, on_cpu)
        card.counts["launches"] += not (function.is_view or name in NO_LAUNCH)
        masks = name in INDEXING and any(i is not None and i.dtype == torch.bool for i in args[1])
        card.counts["waits"] += name in WAITS or masks
    result = _compute(function, args, kwargs)
    return result if leaves else _wrap(result, wrappers if function._schema.is_mutable else {})


def _require_one_device(function, args, outer_args, on_cpu):
    if function._opname in INDEXING and isinstance(outer_args[0], OnDevice):
        on_cpu = [tensor for tensor in on_cpu if not any(tensor is index for index in args[1])]
    writes_to_cpu = on_cpu and function._schema.is_mutable and args[0] is on_cpu[0]
    if writes_to_cpu or any(tensor.ndim for tensor in on_cpu):
        raise RuntimeError(f"Expected all tensors to be on the same device: {function}")


def _compute(function, args, kwargs):
    is_product = function._opname in ("mm", "bmm")
    with torch._C._DisableAutocast():
        if not (is_product and args[0].dtype == args[1].dtype == torch.bfloat16):
            return function(*args, **kwargs)
        if not card.has_bfloat16:
            raise RuntimeError("gemm in BFloat16 needs compute capability 8.0 or higher")
        result = args[0].float() @ args[1].float()  # as bfloat16 is slow on most CPUs
        return result if function._overloadname == "dtype" else result.bfloat16()


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """One fused launch, as on a GPU, where a CPU build would take the unfused form."""
    # No fused kernel takes grouped queries in float32.
    lacks_kernel = options.get("enable_gqa") and not torch.is_autocast_enabled("cuda")
    if not query.is_cuda or query.shape[-1] != value.shape[-1] or lacks_kernel:
        return _unfused(query, key, value, attn_mask, dropout_p, is_causal, **options)
    parts = query, key, value
    if torch.is_autocast_enabled("cuda"):
        parts = [part.to(torch.get_autocast_dtype("cuda")) for part in parts]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf)
    mask = None if attn_mask is None else attn_mask.to(parts[0].dtype)
    fused = aten._scaled_dot_product_flash_attention_for_cpu
    return fused(*parts, dropout_p, is_causal, attn_mask=mask, scale=options.get("scale"))[0]


def _tensor(data, *args, device=None, **options):
    if device is None or torch.device(device).type != "cuda":
        return _plain_tensor(data, *args, device=device, **options)
    return _plain_tensor(data, *args, **options).to(device)


def _pinned(tensor):
    copy = tensor.clone()
    copy.is_pretend_pinned = True
    return copy


def sweep_as_triton(sweep, values, shares, start):
    """The CPU's compiled loop on the same memory, as one launch."""
    from bitlathe_gptq._compiled import sweep_compiled

    tensors = {name: own for name, own in vars(sweep).items() if isinstance(own, torch.Tensor)}
    assert all(own.is_cuda and own.is_contiguous() for own in (values, shares, *tensors.values()))
    inner = replace(sweep, **{name: own.inner for name, own in tensors.items()})
    sweep_compiled(inner, values.inner, shares.inner, start)
    card.counts["launches"] += 1


_library = torch.library.Library("aten", "IMPL")
for _name in FACTORIES.split():
    _packet, _, _overload = _name.partition(".")
    _function = getattr(getattr(aten, _packet), _overload or "default")
    _library.impl(_name, lambda *a, _function=_function, **k: run(_function, a, k), "CUDA")

_unfused, _plain_tensor = torch.nn.functional.scaled_dot_product_attention, torch.tensor
torch.nn.functional.scaled_dot_product_attention, torch.tensor = _attention, _tensor
torch.Tensor.pin_memory = _pinned
torch.cuda._lazy_init = torch.cuda.empty_cache = lambda: None
torch.accelerator.synchronize = lambda *_: card.counts.update(["waits"])
torch.cuda.is_available = lambda: True
torch.cuda.device_count = torch.accelerator.device_count = lambda: 1
torch.cuda.is_bf16_supported = lambda including_emulation=True: (
    card.has_bfloat16 or including_emulation
)
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.get_device_capability = lambda *_: (9, 0) if card.has_bfloat16 else (7, 5)
torch.cuda.mem_get_info = lambda *_: (int(card.capacity - card.live), int(card.capacity))
