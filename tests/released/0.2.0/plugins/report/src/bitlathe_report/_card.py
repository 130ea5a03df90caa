"""The model card. It holds no times, so a repeated run writes the same bytes."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from bitlathe.contracts import Result
from bitlathe_report import PAGE_FILE, SOURCE_CARD_FILE

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
# The Hub's names, by runtime.
_LIBRARIES = {"transformers": "transformers", "mlx-lm": "mlx", "llama.cpp": "gguf"}
_MOST_HEADER_CHARACTERS = 100_000


def model_card(report: dict[str, Any], result: Result, source_card: Path | None) -> str:
    header = (_inherited(source_card) if source_card else {}) | _metadata(report, result)
    recipe, quality = report["recipe"], report["quality"]
    schemes = Counter(str(scheme) for _, scheme in result.plan.quantized)
    options = ", ".join(f"{k}={v}" for k, v in recipe["options"].items() if v is not None)
    bits = f"at {report['bits_per_weight']:.2f} bits" if schemes else "with a quantized KV cache"
    cached, mix = result.plan.recipe.kv_cache, result.plan.recipe.mix
    merged = f", merged into {_code(base)}" if (base := report["merged_into"]) else ""
    lines = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n",
        f"# {_code(report['model'])} {f'as {_code(mix)}' if mix else bits}\n",
        f"A copy of {_code(report['hub_id'] or report['model'])}{merged}, written by bitlathe in "
        f"the {_code(report['format'])} format. Its weights take "
        f"{report['output_bytes'] / 1e6:,.1f} MB, and {report['quantized_share']:.0%} of them are "
        "quantized. The source's licence applies."
        + (f" Its own card is [{SOURCE_CARD_FILE}]({SOURCE_CARD_FILE})." if source_card else ""),
        "\n## Recipe\n",
        *(f"- {count} layers: {scheme}" for scheme, count in schemes.most_common()),
        *([f"- KV cache: {cached}"] if cached else []),
        f"- Algorithm: {_code(recipe['algorithm']) if recipe['algorithm'] else 'not recorded'}",
        *(f"- On some layers: {_code(m['algorithm'])}" for m in recipe["methods"].values()),
        *(f"- Step: {_code(step['name'])}" for step in recipe["steps"]),
        *([f"- Options: {_code(options)}"] if options else []),
    ]
    if tokens := report["calibration_tokens"]:
        text = (
            _code(recipe["dataset"])
            if recipe["dataset"]
            else "the built-in, model-generated corpus"
        )
        if blend := recipe.get("blend"):
            text += f", blended with {blend:.0%} or more of the built-in, model-generated corpus"
        lines.append(f"- Calibration: {tokens:,} tokens of {text}")
    lines += [
        f"\n`bitlathe.json` has it all, and [{PAGE_FILE}]({PAGE_FILE}) plots it.",
        "\n## Quality\n",
    ]
    if quality:
        lines += _quality_table(quality)
    else:
        lines.append(f"Not measured: {report['quality_missing']}. `bitlathe eval` measures it.")
    lines.append("\n## Serving it\n\nReplace `MODEL` with this checkpoint's folder or Hub id.\n")
    for runtime in result.plan.runtimes:
        usage = _code(runtime.usage_for("MODEL"))
        lines.append(
            f"- {runtime.name}: {f'no, as {_code(runtime.refusal)}' if runtime.refusal else usage}"
        )
        lines += [f"  - {_code(remark)}" for remark in runtime.remarks if not runtime.refusal]
    return "\n".join(lines) + "\n"


def _metadata(report: dict[str, Any], result: Result) -> dict[str, Any]:
    """What makes the Hub list it under its base model, and offer the right way to load it."""
    header: dict[str, Any] = {}
    if report["hub_id"]:
        header |= {"base_model": report["hub_id"], "base_model_relation": "quantized"}
    elif report["base_hub_id"]:
        # The fine-tune itself is not on the Hub, and this is no mere copy of its base.
        header |= {"base_model": report["base_hub_id"], "base_model_relation": "finetune"}
    loading = (runtime.name for runtime in result.plan.runtimes if not runtime.refusal)
    if library := next(filter(None, map(_LIBRARIES.get, loading)), None):
        header["library_name"] = library
    return header | {"tags": ["bitlathe", report["format"]]}


def _quality_table(quality: dict[str, Any]) -> list[str]:
    has_tokens = quality["perplexity"] is not None
    titles = ["Scored on", "KL divergence", f"Same {quality['choice']}"]
    titles += ["Perplexity (the source's)"] * has_tokens
    titles += ["Cosine similarity"] * (quality["cosine_similarity"] is not None)
    rows = [titles, ["---"] * len(titles)]
    for own in filter(None, [quality, quality["on_own_data"]]):
        cells = [f"{own['tokens']:,} tokens of {own['text']}", f"{own['kl_divergence']:.4f}"]
        cells.append(f"{own['top1_agreement']:.1%}")
        if has_tokens:
            cells.append(f"{own['perplexity']:.2f} ({own['source_perplexity']:.2f})")
        if own["cosine_similarity"] is not None:
            cells.append(f"{own['cosine_similarity']:.4f}")
        rows.append(cells)
    return ["Against the source:\n", *(f"| {' | '.join(cells)} |" for cells in rows)]


def _inherited(card: Path) -> dict[str, Any]:
    with card.open(encoding="utf-8-sig", errors="replace") as file:
        found = re.match(r"\s*---\n(.*?)\n---", file.read(_MOST_HEADER_CHARACTERS), re.DOTALL)
    try:
        header = yaml.safe_load(found[1]) if found else None
    except (yaml.YAMLError, ValueError, RecursionError):
        return {}  # the source's whole card is kept beside ours
    values = {key: header.get(key) for key in _INHERITED} if isinstance(header, dict) else {}
    return {
        key: value
        for key, value in values.items()
        if all(isinstance(item, str) for item in (value if isinstance(value, list) else [value]))
    }


def _code(text: str) -> str:
    """`text` as a code span, within which Markdown and HTML mean nothing."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"
