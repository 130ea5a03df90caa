"""The ways in which templates print a value, each in Python and as a Go subroutine.

Ollama's templates have no arithmetic and no string functions. So `len (slice . 1)` stands for a
length less one, and `printf "%.2s"` for a prefix.
"""

import calendar
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Spelling:
    name: str
    spell: Callable[[Any], str] = field(compare=False)
    go: str = field(compare=False)
    """The body of the subroutine."""
    calls: tuple["Spelling", ...] = ()


def quote(text: str) -> str:
    """As a Go string that survives a Modelfile, whose reader drops what is not printable."""
    return "".join(map(_escape, json.dumps(text, ensure_ascii=False)))


def _escape(character: str) -> str:
    return character if character.isprintable() else f"\\U{ord(character):08x}"


def fill(source: str, **values: str) -> str:
    """Replace the placeholders in Go source, where braces and dollar signs are taken."""
    return re.sub(rf"\b({'|'.join(values)})\b", lambda found: values[found[0]], source)


_TRIM_END = """{{- if and . (eq (slice . (len (slice . 1))) CHARACTERS) }}
  {{- template NAME (slice . 0 (len (slice . 1))) }}
{{- else }}{{ THEN }}{{ end }}"""
_TRIM_START = """{{- if and . (eq (slice . 0 1) CHARACTERS) }}
  {{- template NAME (slice . 1) }}
{{- else }}{{ THEN }}{{ end }}"""


def _trims(kind: str, characters: str) -> list[Spelling]:
    def trim(name: str, strip: Callable[..., str], source: str, *then: Spelling) -> Spelling:
        rest = f"template {quote(then[0].name)} ." if then else "."
        go = fill(source, NAME=quote(name), CHARACTERS=" ".join(map(quote, characters)), THEN=rest)
        return Spelling(name, lambda text: strip(text, characters), go, then)

    start = trim(f"trim {kind} at the start", str.lstrip, _TRIM_START)
    end = trim(f"trim {kind} at the end", str.rstrip, _TRIM_END)
    return [start, end, trim(f"trim {kind}", str.strip, _TRIM_START, end)]


TRIMS = (*_trims("newlines", "\n"), *_trims("spaces", " \t\n\r"))

# It takes Go's JSON, which has no spaces and escapes HTML, and prints it piece by piece.
_RESPELL_JSON = r"""{{- $rest := . }}{{ $isQuoted := false }}{{ $newline := NEWLINE }}
{{- range len . }}
  {{- if not $rest }}{{ break }}{{ end }}
  {{- $piece := slice $rest 0 1 }}
  {{- if eq $piece "\"" }}{{ $isQuoted = not $isQuoted }}{{ $piece }}
  {{- else if eq $piece "\\" }}
    {{- $piece = slice $rest 0 2 }}
    {{- if eq $piece "\\u" }}{{ $piece = slice $rest 0 6 }}{{ end }}
    {{- if eq $piece "\\u003c" }}<
    {{- else if eq $piece "\\u003e" }}>
    {{- else if eq $piece "\\u0026" }}&
    {{- else if eq $piece "\\u2028" }}{{ "\u2028" }}
    {{- else if eq $piece "\\u2029" }}{{ "\u2029" }}
    {{- else }}{{ $piece }}{{ end }}
  {{- else if $isQuoted }}
    {{- $plain := printf "%.12s" $rest }}
    {{- if eq $plain (js $plain) }}{{ $piece = $plain }}{{ end }}
    {{- $piece }}
  {{- else if eq $piece ":" }}{{ COLON }}
  {{- else if eq $piece "," }}{{ COMMA }}{{ $newline }}
  {{- else if eq (printf "%.2s" $rest) "{}" "[]" }}{{ $piece = slice $rest 0 2 }}{{ $piece }}
  {{- else if eq $piece "{" "[" }}{{ $newline = print $newline INDENT }}{{ $piece }}{{ $newline }}
  {{- else if eq $piece "}" "]" }}
    {{- $newline = slice $newline 0 (len (slice $newline (len INDENT))) }}
    {{- $newline }}{{ $piece }}
  {{- else }}{{ $piece }}{{ end }}
  {{- $rest = slice $rest (len $piece) }}
{{- end }}"""


def _json(name: str, comma: str, colon: str, indent: int = 0, margin: int = 0) -> Spelling:
    newline = "\n" + " " * margin if indent else ""
    dump = partial(json.dumps, ensure_ascii=False, separators=(comma, colon), indent=indent or None)
    settings = {"NEWLINE": newline, "INDENT": " " * indent, "COMMA": comma, "COLON": colon}
    go = fill(_RESPELL_JSON, **{key: quote(value) for key, value in settings.items()})
    return Spelling(name, lambda value: dump(value).replace("\n", newline), go)


# Python puts a string in single quotes, unless only those are in it.
_AS_PYTHON = r"""{{- $rest := . }}{{ $isQuoted := false }}
{{- $text := "" }}{{ $escaped := "" }}{{ $hasQuote := false }}
{{- range len . }}
  {{- if not $rest }}{{ break }}{{ end }}
  {{- $piece := slice $rest 0 1 }}
  {{- if eq $piece "\\" }}{{ $piece = slice $rest 0 2 }}{{ end }}
  {{- if eq $piece "\\u" }}{{ $piece = slice $rest 0 6 }}{{ end }}
  {{- if not $isQuoted }}
    {{- if eq $piece "\"" }}{{ $isQuoted = true }}
    {{- else if eq $piece "t" }}{{ $piece = "true" }}True
    {{- else if eq $piece "f" }}{{ $piece = "false" }}False
    {{- else if eq $piece "n" }}{{ $piece = "null" }}None
    {{- else if eq $piece "," ":" }}{{ $piece }}{{ " " }}
    {{- else }}{{ $piece }}{{ end }}
  {{- else if eq $piece "\"" }}
    {{- if or $hasQuote (eq $text $escaped) }}'{{ $escaped }}'{{ else }}"{{ $text }}"{{ end }}
    {{- $isQuoted = false }}{{ $text = "" }}{{ $escaped = "" }}{{ $hasQuote = false }}
  {{- else }}
    {{- $plain := $piece }}
    {{- if eq $piece "\\\"" }}{{ $plain = "\"" }}{{ $hasQuote = true }}
    {{- else if eq $piece "\\u003c" }}{{ $plain = "<" }}
    {{- else if eq $piece "\\u003e" }}{{ $plain = ">" }}
    {{- else if eq $piece "\\u0026" }}{{ $plain = "&" }}{{ end }}
    {{- $text = print $text $plain }}
    {{- if eq $plain "'" }}{{ $plain = "\\'" }}{{ end }}
    {{- $escaped = print $escaped $plain }}
  {{- end }}
  {{- $rest = slice $rest (len $piece) }}
{{- end }}"""

JSONS = (
    _json("JSON", ", ", ": "),
    _json("compact JSON", ",", ":"),
    *(_json(f"JSON indented by {n}", ",", ": ", indent=n) for n in (2, 4)),
    *(_json(f"JSON indented by {n}, in a list", ",", ": ", indent=n, margin=n) for n in (2, 4)),
    Spelling("Python", repr, _AS_PYTHON),
)


def _month(names: list[str]) -> str:
    tests = [f'if eq (slice . 5 7) "{n:02}" }}}}{name}' for n, name in enumerate(names, start=1)]
    return "{{- " + "\n{{- else ".join(tests) + "{{ end }}"


# Ollama gives the date as 2006-01-02, and tells neither the weekday nor the time.
_DATE_PARTS = {
    "%Y": "{{- slice . 0 4 }}",
    "%y": "{{- slice . 2 4 }}",
    "%m": "{{- slice . 5 7 }}",
    "%d": "{{- slice . 8 10 }}",
    "%-m": '{{- if ne (slice . 5 6) "0" }}1{{ end }}{{ slice . 6 7 }}',
    "%-d": '{{- if ne (slice . 8 9) "0" }}{{ slice . 8 9 }}{{ end }}{{ slice . 9 10 }}',
    "%B": _month(calendar.month_name[1:]),
    "%b": _month(calendar.month_abbr[1:]),
}
_DIRECTIVE = re.compile("(%-?.)")


def date(form: str) -> Spelling:
    """`form` is as for strftime."""
    lines = []
    for piece in filter(None, _DIRECTIVE.split(form)):
        if piece in _DATE_PARTS:
            lines.append(_DATE_PARTS[piece])
        elif not _DIRECTIVE.fullmatch(piece):
            lines.append(f"{{{{- {quote(piece)} }}}}")
    return Spelling(f"date as {form}", lambda day: day.strftime(form), "\n".join(lines))


def is_only_a_date(form: str) -> bool:
    return set(_DIRECTIVE.findall(form)) <= set(_DATE_PARTS)
