from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from bitlathe.manifest import GRID_FEATURES, AlgorithmManifest, Options

# A shorter run takes steps of the same size as this one, and so goes less far.
_FEWEST_ITERS_FOR_RATES = 50


class AutoRoundOptions(Options):
    iters: int = Field(200, ge=0, description="Tuning steps for each block.")
    lr: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The first step for rounding. Default: 1 / iters, at most 0.02; 0 if warm.",
    )
    minmax_lr: float | None = Field(
        None, gt=0, le=1, description="The first step for clipping. Default: --lr; less if warm."
    )
    gradient_accumulate_steps: int = Field(1, ge=1, description="Batches for each step.")
    quantized_input: bool = Field(True, description="Tune on the quantized model's activations.")
    minmax_tuning: bool = Field(True, description="Tune the clipping as well as the rounding.")
    norm_bias_tuning: bool = Field(False, description="Tune norm weights and biases too.")
    amp: bool | None = Field(
        None, description="Tune with bfloat16 products. Default: where the device has them."
    )
    scale_dtype: Literal["float16", "bfloat16", "float32"] | None = Field(
        None, description="The type that scales have while tuning. Default: the stored one."
    )
    warm_start: bool = Field(False, description="Start from lathe's codes, and tune their scales.")

    @property
    def unit_rate(self) -> float:
        """The step size that the default ones are multiples of."""
        return 1 / max(self.iters, _FEWEST_ITERS_FOR_RATES)

    @model_validator(mode="after")
    def _tunes_something(self) -> Self:
        if self.warm_start and not (self.minmax_tuning or self.lr or self.norm_bias_tuning):
            raise ValueError("a warm start without minmax tuning tunes nothing, unless given --lr")
        return self

    @classmethod
    def override(cls, stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """A recipe's step sizes were chosen for its number of steps, so they follow that."""
        merged = super().override(stored, given)
        before, after = cls.parse(stored, "The recipe"), cls.parse(merged, "Option")
        for name in ("lr", "minmax_lr"):
            rate = getattr(before, name)
            if name not in given and rate and before.iters and after.iters:
                merged[name] = min(1, rate * (after.unit_rate / before.unit_rate))
        return merged


MANIFEST = AlgorithmManifest(
    api_version=1,
    summary="AutoRound: tunes rounding and clipping against each block's output.",
    implementation="bitlathe_autoround._algorithm:AutoRound",
    options=AutoRoundOptions,
    calibration="reference",
    observer="minmax",
    starts_from=lambda options: "lathe" if options.warm_start else None,
    efforts={"quick": {"iters": 50}, "best": {"warm_start": True, "iters": 100}},
    features=GRID_FEATURES | {"start"},
)
