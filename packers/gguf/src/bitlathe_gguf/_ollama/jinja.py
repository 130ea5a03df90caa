"""The model's own template, as transformers runs it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import jinja2

from bitlathe.contracts import Chat
from bitlathe_gguf._ollama import probes

Message = Mapping[str, Any]

_DATE_FORM = re.compile(r"""(?<=["'])[^"'\n%]*%-?[A-Za-z][^"'\n]*(?=["'])""")
# transformers lets no function into a template, but a macro can hide one of its own.
_SET_THE_CLOCK = "{% macro strftime_now(form) %}{{ dates_by_form[form] }}{% endmacro %}\n"


class ChatTemplate:
    """Takes chats in one form, and hands each template the form that it wants."""

    def __init__(self, tokenizer: Any, templates: Mapping[str, str], added_bos: str) -> None:
        self._tokenizer, self._templates, self._added_bos = tokenizer, templates, added_bos
        self.source = "\n".join(templates.values())
        self.date_forms = _DATE_FORM.findall(self.source) if "strftime_now" in self.source else []
        self._wants_parts = self._wants_json_text = self.refuses_system = False
        self._wants_parts = probes.MARK not in (self.prompt(probes.chat("u")) or "")
        self.refuses_system = self.prompt(probes.chat("u", system="Be brief.")) is None
        # A template that prints the arguments as they come would show a Python dict.
        called = probes.chat("uct", tools=True)
        (call,) = called.messages[1]["tool_calls"]
        prompt = self.prompt(called)
        self._wants_json_text = prompt is None or repr(call["function"]["arguments"]) in prompt

    def prompt(self, chat: Chat, now: datetime = probes.NOW) -> str | None:
        """None if it refuses the chat. As in Ollama, an answer that comes last is continued."""
        last = chat.messages[-1]
        if last["role"] != "assistant":
            return self._render(chat, now, add_generation_prompt=True)
        text, answer = self.transcript(chat, now) or "", last["content"].lstrip()
        before, found, _ = text.rpartition(answer if answer in text else answer.rstrip())
        return before + found if found else None

    def literals(self) -> list[str]:
        """The strings in its code, for any of which it may search a message."""
        tokens = jinja2.Environment().lex(self.source)
        return list(dict.fromkeys(text[1:-1] for _, kind, text in tokens if kind == "string"))

    def transcript(self, chat: Chat, now: datetime = probes.NOW) -> str | None:
        """Without the opening of the next answer."""
        return self._render(chat, now, add_generation_prompt=False)

    def _render(self, chat: Chat, now: datetime, add_generation_prompt: bool) -> str | None:
        name = "tool_use" if chat.tools and "tool_use" in self._templates else "default"
        if self.refuses_system:
            chat = replace(chat, messages=_fold_system(chat.messages))
        thinking = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
        try:
            text = self._tokenizer.apply_chat_template(
                [self._as_wanted(message) for message in chat.messages],
                tools=list(chat.tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=_SET_THE_CLOCK + self._templates[name],
                dates_by_form={form: now.strftime(form) for form in self.date_forms},
                **thinking,
            )
        except Exception:  # a template is a program, and can fail in any way
            return None
        return text.removeprefix(self._added_bos)

    def _as_wanted(self, message: Message) -> Message:
        message = dict(message)
        if reasoning := message.get("reasoning_content"):
            message |= {"reasoning": reasoning, "thinking": reasoning}
        if self._wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._wants_json_text and "tool_calls" in message:
            message["tool_calls"] = [_with_json_text(call) for call in message["tool_calls"]]
        return message


def _fold_system(messages: Sequence[Message]) -> Sequence[Message]:
    if messages[0]["role"] != "system" or len(messages) == 1:
        return messages
    system, first, *others = messages
    content = "\n\n".join(filter(None, [system["content"], first["content"]]))
    return [{**first, "content": content}, *others]


def _with_json_text(call: Message) -> Message:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return {**call, "function": {**call["function"], "arguments": arguments}}
