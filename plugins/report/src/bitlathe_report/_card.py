"""The model card. It holds no times, so a repeated run writes the same bytes."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from bitlathe.contracts import Result, Runtime
from bitlathe_report import PAGE_FILE, SOURCE_CARD_FILE

_INHERITED = ("license", "license_name", "license_link", "language", "pipeline_tag")
# The Hub's names, by runtime.
_LIBRARIES = {"transformers": "transformers", "mlx-lm": "mlx", "llama.cpp": "gguf"}
_FROM_THE_HUB = {"Ollama": "ollama run hf.co/MODEL"}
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
        *_ruin_warning(quality),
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
        lines += _quality_lines(quality)
    else:
        lines.append(f"Not measured: {report['quality_missing']}. `bitlathe eval` measures it.")
    lines += _runtime_lines(result.plan.runtimes)
    return "\n".join(lines) + "\n"


def _ruin_warning(quality: dict[str, Any] | None) -> list[str]:
    if not (quality and quality["ruined"]):
        return []
    return [
        "> **Do not use this model.** By its own score it is "
        f"{_code(quality['verdict'])}. It was written only because `--force` was given.\n"
    ]


def _runtime_lines(runtimes: list[Runtime]) -> list[str]:
    lines = []
    if loading := [runtime for runtime in runtimes if not runtime.refusal]:
        lines.append(
            "\n## Serving it\n\nReplace `MODEL` with this checkpoint's folder or Hub id.\n"
        )
    for runtime in loading:
        lines.append(f"- {runtime.name}: {_code(runtime.usage_for('MODEL'))}")
        if from_the_hub := _FROM_THE_HUB.get(runtime.name):
            lines.append(f"  - Or straight from the Hub: {_code(from_the_hub)}")
        lines += [f"  - Note: {_code(remark)}" for remark in runtime.remarks]
    if refusing := [runtime for runtime in runtimes if runtime.refusal]:
        lines.append("\n## Do not use\n\nThese fail to load it, or load a wrong model.\n")
        lines += [f"- {runtime.name}: {_code(runtime.refusal or '')}" for runtime in refusing]
    return lines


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


def _quality_lines(quality: dict[str, Any]) -> list[str]:
    lines = [f"In words: {_code(quality['verdict'])}."]
    scores = filter(None, [quality, quality["on_own_data"]])
    rows = [_quality_cells(score) for score in scores if score["kl_of_a_guess"] is not None]
    if rows:
        titles = list(rows[0])
        table = [titles, ["---"] * len(titles)]
        table += [[row.get(title, "") for title in titles] for row in rows]
        lines.append(f"\nAgainst {quality['reference']}:\n")
        lines += [f"| {' | '.join(cells)} |" for cells in table]
    return lines


def _quality_cells(score: dict[str, Any]) -> dict[str, str]:
    cells = {
        "Scored on": f"{score['tokens']:,} tokens of {score['text']}",
        "KL divergence": f"{score['kl_divergence']:.4f}",
        f"Same {score['choice']}": f"{score['top1_agreement']:.1%}",
    }
    if score["perplexity"] is not None:
        both = f"{score['perplexity']:.2f} ({score['source_perplexity']:.2f})"
        cells["Perplexity (the source's)"] = both
    if score["cosine_similarity"] is not None:
        cells["Cosine similarity"] = f"{score['cosine_similarity']:.4f}"
    return cells | {measure["name"]: f"{measure['value']:.1%}" for measure in score["measures"]}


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
