import json
import re
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

import bitlathe
from bitlathe.contracts import Quality, Result
from bitlathe.hooks import hookimpl
from bitlathe_report import CARD_FILE, DATA_FILE, PAGE_FILE, SOURCE_CARD_FILE, ReportOptions
from bitlathe_report._card import model_card
from bitlathe_report._page import page

REPORT_VERSION = 1
_SAMPLES = 2
# A run without calibration is quick, and one short sequence is enough to show ruin.
_QUICK_LENGTH = 256
# Trainers write the places of the base model and of the data into the card.
_LOCAL_PATH = re.compile(
    rb"""(?<!\w)(/(home|Users|root|mnt|scratch|workspace|content|data|tmp)/|[A-Z]:\\)[^\s"'`)\]]+"""
)


@dataclass(eq=False)
class Report:
    options: ReportOptions

    @hookimpl
    def bitlathe_checkpoint_staged(
        self, result: Result, folder: Path, score: Callable[..., Quality]
    ) -> Quality | None:
        started = time.monotonic()
        quality, gap = self._score(result, folder, score)
        report = _document(result, self.options.base_model)
        report |= {"quality": quality and _of_quality(quality), "quality_missing": gap}
        if quality:
            report["seconds"]["evaluate"] = time.monotonic() - started

        # When a checkpoint of ours is converted, the source model's card has this name already.
        cards = [result.plan.source_folder / name for name in (SOURCE_CARD_FILE, CARD_FILE)]
        if source_card := next((card for card in cards if card.is_file()), None):
            card = _LOCAL_PATH.sub(b"[a local path]", source_card.read_bytes())
            (folder / SOURCE_CARD_FILE).write_bytes(card)
        texts = {
            DATA_FILE: json.dumps(report, indent=2) + "\n",
            PAGE_FILE: page(report),
            CARD_FILE: model_card(report, result, source_card),
        }
        for name, text in texts.items():
            # A file's name need not be UTF-8.
            (folder / name).write_text(text, encoding="utf-8", errors="replace")
        return quality

    def _score(
        self, result: Result, folder: Path, score: Callable[..., Quality]
    ) -> tuple[Quality | None, str | None]:
        """The held-out quality, or else why there is none."""
        count = self.options.report_samples
        if count is None and result.plan.exact:
            ruined = _ruin_in(result.plan.source_folder)
            return ruined, None if ruined else "this conversion changed no weight"
        if count == 0:
            return None, "this run scored no text"
        try:
            is_quick = count is None and not result.calibration_tokens
            quality = score(1, _QUICK_LENGTH) if is_quick else score(count or _SAMPLES)
        except bitlathe.BitlatheError as error:
            # Hours of work must not hang on a figure that `eval` can supply later. The cause is
            # never the checkpoint, since one that does not run gets a ruined score.
            reason = str(error).replace(str(folder), str(result.output)).rstrip(".")
            advice = "--report-samples 0 skips the scoring"
            warnings.warn(f"The report has no held-out quality: {reason}. {advice}.", stacklevel=1)
            return None, f"scoring failed with a {type(error).__name__}"
        return quality, None


def _ruin_in(checkpoint: Path) -> Quality | None:
    """The score in its report, if that says ruined. The same weights are so in any format."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((checkpoint / DATA_FILE).read_bytes())["quality"]
        if stored["ruined"]:
            return TypeAdapter(Quality).validate_python(stored)
    return None


def _of_quality(quality: Quality) -> dict[str, Any]:
    own = quality.on_own_data and _of_quality(quality.on_own_data)
    words = {"verdict": quality.verdict, "ruined": quality.is_ruined}
    return asdict(quality) | {"on_own_data": own} | words


def _is_path(source: str | None) -> bool:
    return source is not None and Path(source).is_absolute()


def _hub_id(source: str | None) -> str | None:
    """Also of a folder in the Hub's cache."""
    if not source or not (_is_path(source) or source.startswith("./")):
        return source
    cached = re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/\w+$", Path(source).as_posix())
    return "/".join(cached.groups()) if cached else None


def _document(result: Result, base_model: str | None) -> dict[str, Any]:
    plan, source = result.plan, result.source
    # Reports get published, and a folder's path is nobody's business.
    recipe = plan.recipe.model_dump(mode="json")
    if _is_path(recipe["dataset"]):
        recipe["dataset"] = Path(recipe["dataset"]).name
    sizes = ("source_bytes", "output_bytes", "bits_per_weight", "quantized_share")
    return {
        "bitlathe_report": REPORT_VERSION,
        "model": Path(source or plan.model).name,
        "hub_id": base_model or _hub_id(source),
        "merged_into": result.base and (_hub_id(result.base) or Path(result.base).name),
        "base_hub_id": _hub_id(result.base),
        "format": result.format,
        "recipe": recipe,
        "calibration_tokens": result.calibration_tokens,
        **{name: getattr(plan, name) for name in sizes},
        "blocks": plan.layout.blocks,
        "layers": [
            {
                "name": layer.spec.name,
                "block": layer.spec.block,
                "weights": layer.spec.size,
                "scheme": layer.scheme and asdict(layer.scheme),
                "reason": layer.reason,
                "weight_error": result.weight_errors.get(layer.spec.name),
            }
            for layer in plan.layers
        ],
        "tokens_per_expert": result.tokens_per_expert,
        "notes": result.notes,
        "seconds": dict(result.seconds),
        "runtimes": {runtime.name: runtime.refusal for runtime in plan.runtimes},
        "remarks": {runtime.name: runtime.remarks for runtime in plan.runtimes},
    }
