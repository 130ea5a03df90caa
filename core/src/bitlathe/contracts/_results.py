"""What the Python API returns."""

from dataclasses import dataclass, field
from pathlib import Path

from bitlathe.contracts._plan import Plan, Runtime
from bitlathe.contracts._running import Check

NOTICEABLE_KL = 0.15
_RUINOUS_KL = 1.5
_RUINOUS_AGREEMENT = 0.35
_VERDICTS = [
    (0.02, "practically the same as the source"),
    (NOTICEABLE_KL, "close to the source"),
    (0.5, "noticeably worse than the source"),
    (_RUINOUS_KL, "much worse than the source"),
]


@dataclass(frozen=True)
class Result:
    """A finished run."""

    output: Path
    plan: Plan
    """What it did, with the sizes and the runtimes that load it."""
    format: str
    source: str | None
    """The float model or the adapter that it was made from, if that is known."""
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
    base: str | None = None
    """What the source was merged into, if it is an adapter."""


@dataclass(frozen=True)
class Quality:
    """How close a checkpoint is to its source."""

    tokens: int
    perplexity: float | None
    """None, like the source's, for a model that predicts no tokens."""
    source_perplexity: float | None
    kl_divergence: float
    """The mean over tokens of KL(source || quantized), in nats."""
    top1_agreement: float
    """How often both models pick the same `choice`."""
    block_errors: dict[str, float]
    """After each block, how far the hidden state is from the source's, as a share of its norm."""
    kl_standard_error: float = 0.0
    """Of the mean, going by how the sequences differ."""
    kl_p99: float = 0.0
    """One token in a hundred has a larger KL divergence."""
    size: int = 0
    """The bytes of the checkpoint's weight files."""
    bits_per_weight: float = 0.0
    """That size over all of the model's weights, with those in float."""
    choice: str = "next token"
    """What the model picks. For another `Task`, its cases take the place of tokens above."""
    cosine_similarity: float | None = None
    """Of an embedding model's outputs and the source's, on average."""
    text: str = ""
    """What it was scored on, in words."""
    on_own_data: "Quality | None" = None
    """In a run's own score: the same on rows of the user's data that calibration did not see."""

    @property
    def is_ruined(self) -> bool:
        """Whether it no longer behaves like the source."""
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
    """What is known of a checkpoint from its files, and from running it if that was asked."""

    format: str
    packed_layers: int
    problems: list[str]
    """Faults that give a wrong model. The checkpoint is sound if there is none."""
    warnings: list[str]
    runtimes: list[Runtime]
    checks: list[Check] = field(default_factory=list)
    """What the runtime did. Each check that failed is among the problems too."""
