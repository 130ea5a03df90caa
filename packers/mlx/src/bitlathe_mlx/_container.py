"""model.safetensors under mlx-lm's names, with each block's experts stacked."""

import json
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from bitlathe.contracts import Plan, StoredTensors, TensorSpec
from bitlathe.errors import ModelError
from bitlathe_mlx._names import from_mlx, splits_mlp, to_mlx

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U32": torch.uint32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class _Part:
    """What one stored tensor gives to one of the file's."""

    key: str
    expert: int | None
    half: int | None


def write(plan: Plan, tensors: StoredTensors, path: Path) -> None:
    """The safetensors library takes all tensors at once, so the header is written here."""
    specs, parts = tensors.specs(), _parts(plan, tensors.specs())
    names = {dtype: name for name, dtype in _DTYPES.items()}
    # Wider types first keeps every tensor aligned.
    order = sorted(parts, key=lambda name: -specs[parts[name][0].key].dtype.itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": "mlx"}}
    end = 0
    for name in order:
        spec = _joined(specs[parts[name][0].key], parts[name])
        if spec.dtype not in names:
            raise ModelError(f"MLX cannot hold {name}, which is {spec.dtype}.")
        span = [end, end + spec.nbytes]
        header[name] = {"dtype": names[spec.dtype], "shape": spec.shape, "data_offsets": span}
        end = span[1]
    text = json.dumps(header, separators=(",", ":"))
    text += " " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text.encode())
        for part in (part for name in order for part in parts[name]):
            tensor = tensors.read(part.key)
            tensor = tensor if part.half is None else tensor.chunk(2)[part.half]
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)


def _parts(plan: Plan, specs: Mapping[str, TensorSpec]) -> dict[str, list[_Part]]:
    parts = defaultdict(list)
    for key in specs:
        module, _, suffix = key.rpartition(".")
        names, expert = to_mlx(module, splits_mlp(plan.layout.model.config))
        for number, name in enumerate(names):
            parts[f"{name}.{suffix}".lstrip(".")].append(
                _Part(key, expert, number if names[1:] else None)
            )
    return {name: sorted(own, key=lambda part: part.expert or 0) for name, own in parts.items()}


def _joined(spec: TensorSpec, parts: list[_Part]) -> TensorSpec:
    if parts[0].expert is not None:
        return TensorSpec((len(parts), *spec.shape), spec.dtype)
    if parts[0].half is not None:
        return TensorSpec((spec.shape[0] // 2, *spec.shape[1:]), spec.dtype)
    return spec


class Container:
    """mlx-lm's own large models come in several files."""

    def __init__(self, folder: Path, model_config: Any) -> None:
        self._files: dict[str, Path] = {}
        stored: dict[str, TensorSpec] = {}
        for path in sorted(folder.glob("model*.safetensors")):
            own = _read_specs(path)
            stored |= own
            self._files |= dict.fromkeys(own, path)

        splits = splits_mlp(model_config)
        self._specs: dict[str, TensorSpec] = {}
        self._sources: dict[str, tuple[list[str], int | None]] = {}
        for name, spec in stored.items():
            owner, _, suffix = name.rpartition(".")
            module, owners = from_mlx(owner, splits)
            names = [f"{own}.{suffix}".lstrip(".") for own in owners]
            if any(stored.get(own) != spec for own in names):
                raise ModelError(f"In {folder}, {' and '.join(names)} are not stored alike.")
            for expert in range(spec.shape[0]) if "*" in module else [None]:
                shape = spec.shape if expert is None else spec.shape[1:]
                key = f"{module.replace('*', str(expert))}.{suffix}".lstrip(".")
                shape = (2 * shape[0], *shape[1:]) if names[1:] else shape
                self._specs[key], self._sources[key] = (
                    TensorSpec(shape, spec.dtype),
                    (names, expert),
                )

    def specs(self) -> dict[str, TensorSpec]:
        return dict(self._specs)

    def read(self, name: str) -> Tensor:
        names, expert = self._sources[name]
        parts = []
        for own in names:
            with safe_open(self._files[own], "pt") as file:
                parts.append(
                    file.get_tensor(own) if expert is None else file.get_slice(own)[expert]
                )
        return torch.cat(parts) if parts[1:] else parts[0]


def _read_specs(path: Path) -> dict[str, TensorSpec]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {
                name: TensorSpec(tuple(own.get_shape()), _DTYPES[own.get_dtype()])
                for name, own in slices.items()
            }
    except (SafetensorError, OSError, KeyError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}): copy it again.") from error
