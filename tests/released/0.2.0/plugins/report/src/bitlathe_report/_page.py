"""One HTML page with no scripts and nothing to fetch. Its plots are styled elements."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

import jinja2

from bitlathe.contracts import Scheme
from bitlathe.manifest import Activations

Layer = dict[str, Any]


@dataclass(frozen=True)
class Cell:
    value: float
    label: str
    hint: str


@dataclass(frozen=True)
class Heatmap:
    rows: dict[str, dict[int, Cell]]
    """By block number."""

    @property
    def span(self) -> tuple[float, float]:
        values = [cell.value for row in self.rows.values() for cell in row.values()]
        return min(values), max(values)


def page(report: dict[str, Any]) -> str:
    text = files("bitlathe_report").joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(text).render(
        report=report,
        errors=_by_layer(report, _error_cell),
        bits=_by_layer(report, _bits_cell),
        experts=_by_expert(report),
    )


def _by_layer(report: dict[str, Any], summarise: Callable[[list[Layer]], Cell | None]) -> Heatmap:
    """A row for each kind of layer. A block's experts share a cell."""
    numbers = {block: number for number, block in enumerate(report["blocks"])}
    alike = defaultdict(list)
    for layer in report["layers"]:
        if block := layer["block"]:
            kind = re.sub(r"\.\d+\.", ".*.", layer["name"].removeprefix(f"{block}."))
            alike[kind, numbers[block]].append(layer)
    rows: dict[str, dict[int, Cell]] = defaultdict(dict)
    for (kind, number), layers in alike.items():
        if cell := summarise(layers):
            rows[kind][number] = cell
    return Heatmap(rows)


def _error_cell(layers: list[Layer]) -> Cell | None:
    errors = [layer["weight_error"] for layer in layers if layer["weight_error"] is not None]
    mean = 100 * sum(errors) / len(errors) if errors else None
    return None if mean is None else Cell(mean, f"{mean:.0f}", f"{mean:.2f}%")


def _bits_cell(layers: list[Layer]) -> Cell | None:
    schemes = [_scheme(layer["scheme"]) for layer in layers if layer["scheme"]]
    if not schemes:
        return None
    stored = sum(s.bits + 16 / s.group_size * (s.group_size > 0) for s in schemes) / len(schemes)
    return Cell(stored, str(schemes[0].bits), "; ".join(dict.fromkeys(map(str, schemes))))


def _scheme(fields: dict[str, Any]) -> Scheme:
    inputs = Activations(**fields["inputs"]) if fields["inputs"] else None
    return replace(Scheme(**fields), inputs=inputs)


def _by_expert(report: dict[str, Any]) -> Heatmap:
    numbers = {block: number for number, block in enumerate(report["blocks"])}
    blocks = {layer["name"].rpartition(".")[0]: layer["block"] for layer in report["layers"]}
    rows: dict[str, dict[int, Cell]] = defaultdict(dict)
    for name, count in report["tokens_per_expert"].items():
        cell = Cell(count, "" if count else "0", f"{count:,} tokens")
        rows[f"expert {name.rpartition('.')[2]}"][numbers[blocks[name]]] = cell
    return Heatmap(rows)
