"""Rewrite the reference in docs/api.md from the signatures and docstrings."""

import ast
import inspect
import re
import textwrap
from itertools import pairwise
from pathlib import Path

import bitlathe
from bitlathe import contracts

PAGE = Path(__file__).resolve().parents[1] / "docs/api.md"
START, END = "<!-- Written by scripts/write_api_page.py -->\n", "<!-- End -->\n"
FUNCTIONS = "quantize", "plan", "convert", "evaluate", "compare", "load", "verify"
RESULTS = contracts.Result, contracts.Quality, contracts.Plan, contracts.Verification


def function_section(name: str) -> str:
    function = getattr(bitlathe, name)
    source = inspect.getsource(function)
    signature = source[len("def ") : source.index(':\n    """')]
    text, _, example = (inspect.getdoc(function) or "").partition("\n\n>>> ")
    example = re.sub(r"^(>>>|\.\.\.) ", "", example, flags=re.MULTILINE)
    blocks = f"```text\nbitlathe.{signature}\n```", text, f"```python\n{example}\n```"
    return f"### {name}\n\n" + "\n\n".join(blocks) + "\n"


def class_section(kind: type) -> str:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    rows = ["| Field | Type | |", "|---|---|---|"]
    for node, following in pairwise([*definition.body, None]):
        if isinstance(node, ast.AnnAssign):
            has_text = isinstance(following, ast.Expr)
            rows.append(
                _row(node.target.id, node.annotation, following.value.value if has_text else "")
            )
        elif isinstance(node, ast.FunctionDef) and node.decorator_list and ast.get_docstring(node):
            rows.append(_row(node.name, node.returns, ast.get_docstring(node)))
    return f"### {kind.__name__}\n\n{inspect.getdoc(kind)}\n\n" + "\n".join(rows) + "\n"


def _row(name: str, annotation: ast.expr, text: str) -> str:
    cells = f"`{name}`", f"`{ast.unparse(annotation)}`".replace("'", ""), " ".join(text.split())
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def page() -> str:
    before, _, rest = PAGE.read_text().partition(START)
    sections = ["## Functions\n", *map(function_section, FUNCTIONS)]
    sections += ["## What they return\n", *map(class_section, RESULTS)]
    return before + START + "\n" + "\n".join(sections) + "\n" + END + rest.partition(END)[2]


if __name__ == "__main__":
    PAGE.write_text(page())
