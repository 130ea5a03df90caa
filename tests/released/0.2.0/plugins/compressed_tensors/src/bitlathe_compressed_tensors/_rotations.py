"""`transform_config`, which declares the rotations that a runtime must apply."""

from collections import defaultdict
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from bitlathe.contracts import Dialect, Layout, Rule, hadamard
from bitlathe_compressed_tensors._targets import Names, as_rule

Side = Literal["input", "output"]
_GROUP_NAMES = {"input": "v", "output": "u"}


class _Application(Dialect):
    targets: Names
    location: str
    ignore: Names = Field(default_factory=list)

    @property
    def is_online(self) -> bool:
        return not self.location.startswith("weight_")


class _Transform(Dialect):
    type: str
    apply: list[_Application] = Field(default_factory=list)
    randomize: bool = False
    head_dim: int | None = None

    @property
    def online(self) -> list[_Application]:
        return [each for each in self.apply if each.is_online]


class TransformConfig(Dialect):
    config_groups: dict[str, _Transform] = Field(default_factory=dict)

    def refusals(self) -> list[str]:
        """Those that are folded into the weights need nothing of a reader."""
        return [
            f"a {'shuffled ' * group.randomize}{group.type} transform at {each.location} "
            "(transform_config)"
            for group in self.config_groups.values()
            for each in group.online
            if group.type != "hadamard" or group.randomize or each.location not in _GROUP_NAMES
        ]

    def rotations(self) -> list[tuple[Rule, Side, int | None]]:
        found = []
        for group in self.config_groups.values():
            for each in group.online:
                side: Side = "input" if each.location == "input" else "output"
                unless = [as_rule(entry) for entry in each.ignore]
                found += [(as_rule(t, unless=unless), side, group.head_dim) for t in each.targets]
        return found


def write_transforms(layout: Layout) -> dict[str, Any]:
    groups = {}
    for name, (side, size, layers) in _groups(layout).items():
        targets = [spelling for layer in layers for spelling in layout.layers[layer].spellings]
        locations = ["input", "weight_input"] if side == "input" else ["weight_output", "output"]
        groups[name] = {
            "type": "hadamard",
            "head_dim": size,
            "precision": "torch.float32",
            "apply": [
                {"targets": targets, "location": location, "inverse": bool(is_second)}
                for is_second, location in enumerate(locations)
            ],
        }
    return {"config_groups": groups}


def matrices(layout: Layout) -> dict[str, Tensor]:
    """Each group's matrix of ones and minus ones is stored once, under its first layer."""
    return {
        f"{layout.layers[layers[0]].disk_name}.{name}_{side}.weight": (
            hadamard(torch.eye(size), size).sign()
        )
        for name, (side, size, layers) in _groups(layout).items()
    }


def _groups(layout: Layout) -> dict[str, tuple[Side, int, list[str]]]:
    layers = defaultdict(list)
    for rotation in layout.rotations:
        layers[rotation.side, rotation.size].append(rotation.layer)
    return {
        f"{_GROUP_NAMES[side]}{size}": (side, size, own) for (side, size), own in layers.items()
    }
