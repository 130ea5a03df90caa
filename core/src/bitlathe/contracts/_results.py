"""What the Python API returns."""

from dataclasses import dataclass
from pathlib import Path

from bitlathe.contracts._plan import Plan, Runtime

_RUINOUS_KL = 1.5
_RUINOUS_AGREEMENT = 0.35
_VERDICTS = [
    (0.02, "practically the same as the source"),
    (0.15, "close to the source"),
    (0.5, "noticeably worse than the source"),
    (_RUINOUS_KL, "much worse than the source"),
]


@dataclass(frozen=True)
class Result:
    output: Path
    plan: Plan
    format: str
    source: str | None
    """The float model that it was made from, if that is known."""
    calibration_tokens: int
    tokens_per_expert: dict[str, int]
    notes: dict[str, list[str]]
    """Each fallback or the like, with the layers that it applied to."""
    weight_errors: dict[str, float]
    """For each layer, the norm of the change in its weight as a share of the weight's norm."""
    seconds: dict[str, float]
    """Time by phase. Blocks that an earlier attempt finished count with the time they took."""
    others: tuple["Result", ...] = ()
    """The other formats, if the run wrote several."""
    quality: "Quality | None" = None
    """On held-out text, if a listener scored the checkpoint."""


@dataclass(frozen=True)
class Quality:
    tokens: int
    perplexity: float
    source_perplexity: float
    kl_divergence: float
    """The mean over tokens of KL(source || quantized), in nats."""
    top1_agreement: float
    block_errors: dict[str, float]
    """After each block, how far the hidden state is from the source's, as a share of its norm."""

    @property
    def is_ruined(self) -> bool:
        # Written so that a NaN counts as ruin.
        return not (self.kl_divergence < _RUINOUS_KL and self.top1_agreement > _RUINOUS_AGREEMENT)

    @property
    def verdict(self) -> str:
        """What the figures mean, in words."""
        if self.is_ruined:
            return "ruined: it no longer behaves like the source"
        return next(words for limit, words in _VERDICTS if self.kl_divergence < limit)


@dataclass(frozen=True)
class Verification:
    format: str
    packed_layers: int
    problems: list[str]
    """Faults that give a wrong model. The checkpoint is sound if there is none."""
    warnings: list[str]
    runtimes: list[Runtime]
