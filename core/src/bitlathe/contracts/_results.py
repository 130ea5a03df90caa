"""What the Python API returns."""

from dataclasses import dataclass, field
from pathlib import Path

from bitlathe.contracts._data import Measure
from bitlathe.contracts._plan import Plan, Runtime
from bitlathe.contracts._running import Check

_VERDICTS = ("practically the same as", "close to", "noticeably worse than", "much worse than")
# Where each of those verdicts ends.
_KL_LIMITS = (0.02, 0.15, 0.5, 1.5)
_COSINE_LIMITS = (0.99, 0.95, 0.85, 0.5)
_RUINOUS_AGREEMENT = 0.35
# A source is sure of its choices if a guess is this far from it. Trained decoders are beyond 5.
_SURE_KL = 2.5
# A model that has nothing to do with an unsure source is twice as far from it as a guess.
_UNRELATED = 1.5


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
    kl_of_a_guess: float | None = None
    """The KL divergence of an even guess among the choices. It is small if the source is unsure."""
    measures: tuple[Measure, ...] = ()
    """What else this kind of model is judged by."""
    differences: tuple[str, ...] = ()
    """How its tokenizer, chat template or end tokens depart from the source's."""
    fault: str | None = None
    """What ruins it whatever the figures say, such as NaN in its outputs."""
    reference: str = "the source"
    """What it was compared with, in words."""

    @property
    def is_ruined(self) -> bool:
        """Whether it no longer behaves like the source, on this text or on the user's own."""
        if self.fault or (self.on_own_data and self.on_own_data.is_ruined):
            return True
        return self._grade == len(_VERDICTS) or self._has_lost_the_choices

    @property
    def is_close(self) -> bool:
        """Whether its figures are those of the two best verdicts."""
        return self._grade <= 1 and not self.is_ruined

    @property
    def verdict(self) -> str:
        """What the figures mean, in words. The worst of them decides."""
        if self.is_ruined:
            return f"ruined: {self.fault or f'it no longer behaves like {self.reference}'}"
        if self.differences:
            return f"unlike {self.reference}: {'; '.join(self.differences)}"
        return f"{_VERDICTS[self._grade]} {self.reference}"

    @property
    def _grade(self) -> int:
        measures = [Measure("KL divergence", self.kl_divergence, _KL_LIMITS), *self.measures]
        if self.cosine_similarity is not None:
            measures.append(Measure("Cosine similarity", self.cosine_similarity, _COSINE_LIMITS))
        return max(measure.grade for measure in measures)

    @property
    def _has_lost_the_choices(self) -> bool:
        """The least change sways an unsure source, so there a low agreement proves nothing."""
        if self.top1_agreement > _RUINOUS_AGREEMENT:
            return False
        guess = self.kl_of_a_guess
        if guess is None or guess > _SURE_KL:
            return True
        return self.kl_divergence > max(_UNRELATED * guess, _KL_LIMITS[0])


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
