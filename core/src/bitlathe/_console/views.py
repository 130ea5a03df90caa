"""Plans and results, for people."""

import os
import re
import sys
from collections import defaultdict
from typing import Any

from rich import filesize
from rich.console import Console
from rich.padding import Padding

from bitlathe._console.scores import in_words
from bitlathe._support.text import some
from bitlathe.contracts import DataSource, Plan, Result, Runtime, Verification
from bitlathe.contracts._plan import shell_word

_PIPED_WIDTH = 100
_OUTCOMES = {True: ("Right", None), False: ("DIFFERS", "red"), None: ("Not checked", "yellow")}


def console(stderr: bool = False) -> Console:
    # Names and messages come from users' files, so nothing in them is read as markup.
    width = None if sys.stdout.isatty() or "COLUMNS" in os.environ else _PIPED_WIDTH
    return Console(
        markup=False, emoji=False, highlight=False, soft_wrap=True, width=width, stderr=stderr
    )


def show_plan(plan: Plan, out: Console) -> None:
    recipe = plan.recipe
    out.print(f"Model     {plan.model} ({len(plan.layout.blocks)} blocks) on {plan.device}")
    method = f"{recipe.algorithm}, {recipe.observer} observer, " if recipe.algorithm else ""
    out.print(f"Method    {method}format {recipe.format}")
    if recipe.start:
        out.print(f"Start     {recipe.start}")
    for step in recipe.steps:
        out.print(f"Step      {step.name} {_listed(step.options)}")
    for name, other in recipe.methods.items():
        out.print(f"Also      {name}, {other.observer} observer: {_listed(other.options)}")
    if recipe.kv_cache:
        out.print(f"KV cache  {recipe.kv_cache}")
    if recipe.range_observer:
        out.print(f"Ranges    by the {recipe.range_observer} observer")
    if options := _listed(recipe.options):
        out.print(f"Options   {options}")
    if recipe.nsamples and recipe.seqlen and recipe.batch_size:
        amount = f"{recipe.nsamples} x {recipe.seqlen} tokens"
        blend = f" ({recipe.blend:.0%} or more from the built-in corpus)" if recipe.blend else ""
        source = f"{DataSource(recipe.dataset)}{blend}"
        out.print(f"Data      {amount} of {source}, {recipe.batch_size} a batch")
    out.print(f"Size      {_sizes(plan)}")
    if plan.size_advice:
        out.print(f"          {plan.size_advice}")
    if plan.peak_memory:
        out.print(f"Memory    about {filesize.decimal(plan.peak_memory)} at the peak")
    if plan.peak_device_memory:
        out.print(f"          and {filesize.decimal(plan.peak_device_memory)} on {plan.device}")
    out.print()

    groups = defaultdict(list)
    for layer in plan.layers:
        if layer.spec.name == plan.layout.head and plan.layout.is_tied and plan.embedding_scheme:
            continue  # the embeddings' line speaks for both
        algorithm = (layer.method or recipe.algorithm) if layer.scheme else None
        if algorithm and layer.spec is plan.layout.embeddings and not plan.layout.is_tied:
            algorithm = "rounding"
        groups[layer.scheme, algorithm, layer.reason].append(layer.spec.name)
    for (scheme, algorithm, reason), names in groups.items():
        how = f"{scheme}, by {algorithm}" if algorithm else scheme or "float"
        out.print(f"Layers    {len(names)} in {how}: {reason}")
        endings = (re.sub(r"\.\d+\.", ".*.", re.sub(r"^.*?\.\d+\.", "", name)) for name in names)
        out.print(
            Padding(some(dict.fromkeys(endings), 8), (0, 0, 0, 10), expand=False), soft_wrap=False
        )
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
    if plan.fuses and not plan.layout.task:  # only servers fuse layers, and only they split them
        out.print(f"GPUs      {_splits(plan.tensor_parallel_sizes)}")
    for note in plan.notes:
        out.print(f"Note      {note}", style="yellow")
    for problem in plan.problems:
        out.print(f"Problem   {problem}", style="red")


def _splits(sizes: list[int]) -> str:
    if several := [str(size) for size in sizes if size > 1]:
        return f"A server can run it on one GPU, or spread each layer over {' or '.join(several)}."
    return "A server can run it on one GPU. Its layers' shapes do not let it spread them over more."


def show_result(result: Result, seconds: float, out: Console) -> None:
    if counts := sorted(result.tokens_per_expert.values()):
        middle = counts[len(counts) // 2]
        out.print(f"Tokens per expert: least {counts[0]}, median {middle}, most {counts[-1]}.")
    for each in (result, *result.others):
        out.print(f"\nWrote and verified {each.output} in {seconds:.0f} s: {_sizes(each.plan)}.")
        if each.plan.size_advice:
            out.print(f"  {'Size:':<14}{each.plan.size_advice}")
        out.print(f"  {'Score:':<14}{in_words(each.quality)}")
        if own := each.quality and each.quality.on_own_data:
            out.print(f"  {'On your data:':<14}{in_words(own)}")
        if each.quality and not each.quality.is_close:
            out.print(f"  {'To do better:':<14}use more bits or smaller groups.")
        for runtime in each.plan.runtimes:
            if not runtime.refusal:
                out.print(f"  {runtime.name + ':':<14}{runtime.usage_for(str(each.output))}")
                for remark in runtime.remarks:
                    out.print(f"  {'':<14}Note: {remark}.")
        for runtime in each.plan.runtimes:
            if runtime.refusal:
                out.print(
                    f"  {'Do not use:':<14}{runtime.name}: {runtime.refusal}.", style="yellow"
                )
        source = "" if each.source else " --source MODEL"
        out.print(f"  {'To score it:':<14}bitlathe eval {shell_word(str(each.output))}{source}")


def show_verification(verdict: Verification, out: Console) -> None:
    out.print(f"Sound: {verdict.packed_layers} layers packed as {verdict.format}.")
    for warning in verdict.warnings:
        out.print(f"Warning   {warning}", style="yellow")
    _show_runtimes(verdict.runtimes, out)
    if verdict.checks:
        out.print()
    for check in verdict.checks:
        word, style = _OUTCOMES[check.passed]
        out.print(f"{word:<13}{check.name}: {check.detail}", style=style)


def _show_runtimes(runtimes: list[Runtime], out: Console) -> None:
    if loading := [runtime.name for runtime in runtimes if not runtime.refusal]:
        out.print(f"Loads in  {', '.join(loading)}")
    for runtime in runtimes:
        if runtime.refusal:
            out.print(f"Not in    {runtime.name}: {runtime.refusal}", style="yellow")
        for remark in () if runtime.refusal else runtime.remarks:
            out.print(f"Runs in   {runtime.name}: {remark}")


def _listed(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items() if value is not None)


def _sizes(plan: Plan) -> str:
    share = f"{plan.quantized_share:.0%} of the weights at {plan.bits_per_weight:.2f} bits"
    sizes = f"{filesize.decimal(plan.source_bytes)} -> {filesize.decimal(plan.output_bytes)}"
    sizes += f" as {plan.recipe.mix}" if plan.recipe.mix else ""
    return f"{sizes}, with {share if plan.quantized else 'the weights in float'}"
