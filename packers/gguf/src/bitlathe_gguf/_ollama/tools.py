"""Learn how a template lists tools and writes calls, and how Ollama can parse those calls."""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bitlathe.contracts import Chat
from bitlathe_gguf._ollama import probes
from bitlathe_gguf._ollama.fields import candidates, encoded, text, verbatim
from bitlathe_gguf._ollama.jinja import ChatTemplate
from bitlathe_gguf._ollama.patterns import (
    TAG,
    Located,
    atoms,
    common_prefix,
    common_suffix,
    locate,
    merge,
    without_ends,
)
from bitlathe_gguf._ollama.scopes import ARGUMENTS, CALLS, MESSAGES, PARAMETERS, TOOLS, chat_scope
from bitlathe_gguf._ollama.tree import Level, Loop, Node, Pattern, Scope

_TOOL_FIELDS = (
    *encoded("$whole", "$function", "$parameters", 'printf "{%s}" $properties'),
    *encoded("json $required", "json .Function.Description"),
    *verbatim(".Function.Name"),
    *text(".Function.Description"),
)
_PARAMETER_FIELDS = (
    *verbatim("$key", "$value.Type"),
    *text("$value.Description"),
    *encoded("json $value.Enum", "json $value.Items"),
)
_CALL_FIELDS = (*verbatim("$call.ID", "$call.Function.Name"), *encoded("$arguments"))
_ARGUMENT_FIELDS = (*verbatim("$key", "$value"), *encoded("json $value"))
_TAGGED_CALL = re.compile(
    r"<tool_call>\s*<function=\w+>\s*<parameter=\w+>.*</tool_call>", re.DOTALL
)


@dataclass(frozen=True)
class CallSyntax:
    tag: str = ""
    """What a call in JSON begins with. Without one, Ollama looks for JSON at an answer's start."""
    is_xml: bool = False
    is_guessed: bool = False


def learn_tools(template: ChatTemplate) -> Loop | None:
    extras = ("items", "enum", "description")
    subsets = [keys for size in (3, 2, 1, 0) for keys in itertools.combinations(extras, size)]
    last = probes.parameter(1, *extras)
    pairs = [probes.parameter(0, *keys) | last for keys in subsets]
    chats = [probes.offering(probes.tool(0, pair, requires=False)) for pair in pairs]
    parameters = _learn_loop(
        template.prompt, chats, PARAMETERS, _PARAMETER_FIELDS, _items(TOOLS, 0, PARAMETERS)
    )
    variants = [probes.tool(0), probes.tool(0, requires=False), probes.tool(0, {})]
    chats = [probes.offering(variant, probes.tool(1)) for variant in variants]
    fields: list[Node] = [*_TOOL_FIELDS, *filter(None, [parameters])]
    return _learn_loop(template.prompt, chats, TOOLS, fields, _items(TOOLS))


def learn_calls(template: ChatTemplate) -> Loop | None:
    last = probes.argument(1, probes.marker("value", 1))
    values = [probes.marker("value", 0), [probes.marker("value", 0), 1], True, False, None]
    chats = [probes.calling(probes.call(0, probes.argument(0, value) | last)) for value in values]
    items = _items(MESSAGES, 1, CALLS, 0, ARGUMENTS)
    arguments = _learn_loop(template.transcript, chats, ARGUMENTS, _ARGUMENT_FIELDS, items)
    variants = [probes.call(0), probes.call(0, {}), probes.call(0, has_id=False)]
    chats = [probes.calling(variant, probes.call(1)) for variant in variants]
    fields: list[Node] = [*_CALL_FIELDS, *filter(None, [arguments])]
    items = _items(MESSAGES, 1, CALLS)
    if loop := _learn_loop(template.transcript, chats, CALLS, fields, items):
        return loop

    # A template that takes one call at a time. Ollama may be given more, and gets a line for each.
    scopes = items(chat_scope(probes.calling(probes.call(0)), probes.NOW))
    call = _locate(_call_text(template), fields, scopes)
    if not (span := call.spans.get(0)):
        return None
    separator = (*call.pattern[span.stop :], "\n", *call.pattern[: span.start])
    return Loop(CALLS, call.pattern[span], separator)


def _items(*path: Level | int) -> Callable[[Scope], Sequence[Scope]]:
    def follow(scope: Any) -> Any:
        for step in path:
            scope = scope[step.name if isinstance(step, Level) else step]
        return scope

    return follow


def _locate(prompt: str, fields: Sequence[Node], scopes: Sequence[Scope]) -> Located:
    found = [own for n, scope in enumerate(scopes) for own in candidates(fields, scope, n)]
    return locate(prompt, found)


def _learn_loop(
    render: Callable[[Chat], str | None],
    chats: Sequence[Chat],
    level: Level,
    fields: Sequence[Node],
    items: Callable[[Scope], Sequence[Scope]],
) -> Loop | None:
    """Each chat has two items. The first varies, and the second shows where that one ends."""
    runs: list[tuple[Scope, Pattern]] = []
    gaps = []
    for chat in chats:
        scopes = items(chat_scope(chat, probes.NOW))
        located = _locate(render(chat) or "", fields, scopes)
        if len(located.spans) == 2 and located.is_in_order():
            first, second = located.spans[0], located.spans[1]
            runs.append((scopes[0], located.pattern[first.start : second.start]))
            gaps.append(located.pattern[first.stop : second.start])
    if not runs:
        return None
    separator = common_suffix(gaps)
    bodies = [(scope, without_ends(run, (), separator)) for scope, run in runs]
    return Loop(level, merge(bodies, level.conditions), separator)


def _call_text(template: ChatTemplate) -> str:
    """What the model writes to call a tool, and would not write in a plain answer."""
    called = probes.calling(probes.call(0))
    answer = {"role": "assistant", "content": probes.marker("text", 1)}
    answered = replace(called, messages=[called.messages[0], answer])
    turns = [atoms(template.transcript(chat) or "") for chat in (called, answered)]
    prefix = common_prefix(turns)
    suffix = common_suffix(turn[len(prefix) :] for turn in turns)
    return "".join(map(str, without_ends(turns[0], prefix, suffix)))


def call_syntax(template: ChatTemplate) -> CallSyntax | None:
    """None if Ollama has no parser for the calls."""
    call, written = probes.call(0)["function"], _call_text(template)
    if call["name"] not in written:
        # The template shows no calls. Its instructions may still name their tag.
        tags = TAG.findall(template.prompt(probes.chat("u", tools=True)) or "")
        named = next((tag for tag in tags if "call" in tag.lower()), "")
        return CallSyntax(named, is_guessed=True)
    if _TAGGED_CALL.search(written):
        return CallSyntax(is_xml=True)
    if not _holds_arguments(_first_object(written), call):
        return None
    opening = re.split(rf"\{{|{probes.MARK}", written)[0].strip()
    return CallSyntax(tag[0] if (tag := TAG.match(opening)) else opening)


def _first_object(written: str) -> Any:
    try:
        return json.JSONDecoder().raw_decode(written, written.index("{"))[0]
    except ValueError:
        return None


def _holds_arguments(found: Any, call: probes.Json) -> bool:
    """Whether they are in one of the places where Ollama looks."""
    if not isinstance(found, dict):
        return False
    if "name" in found:
        return call["arguments"] in (found.get("arguments"), found.get("parameters"))
    if call["arguments"] in (found, found.get(call["name"])):
        return True
    nested = [value for value in found.values() if isinstance(value, dict) and "name" in value]
    return any(_holds_arguments(value, call) for value in nested)
