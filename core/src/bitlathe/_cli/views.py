"""Plans and results, for people and as JSON."""

import re
import shlex
import sys
from collections import defaultdict
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table

from bitlathe._text import size_text, some
from bitlathe.contracts import Plan, Result, Runtime, Verification


def console() -> Console:
    # Names and messages come from users' files, so nothing in them is read as markup.
    width = None if sys.stdout.isatty() else 160
    return Console(markup=False, emoji=False, highlight=False, soft_wrap=True, width=width)


def plan_document(plan: Plan) -> dict[str, Any]:
    groups = defaultdict(list)
    for layer in plan.layers:
        groups[layer.scheme, layer.reason].append(layer.spec)
    return {
        "model": plan.model,
        "recipe": plan.recipe.model_dump(mode="json"),
        "groups": [
            {
                "scheme": scheme and asdict(scheme),
                "reason": reason,
                "weights": sum(spec.size for spec in specs),
                "layers": [spec.name for spec in specs],
            }
            for (scheme, reason), specs in groups.items()
        ],
        "patterns": [{"pattern": rule.pattern, "matches": count} for rule, count in plan.matches],
        "runtimes": [
            {"name": r.name, "loads": not r.refusal, "refusal": r.refusal} for r in plan.runtimes
        ],
        **{
            name: getattr(plan, name)
            for name in (
                *("tensor_parallel_sizes", "source_bytes", "output_bytes", "bits_per_weight"),
                *("quantized_share", "peak_memory", "notes", "problems"),
            )
        },
    }


def show_plan(plan: Plan, out: Console) -> None:
    recipe = plan.recipe
    options = ", ".join(f"{k}={v}" for k, v in recipe.options.items() if v is not None)
    out.print(f"Model     {plan.model} ({len(plan.layout.blocks)} blocks) on {plan.device}")
    out.print(f"Method    {recipe.algorithm}, {recipe.observer} observer, format {recipe.format}")
    if options:
        out.print(f"Options   {options}")
    if recipe.nsamples and recipe.seqlen and recipe.batch_size:
        out.print(
            f"Data      {recipe.nsamples} x {recipe.seqlen} tokens, {recipe.batch_size} a batch"
        )
    out.print(f"Size      {_sizes(plan)}")
    out.print(f"Memory    about {size_text(plan.peak_memory)} at the peak\n")

    groups = defaultdict(list)
    for layer in plan.layers:
        groups[layer.scheme, layer.reason].append(layer.spec.name)
    table = Table("Layers", "Scheme", "Why", "Names", box=None, pad_edge=False)
    table.columns[-1].overflow = "fold"
    for (scheme, reason), names in groups.items():
        endings = dict.fromkeys(
            re.sub(r"\.\d+\.", ".*.", re.sub(r"^.*?\.\d+\.", "", n)) for n in names
        )
        table.add_row(str(len(names)), str(scheme or "float"), reason, some(endings, 8))
    out.print(table, soft_wrap=False)
    out.print()

    # Whole names match one layer or none, and a recipe may list hundreds.
    named = [
        count
        for rule, count in plan.matches
        if rule.match in ("name", "name_or_regex") and count < 2
    ]
    patterns = [
        (r, c) for r, c in plan.matches if r.match not in ("name", "name_or_regex") or c > 1
    ]
    for rule, count in patterns[:12]:
        out.print(f"Pattern   {rule.pattern:.100}: {count} layers")
    if patterns[12:]:
        out.print(f"Pattern   {len(patterns) - 12} more, which `plan --json` lists")
    if named:
        out.print(f"Names     {sum(named)} of {len(named)} listed names match a layer")
    _show_runtimes(plan.runtimes, out)
    out.print(
        f"Splits    over {', '.join(map(str, plan.tensor_parallel_sizes))} GPUs (tensor parallel)"
    )
    for note in plan.notes:
        out.print(f"Note      {note}", style="yellow")
    for problem in plan.problems:
        out.print(f"Problem   {problem}", style="red")


def show_result(result: Result, seconds: float, out: Console) -> None:
    out.print(f"\nWrote and verified {result.output} in {seconds:.0f} s: {_sizes(result.plan)}.")
    if counts := sorted(result.tokens_per_expert.values()):
        middle = counts[len(counts) // 2]
        out.print(f"Tokens per expert: least {counts[0]}, median {middle}, most {counts[-1]}.")
    folder = str(result.output)
    for runtime in result.plan.runtimes:
        if not runtime.refusal:
            usage = runtime.usage.format(folder=repr(folder), shell_folder=shlex.quote(folder))
            out.print(f"  {runtime.name + ':':<14}{usage}")
    out.print(f"  {'Its quality:':<14}bitlathe eval {shlex.quote(folder)}")


def show_verification(verdict: Verification, out: Console) -> None:
    out.print(f"Sound: {verdict.packed_layers} layers packed as {verdict.format}.")
    for warning in verdict.warnings:
        out.print(f"Warning   {warning}", style="yellow")
    _show_runtimes(verdict.runtimes, out)


def _show_runtimes(runtimes: list[Runtime], out: Console) -> None:
    if loading := [runtime.name for runtime in runtimes if not runtime.refusal]:
        out.print(f"Loads in  {', '.join(loading)}")
    for runtime in runtimes:
        if runtime.refusal:
            out.print(f"Not in    {runtime.name}: {runtime.refusal}", style="yellow")


def _sizes(plan: Plan) -> str:
    return (
        f"{size_text(plan.source_bytes)} -> {size_text(plan.output_bytes)}, with "
        f"{plan.quantized_share:.0%} of the weights at {plan.bits_per_weight:.2f} bits"
    )
