"""Scores, for people."""

from typing import Any

from rich import filesize
from rich.console import Console
from rich.table import Table

from bitlathe.contracts import Quality


def in_words(quality: Quality | None) -> str:
    if quality is None:
        return "not measured"
    if quality.fault:
        return f"{quality.verdict}."
    sentences = [
        f"{quality.verdict}.",
        f"It picks the same {quality.choice} {quality.top1_agreement:.1%} of the time, at a KL "
        f"divergence of {quality.kl_divergence:.4f}, on {quality.tokens:,} tokens.",
    ]
    if (cosine := quality.cosine_similarity) is not None:
        sentences.append(f"Its embeddings have a cosine of {cosine:.4f} to the source's.")
    sentences += [f"{measure.name}: {measure.value:.1%}." for measure in quality.measures]
    return " ".join(sentences)


def show_scores(rows: list[dict[str, Any]], out: Console) -> None:
    columns = [_task_cells(row) if "tasks" in row else _score_cells(row) for row in rows]
    table = Table("", *(row["checkpoint"] for row in rows), box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    # A checkpoint that does not run has fewer figures than the others.
    for title in max(columns, key=len):
        table.add_row(title, *(column.get(title, "") for column in columns))
    out.print(table, soft_wrap=False)
    first = max(rows, key=lambda row: row.get("kl_of_a_guess") is not None)
    if first.get("kl_of_a_guess") is not None:
        out.print(f"\nOn {first['tokens']:,} tokens of {first['text']}.", end=" ")
        if first["source_perplexity"]:
            out.print(f"The source's perplexity is {first['source_perplexity']:.3f}.")
        else:
            out.print(f"KL and agreement are of the {first['choice']}.")
    for number, own in enumerate(first.get("answers", ())):
        out.print(f"\nPrompt: {own['prompt']}", style="bold")
        out.print(f"  The source: {own['source']!r}")
        for row in rows:
            out.print(f"  {row['checkpoint']}: {row['answers'][number]['answer']!r}")


def _task_cells(row: dict[str, Any]) -> dict[str, str]:
    metrics = ((f"{task} {m}", v) for task, own in row["tasks"].items() for m, v in own.items())
    return {title: f"{value:.4f}" for title, value in metrics}


def _score_cells(row: dict[str, Any]) -> dict[str, str]:
    cells = {
        "Size": filesize.decimal(row["size"]),
        "Bits per weight": f"{row['bits_per_weight']:.2f}",
    }
    if row["kl_of_a_guess"] is not None:
        cells["KL divergence"] = f"{row['kl_divergence']:.4f} +/- {row['kl_standard_error']:.4f}"
        cells["KL, 99th percentile"] = f"{row['kl_p99']:.4f}"
        cells["Top-1 agreement"] = f"{row['top1_agreement']:.1%}"
    if row["perplexity"]:
        cells["Perplexity"] = f"{row['perplexity']:.3f}"
    if row["cosine_similarity"] is not None:
        cells["Cosine similarity"] = f"{row['cosine_similarity']:.4f}"
    cells |= {measure["name"]: f"{measure['value']:.1%}" for measure in row["measures"]}
    return cells | {"In words": row["verdict"]}
