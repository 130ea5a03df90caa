from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from bitlathe.manifest import GRID_FEATURES, Options, StepManifest

Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class RotateOptions(Options):
    residual: bool = Field(True, description="Rotate the residual stream. It unties the head.")
    values: bool = Field(True, description="Rotate each head of values.")
    block_size: int | None = Field(
        None, ge=2, description="Channels that are mixed with each other. Default: all that can be."
    )
    seed: int = Field(0, ge=0, description="Seeds the random signs.")
    online_inputs: Literal["none", "mlp", "all"] = Field(
        "none", description="Layers whose inputs a runtime must rotate. mlp is its last layer."
    )
    online_outputs: bool = Field(False, description="Have a runtime rotate layers' outputs too.")
    targets: Patterns = Field((), description="Regexes that narrow those layers.")
    ignore: Patterns = Field((), description="Regexes for layers to leave out of them.")

    @property
    def is_online(self) -> bool:
        return self.online_inputs != "none" or self.online_outputs

    @model_validator(mode="after")
    def _has_an_effect(self) -> Self:
        if not (self.residual or self.values or self.is_online):
            raise ValueError("it rotates nothing")
        if (self.targets or self.ignore) and not self.is_online:
            raise ValueError("targets and ignore need online_inputs or online_outputs")
        return self


MANIFEST = StepManifest(
    api_version=1,
    summary="Folds Hadamard rotations into the weights, which spreads outliers over all channels.",
    implementation="bitlathe_rotate._step:Rotate",
    options=RotateOptions,
    calibration="none",
    features=GRID_FEATURES,
    unties=lambda options: options.residual,
)
