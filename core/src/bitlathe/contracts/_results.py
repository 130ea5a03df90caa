"""What the Python API returns."""

from dataclasses import dataclass
from pathlib import Path

from bitlathe.contracts._plan import Plan, Runtime


@dataclass(frozen=True)
class Result:
    output: Path
    plan: Plan
    calibration_tokens: int
    tokens_per_expert: dict[str, int]
    notes: dict[str, list[str]]
    """Each fallback or the like, with the layers that it applied to."""


@dataclass(frozen=True)
class Quality:
    tokens: int
    perplexity: float
    source_perplexity: float
    kl_divergence: float
    """The mean over tokens of KL(source || quantized), in nats."""
    top1_agreement: float


@dataclass(frozen=True)
class Verification:
    format: str
    packed_layers: int
    problems: list[str]
    """Faults that give a wrong model. The checkpoint is sound if there is none."""
    warnings: list[str]
    runtimes: list[Runtime]
