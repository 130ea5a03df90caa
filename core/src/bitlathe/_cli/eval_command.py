"""The command that helps to decide whether a checkpoint is good enough to ship."""

import math
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

import bitlathe
from bitlathe._cli.shared import AsJson, Debug, Device, Disable, Quiet, Trust, print_json, reported
from bitlathe._support.text import flag
from bitlathe.errors import RecipeError

# Apart from 1, which says that nothing could be scored.
_TOO_FAR = 3


def _option(metavar: str, text: str, **settings: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, **settings)


def evaluate(
    checkpoints: Annotated[
        list[str], typer.Argument(metavar="CHECKPOINT...", help="Folders, files or Hub ids.")
    ],
    source: Annotated[str | None, _option("MODEL", "The original. Default: as recorded.")] = None,
    lora: Annotated[str | None, _option("DIR", "A LoRA to merge into --source.")] = None,
    dataset: Annotated[str | None, _option("SOURCE", "Default: held-out built-in text.")] = None,
    dataset_config: Annotated[str | None, _option("NAME", "A Hub data set's config.")] = None,
    dataset_split: Annotated[str | None, _option("NAME", "Its split. Default: test.")] = None,
    dataset_column: Annotated[str | None, _option("NAME", "The column to read.")] = None,
    nsamples: Annotated[
        int | None, _option("N", "Sequences (default: 16), or examples of each task.", min=1)
    ] = None,
    seqlen: Annotated[int | None, _option("N", "Their length. Default: 512.")] = None,
    max_kl: Annotated[
        float | None, _option("X", f"Exit with status {_TOO_FAR} if a KL divergence is higher.")
    ] = None,
    prompt: Annotated[
        list[str] | None, _option("TEXT", "Show each model's answer to this. Repeatable.")
    ] = None,
    tasks: Annotated[
        str | None, _option("NAMES", "Run these lm-evaluation-harness tasks or files instead.")
    ] = None,
    device: Device = None,
    trust_remote_code: Trust = False,
    disable: Disable = None,
    quiet: Quiet = False,
    as_json: AsJson = False,
    debug: Debug = False,
) -> None:
    """Compare checkpoints with their source: size, KL divergence, agreement and perplexity."""
    with reported(debug):
        from bitlathe._cli import documents
        from bitlathe._console import scores, views
        from bitlathe._jobs.generate import compare_answers
        from bitlathe._jobs.tasks import run_tasks
        from bitlathe._model.files import Access

        if max_kl is not None and not 0 <= max_kl < math.inf:
            raise RecipeError("--max-kl must be a number that is not negative.")
        access = Access(trust_remote_code, disable or ())
        text: dict[str, Any] = {
            "source": source,
            "lora": lora,
            "dataset": dataset,
            "seqlen": seqlen,
        }
        text |= {"dataset_config": dataset_config, "dataset_split": dataset_split}
        text |= {"dataset_column": dataset_column}
        rows: list[dict[str, Any]] = [{"checkpoint": name} for name in checkpoints]
        if tasks is not None:
            _refuse_beside_tasks(text | {"max_kl": max_kl, "prompt": prompt or None})
            with redirect_stdout(sys.stderr):
                for row, name in zip(rows, checkpoints, strict=True):
                    row["tasks"] = run_tasks(name, tasks.split(","), nsamples, device, access)
        else:
            if prompt:
                _add_answers(
                    rows, prompt, compare_answers(checkpoints, source, lora, prompt, device, access)
                )
            text |= {"nsamples": nsamples or 16, "device": device, "disable": access.disabled}
            text |= {"trust_remote_code": trust_remote_code, "quiet": quiet}
            for row, quality in zip(rows, bitlathe.compare(checkpoints, **text), strict=True):
                row |= documents.of_quality(quality)
        if as_json:
            print_json(rows)
        else:
            scores.show_scores(rows, views.console())
    if max_kl is not None:
        _require_close(rows, max_kl)


def _refuse_beside_tasks(flags: dict[str, Any]) -> None:
    if given := [name for name, value in flags.items() if value is not None]:
        raise RecipeError(f"{flag(given[0])} has no effect with --tasks.")


def _add_answers(rows: list[dict[str, Any]], prompts: list[str], answers: list[list[str]]) -> None:
    expected, *found = answers
    for row, own in zip(rows, found, strict=True):
        row["answers"] = [
            {"prompt": prompt, "source": theirs, "answer": answer}
            for prompt, theirs, answer in zip(prompts, expected, own, strict=True)
        ]


def _require_close(rows: list[dict[str, Any]], limit: float) -> None:
    failures = []
    for row in rows:
        name, kl = row["checkpoint"], row["kl_divergence"]
        if row["fault"] or row["differences"]:  # which no KL divergence shows
            failures.append(f"{name} is {row['verdict']}")
        elif kl > limit:
            failures.append(f"{name} has a KL divergence of {kl:.4g}, over --max-kl {limit:g}")
    for failure in failures:
        print(f"Failed: {failure}.", file=sys.stderr)
    if failures:
        raise typer.Exit(_TOO_FAR)
