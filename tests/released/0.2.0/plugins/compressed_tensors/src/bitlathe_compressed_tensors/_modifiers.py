"""llm-compressor's modifiers that round weights."""

from typing import Any, ClassVar

from pydantic import Field

from bitlathe.errors import RecipeError
from bitlathe_compressed_tensors._arguments import Arguments, Order, Weights
from bitlathe_compressed_tensors._sections import Config, Group, preset
from bitlathe_compressed_tensors._targets import Names

# They steer llm-compressor's own loop and memory.
LIFECYCLE_KEYS = {
    *("index", "group", "start", "end", "update", "requires_calibration_data"),
    *("sequential_targets", "sequential_update", "offload_hessians", "offload_device"),
    *("calibration_function", "num_calibration_steps", "bypass_divisibility_checks"),
}


class Modifier(Config):
    targets: Names = Field(default_factory=lambda: ["Linear"])
    scheme: str | dict[str, Any] | None = None
    weight_observer: str | None = None
    input_observer: str | None = None
    observer: dict[str, str] = Field(default_factory=dict)

    inert: ClassVar = {*LIFECYCLE_KEYS, "output_observer", "post_oneshot_calibration"}
    unsupported: ClassVar = {
        **Config.unsupported,
        "scheme_overrides": "SparseML's schemes by class of module",
    }

    def groups(self) -> list[Group]:
        if self.scheme and self.config_groups:
            raise RecipeError("it gives both scheme and config_groups; keep one.")
        if isinstance(self.scheme, str):
            groups = [preset(self.scheme, self.targets)]
        elif self.scheme and self.scheme.keys() & Group.model_fields.keys():
            groups = [Group.parse(self.scheme, "in its scheme")]
        elif self.scheme:
            listed = Config.parse({"config_groups": self.scheme}, "in its scheme")
            groups = listed.groups()
        else:
            groups = super().groups()
        return [self._completed(group) for group in groups]

    @property
    def uses_own_targets(self) -> bool:
        return isinstance(self.scheme, str) or all(g.targets == self.targets for g in self.groups())

    def algorithm(self) -> tuple[str | None, dict[str, Any]]:
        return "rtn", {}

    def _completed(self, group: Group) -> Group:
        """With what the modifier says for all its groups."""
        for_weights = self.weight_observer or self.observer.get("weights")
        for_inputs = self.input_observer or self.observer.get("input")
        changes: dict[str, Any] = {
            "weights": _observed(group.weights, for_weights),
            "input_activations": _observed(group.input_activations, for_inputs),
        }
        if "targets" not in group.model_fields_set:
            changes["targets"] = self.targets
        return group.model_copy(update=changes)


class GptqModifier(Modifier):
    block_size: int = 128
    dampening_frac: float = 0.01
    percdamp: float | None = None
    """The same, in its first releases."""
    actorder: Order = "static"

    inert: ClassVar = {*Modifier.inert, "batched_quantization", "quantize"}

    def algorithm(self) -> tuple[str | None, dict[str, Any]]:
        # llm-compressor takes all of a block's Hessians from one pass through the float block.
        damp = self.dampening_frac if self.percdamp is None else self.percdamp
        options = {"block_size": self.block_size, "damp": damp}
        return "gptq", options | {"true_sequential": False}

    def order(self, weights: Weights) -> str:
        is_stated = self.actorder and "actorder" in self.model_fields_set
        if is_stated and weights.actorder not in (None, self.actorder):
            raise RecipeError(f"it gives actorder as both {self.actorder} and {weights.actorder}.")
        return weights.actorder or self.actorder or "none"


class AutoRoundModifier(Modifier):
    iters: int = 200
    lr: float | None = None
    batch_size: int | None = None

    inert: ClassVar = {*Modifier.inert, "enable_torch_compile", "device_ids", "disable_opt_rtn"}

    def algorithm(self) -> tuple[str | None, dict[str, Any]]:
        return "autoround", {"iters": self.iters, "lr": self.lr}


class QadModifier(Modifier):
    """It tunes each block to the float block's output, as autoround does, by another optimizer."""

    inert: ClassVar = {
        *Modifier.inert,
        *("lr", "num_epochs", "weight_decay", "gradient_accumulation_steps", "max_grad_norm"),
        *("seed", "validation_fraction", "reobserve_weights"),
    }

    def algorithm(self) -> tuple[str | None, dict[str, Any]]:
        return "autoround", {}


def _observed(section: Arguments | None, observer: str | None) -> Arguments | None:
    return section.model_copy(update={"observer": observer}) if section and observer else section
