"""Derive Ollama's template from the model's own, and find out where the two differ."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from bitlathe.contracts import Chat
from bitlathe_gguf._ollama import checks, probes, spellings
from bitlathe_gguf._ollama.jinja import ChatTemplate
from bitlathe_gguf._ollama.patterns import atoms, common_prefix
from bitlathe_gguf._ollama.reasoning import Reasoning, learn_reasoning
from bitlathe_gguf._ollama.scopes import CHAT, chat_scope
from bitlathe_gguf._ollama.tools import CallSyntax, call_syntax, learn_calls, learn_tools
from bitlathe_gguf._ollama.tree import Field, Loop, Pattern, render, to_go, walk
from bitlathe_gguf._ollama.turns import TurnLearner

PASS_THROUGH = "{{ .Prompt }}"
# Anything shorter, such as a full stop, would end answers early.
_SHORTEST_STOP = 4


@dataclass(frozen=True)
class Translation:
    template: str | None
    """None if no Go template would be right."""
    parser: str | None = None
    """One of Ollama's own, for tool calls that are not JSON."""
    end_of_turn: str | None = None
    """The text that ends an answer, where that holds no end token."""
    remarks: tuple[str, ...] = ()
    refusal: str | None = None


def translate(
    tokenizer: Any, templates: Mapping[str, str], adds_bos: bool, end_texts: Sequence[str]
) -> Translation:
    """`adds_bos` is whether the file has Ollama put the BOS token before every prompt."""
    if not templates:
        return Translation(PASS_THROUGH)
    template = ChatTemplate(tokenizer, templates, tokenizer.bos_token if adds_bos else "")
    reasoning = learn_reasoning(template)
    end_of_turn = _end_of_turn(template, end_texts)
    pattern, syntax, tool_remarks = _learn_with_tools(template, reasoning)
    is_lost = template.prompt(checks.PLAIN[0]) is None or _loses_the_system_prompt(pattern)
    if is_lost or _differs(template, pattern, checks.PLAIN):
        refusal = (
            "before version 0.30 it runs only Go templates, and this chat template cannot be "
            "written as one. Use llama.cpp, or start a later Ollama with OLLAMA_GO_TEMPLATE=0"
        )
        return Translation(None, end_of_turn=end_of_turn, refusal=refusal)
    remarks = [*_remarks(template, pattern, reasoning, syntax is not None), *tool_remarks]
    parser = None
    if syntax and syntax.is_xml:
        # Ollama names its parsers after models. They go by the syntax alone.
        parser = "qwen3.5" if reasoning.is_opened else "qwen3-coder"
    source = "\n".join([*_declarations(reasoning, syntax), to_go(pattern, CHAT)])
    return Translation(source, parser, end_of_turn, tuple(remarks))


def _learn_with_tools(
    template: ChatTemplate, reasoning: Reasoning
) -> tuple[Pattern, CallSyntax | None, list[str]]:
    """Tools are left out unless they work: Ollama from 0.30 then turns to the Jinja template."""
    if template.prompt(probes.chat("u", tools=True)) in (None, template.prompt(probes.chat("u"))):
        return _learn(template, reasoning), None, []
    fault = "cannot parse this model's tool calls"
    if syntax := call_syntax(template):
        pattern = _learn(template, reasoning, learn_tools(template), learn_calls(template))
        if not _differs(template, pattern, checks.SIMPLE_TOOLS):
            return pattern, syntax, _tool_remarks(syntax, reasoning)
        fault = "cannot write tools as this model's template does"
    remark = f"before version 0.30 it {fault}, and so refuses requests that have tools"
    return _learn(template, reasoning), None, [remark]


def _tool_remarks(syntax: CallSyntax, reasoning: Reasoning) -> list[str]:
    remarks = [
        "it forgets the order of keys in tools and calls, so required parameters come first and "
        "others alphabetically, and it drops schema keys such as `default`"
    ]
    if syntax.is_guessed:
        where = f"after {syntax.tag}" if syntax.tag else "at the start of an answer"
        remarks.append(f"the template shows no tool call, so it parses only JSON {where}")
    if syntax.is_xml:
        remarks.append("it parses tool calls only if created from the Modelfile, not from the Hub")
    if syntax.is_xml and reasoning.tags and not reasoning.is_opened:
        remarks.append("in every version it leaves the reasoning in the answer's text")
    return remarks


def _learn(
    template: ChatTemplate,
    reasoning: Reasoning,
    tools: Loop | None = None,
    calls: Loop | None = None,
) -> Pattern:
    chats = probes.chats(tools is not None, reasoning.has_switch)
    turns = TurnLearner(template, tools, calls).learn(chats)
    return (*turns.head, Loop(reasoning.messages, turns.message), *turns.tail)


def _differs(
    template: ChatTemplate, pattern: Pattern, chats: Sequence[Chat], now: datetime = probes.NOW
) -> bool:
    """A chat that the model's template refuses has no right prompt."""
    return any(
        template.prompt(chat, now) not in (None, render(pattern, chat_scope(chat, now)))
        for chat in chats
    )


def _loses_the_system_prompt(pattern: Pattern) -> bool:
    """A probe's text that could not be traced stays in the pattern, in place of the user's."""
    chats = checks.OTHERS["a system prompt"]
    return any(probes.MARK in render(pattern, chat_scope(chat, probes.NOW)) for chat in chats)


def _remarks(
    template: ChatTemplate, pattern: Pattern, reasoning: Reasoning, takes_tools: bool
) -> list[str]:
    groups = {**checks.OTHERS, **(checks.WITH_TOOLS if takes_tools else {})}
    if reasoning.has_switch:
        groups["thinking switched on or off"] = checks.SWITCHED
    differences = [name for name, chats in groups.items() if _differs(template, pattern, chats)]
    if switches := _switches_in_text(template, pattern):
        differences.append(f"a message that holds {' or '.join(map(repr, switches[:3]))}")
    if _differs(template, pattern, checks.PLAIN, checks.ANOTHER_DAY):
        differences.append("the date")
    elif _tells_the_time(template, pattern):
        differences.append("the weekday or the time")

    remarks = []
    if differences:
        remarks.append(
            f"its prompt is not transformers' for {', or '.join(differences)}, unless it is "
            "version 0.30 or later and started with OLLAMA_GO_TEMPLATE=0"
        )
    question = checks.PLAIN[0]
    if template.prompt(question) != template.prompt(replace(question, thinking=True)):
        remarks.append(
            "in every version it thinks unless a request has `think: false`, where transformers "
            "thinks only when asked"
        )
    if {Field("$call.ID"), Field(".ToolCallID")} & set(walk(pattern)):
        remarks.append("it needs version 0.13 or later, for the ids of tool calls")
    if template.refuses_system:
        remarks.append("the template takes no system prompt, so one goes before the first message")
    remarks.append("it joins messages of one role that follow each other, with an empty line")
    return remarks


def _switches_in_text(template: ChatTemplate, pattern: Pattern) -> list[str]:
    """Such as /no_think. A Go template cannot search a message."""
    if _differs(template, pattern, checks.mentioning("Oak")):
        return []  # for another reason, which is named
    texts = (text for text in template.literals() if text.strip())
    return [text for text in texts if _differs(template, pattern, checks.mentioning(text))]


def _tells_the_time(template: ChatTemplate, pattern: Pattern) -> bool:
    used = {node.spelling for node in walk(pattern) if isinstance(node, Field)}
    forms = [form for form in template.date_forms if spellings.date(form) in used]
    return not all(map(spellings.is_only_a_date, forms))


def _declarations(reasoning: Reasoning, syntax: CallSyntax | None) -> list[str]:
    """Ollama reads a template's source for the tags that it then looks for in answers."""
    lines = []
    if syntax:
        # From 0.30 it takes the Jinja template instead, unless it sees the test of the role.
        lines.append('{{ if eq .Role "tool" }}{{ end }}')
        lines.append("{{ if .ToolCalls }}" + _bare(syntax.tag) + "{{ end }}")
    if reasoning.tags:
        opening, closing = map(_bare, reasoning.tags)
        lines.append("{{ if true }}" + opening + "{{ .Thinking }}" + closing + "{{ end }}")
    if not lines:
        return []
    return [
        "{{- /* Never printed. Ollama finds the tags of tool calls and of reasoning here. */}}",
        "{{- if false }}{{ range .Messages }}",
        *(f"  {line}" for line in lines),
        "{{- end }}{{ end }}",
    ]


def _bare(tag: str) -> str:
    """As much of it as can stand in a template, and in a Modelfile, without quotes."""
    return re.split(r"[{\n]", tag)[0]


def _end_of_turn(template: ChatTemplate, end_texts: Sequence[str]) -> str | None:
    question, answer, follow_up = (probes.marker("text", number) for number in range(3))
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": answer},
        {"role": "user", "content": follow_up},
    ]
    between = (template.prompt(Chat(messages)) or "").partition(answer)[2].partition(follow_up)[0]
    at_the_end = (template.transcript(Chat(messages[:2])) or "").partition(answer)[2]
    closing = render(common_prefix([atoms(between), atoms(at_the_end)]), {})
    # Some templates close no turn. The model then goes on with the opening of the user's.
    for text in (closing, between):
        if any(end in text for end in end_texts):
            return None
        if len(line := text.strip().partition("\n")[0].strip()) >= _SHORTEST_STOP:
            return line
    return None
