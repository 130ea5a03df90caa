"""Learn what a template prints before the messages, for each of them, and after them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from bitlathe.contracts import Chat
from bitlathe_gguf._ollama import probes, spellings
from bitlathe_gguf._ollama.fields import candidates, text, verbatim
from bitlathe_gguf._ollama.jinja import ChatTemplate
from bitlathe_gguf._ollama.patterns import Candidate, Example, common_prefix, locate, merge
from bitlathe_gguf._ollama.scopes import CALLS, CHAT, MESSAGES, chat_scope
from bitlathe_gguf._ollama.tree import Field, Loop, Node, Pattern, Scope, render

_MESSAGE_FIELDS = (
    *text("$content", "$thinking"),
    Field("json $content", spellings.JSONS[0]),
    *verbatim(".ToolName", ".ToolCallID"),
)
_ISO_DATE = "%Y-%m-%d"
# A day or a month alone could be any number in the template.
_SHORTEST_DATE = 4


@dataclass(frozen=True)
class Turns:
    head: Pattern
    """Before the first message, such as the system prompt and the tools."""
    message: Pattern
    tail: Pattern
    """The opening of the answer."""


@dataclass(frozen=True)
class _Turn:
    scope: Scope
    body: Pattern
    """From the message's first field to its last."""
    after: Pattern
    """From there to the next message's first field."""

    @property
    def kind(self) -> Hashable:
        """Turns of one kind close alike."""
        roles = [name for name in self.scope if name.startswith("eq .Role") and self.scope[name]]
        details = (".ToolCalls", "$content", 'eq $next "tool"', "$.Tools")
        is_continued = self.scope['eq .Role "assistant"'] and not self.scope["$next"]
        return (*roles, self.body[-1], is_continued, *(bool(self.scope[name]) for name in details))


@dataclass(frozen=True)
class _Cut:
    """A probe's prompt, cut at its messages."""

    chat: Chat
    scope: Scope
    before: Pattern
    turns: list[_Turn]
    ignored: Sequence[Scope]
    """The messages that the template leaves out."""

    @property
    def settings(self) -> Hashable:
        names = [name for name in CHAT.conditions if "$lastRole" not in name]
        return tuple(bool(self.scope[name]) for name in names)


class TurnLearner:
    def __init__(self, template: ChatTemplate, tools: Loop | None, calls: Loop | None) -> None:
        self._template = template
        self._chat_fields: list[Node] = [*text("$system"), *filter(None, [tools])]
        self._message_fields: list[Node] = [*_MESSAGE_FIELDS, *filter(None, [calls])]

    def learn(self, chats: Iterable[Chat]) -> Turns:
        cuts = [cut for chat in chats if (cut := self._cut(chat, self._template.prompt(chat)))]
        closings = self._closings(cuts)
        heads = _heads(cuts, self._user_opening(closings))
        messages: list[Example] = []
        tails: list[Example] = []
        for cut in cuts:
            opening = cut.before[len(heads[cut.settings]) :]
            for turn in cut.turns:
                closing = closings[turn.kind]
                messages.append((turn.scope, opening + turn.body + closing))
                opening = turn.after[len(closing) :]
            messages += [(scope, ()) for scope in cut.ignored]
            tails.append((cut.scope, opening))
        # No probe can show where an empty message goes, so it is taken to go where a full one does.
        messages += [
            ({**scope, "$content": ""}, pattern)
            for scope, pattern in messages
            if not any(isinstance(node, Loop) and node.level == CALLS for node in pattern)
        ]
        return Turns(
            merge([(cut.scope, heads[cut.settings]) for cut in cuts], CHAT.conditions),
            merge(messages, MESSAGES.conditions),
            merge(tails, CHAT.conditions),
        )

    def _cut(self, chat: Chat, prompt: str | None) -> _Cut | None:
        """None if the template refuses the chat, or its messages cannot be told apart."""
        if prompt is None:
            return None
        scope = chat_scope(chat, probes.NOW)
        scopes = [{**scope, **own} for own in scope[MESSAGES.name]]
        found = [*self._dates(scope), *candidates(self._chat_fields, scope, None)]
        for number, own in enumerate(scopes):
            found += candidates(self._message_fields, own, number)
        located = locate(prompt, found)
        ignored = [own for number, own in enumerate(scopes) if number not in located.spans]
        # An answer without text may have printed its role, with nothing to show where.
        is_unclear = any(not own["$content"] for own in ignored)
        if is_unclear or not located.spans or not located.is_in_order():
            return None
        pattern, spans = located.pattern, located.spans
        starts = [*(span.start for span in spans.values()), len(pattern)]
        turns = [
            _Turn(scopes[number], pattern[span], pattern[span.stop : following])
            for (number, span), following in zip(spans.items(), starts[1:], strict=True)
        ]
        return _Cut(chat, scope, pattern[: starts[0]], turns, ignored)

    def _dates(self, scope: Scope) -> list[Candidate]:
        if not self._template.date_forms:
            return []
        forms = [*self._template.date_forms, _ISO_DATE]
        fields = [Field("currentDate", spellings.date(form)) for form in forms]
        fields.append(Field("yesterdayDate", spellings.date(_ISO_DATE)))
        dates = [Candidate(render((field,), scope), field) for field in fields]
        return [date for date in dates if len(date.text) >= _SHORTEST_DATE]

    def _closings(self, cuts: Sequence[_Cut]) -> dict[Hashable, Pattern]:
        """For each kind of turn, what always follows it, even when the chat ends there."""
        following: dict[Hashable, list[Pattern]] = defaultdict(list)
        for cut in cuts:
            for turn in cut.turns:
                if turn.kind not in following:
                    following[turn.kind] += self._ending(cut.chat, turn)
                following[turn.kind].append(turn.after)
        return {kind: common_prefix(patterns) for kind, patterns in following.items()}

    def _ending(self, chat: Chat, turn: _Turn) -> list[Pattern]:
        count = turn.scope["$hasSystem"] + turn.scope["$index"] + 1
        chat = replace(chat, messages=chat.messages[:count])
        cut = self._cut(chat, self._template.transcript(chat))
        return [cut.turns[-1].after] if cut else []

    def _user_opening(self, closings: dict[Hashable, Pattern]) -> Pattern:
        chat = probes.chat("uauau")
        cut = self._cut(chat, self._template.prompt(chat))
        if not cut or cut.ignored:
            return ()
        answer = cut.turns[1]
        return answer.after[len(closings[answer.kind]) :]


def _heads(cuts: Sequence[_Cut], user_opening: Pattern) -> dict[Hashable, Pattern]:
    """For each choice of settings, what always comes first, up to the user's turn."""
    beginnings: dict[Hashable, list[Pattern]] = defaultdict(list)
    for cut in cuts:
        before, length = cut.before, len(user_opening)
        starts = [n for n in range(len(before) + 1) if before[n : n + length] == user_opening]
        beginnings[cut.settings].append(before[: starts[-1]] if starts else before)
    return {settings: common_prefix(patterns) for settings, patterns in beginnings.items()}
