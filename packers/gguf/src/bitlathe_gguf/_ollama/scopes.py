"""What a Go template can know of a chat. Each level's Go stands beside its meaning in Python."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from bitlathe.contracts import Chat
from bitlathe_gguf._ollama.spellings import fill, quote
from bitlathe_gguf._ollama.tree import Level, Scope

Json = Mapping[str, Any]

_THINKING_OFF = "and $.IsThinkSet (not $.Think)"
_SETTINGS = ("$.Tools", _THINKING_OFF, "$.Think", "$hasSystem", "$system", "$.System")
_ROLES = ("assistant", "tool", "system", "user")
_LITERALS = ("true", "false", "null")

CHAT = Level(
    "chat",
    "BODY",
    {
        "$hasSystem": '{{- $hasSystem := and .Messages (eq (index .Messages 0).Role "system") }}',
        "$system": """{{- $system := "" }}
{{- if $hasSystem }}{{ $system = (index .Messages 0).Content }}{{ end }}""",
        "$messages": """{{- $messages := .Messages }}
{{- if $hasSystem }}{{ $messages = slice .Messages 1 }}{{ end }}""",
        "$firstUser": """{{- $firstUser := -1 }}
{{- range $index, $_ := $messages }}
  {{- if eq .Role "user" }}{{ $firstUser = $index }}{{ break }}{{ end }}
{{- end }}""",
        "$lastUser": """{{- $lastUser := -1 }}
{{- range $index, $_ := $messages }}
  {{- if eq .Role "user" }}{{ $lastUser = $index }}{{ end }}
{{- end }}""",
        "$lastAnswer": """{{- $lastAnswer := -1 }}
{{- range $index, $_ := $messages }}
  {{- if eq .Role "assistant" }}{{ $lastAnswer = $index }}{{ end }}
{{- end }}""",
        "$lastRole": '{{- $lastRole := "" }}{{ range $messages }}{{ $lastRole = .Role }}{{ end }}',
    },
    (*(f'eq $lastRole "{role}"' for role in _ROLES), *_SETTINGS),
)


def chat_scope(chat: Chat, now: datetime) -> Scope:
    has_system = chat.messages[0]["role"] == "system"
    messages = chat.messages[has_system:]
    return {
        "$.Tools": chat.tools,
        "$.Think": chat.thinking,
        _THINKING_OFF: chat.thinking is False,
        "$hasSystem": has_system,
        "$system": chat.messages[0]["content"] if has_system else "",
        "$.System": any(own["content"] for own in chat.messages if own["role"] == "system"),
        "currentDate": now,
        "yesterdayDate": now - timedelta(days=1),
        **{f'eq $lastRole "{role}"': messages[-1]["role"] == role for role in _ROLES},
        MESSAGES.name: [_message_scope(messages, index) for index in range(len(messages))],
        TOOLS.name: [_tool_scope(tool) for tool in chat.tools],
    }


MESSAGES = Level(
    "messages",
    "{{- range $index, $message := $messages }}\n  BODY\n{{- end }}",
    {
        # Ollama would take the text around a bare `.Thinking` for the model's tags.
        "$thinking": "{{- $thinking := $message.Thinking }}",
        "$content": "{{- $content := .Content }}",
        "$previous": """{{- $previous := "" }}
{{- range slice $messages 0 $index }}{{ $previous = .Role }}{{ end }}""",
        "$followsCalls": """{{- $followsCalls := false }}
{{- range slice $messages 0 $index }}{{ $followsCalls = .ToolCalls }}{{ end }}""",
        "$next": """{{- $next := "" }}
{{- range slice (slice $messages $index) 1 }}{{ $next = .Role }}{{ break }}{{ end }}""",
    },
    (
        *(f'eq .Role "{role}"' for role in _ROLES),
        *(".ToolCalls", "$content", "$thinking"),
        *("$next", "eq $index $firstUser", "eq $index $lastUser", "gt $index $lastUser", "$index"),
        *(f'eq $previous "{role}"' for role in _ROLES),
        *(f'eq $next "{role}"' for role in _ROLES),
        *_SETTINGS,
        *("eq $index $lastAnswer", "$followsCalls", ".ToolName", ".ToolCallID"),
    ),
)


def _message_scope(messages: Sequence[Json], index: int) -> Scope:
    message = messages[index]
    previous = messages[index - 1] if index else {}
    following = messages[index + 1] if index + 1 < len(messages) else {}
    users = [n for n, other in enumerate(messages) if other["role"] == "user"] or [-1]
    answers = [n for n, other in enumerate(messages) if other["role"] == "assistant"] or [-1]
    return {
        **{f'eq .Role "{role}"': message["role"] == role for role in _ROLES},
        **{f'eq $previous "{role}"': previous.get("role") == role for role in _ROLES},
        **{f'eq $next "{role}"': following.get("role") == role for role in _ROLES},
        "$next": following.get("role"),
        "$index": index,
        "eq $index $firstUser": index == users[0],
        "eq $index $lastUser": index == users[-1],
        "gt $index $lastUser": index > users[-1],
        "eq $index $lastAnswer": index == answers[-1],
        "$followsCalls": previous.get("tool_calls"),
        "$content": message["content"],
        "json $content": message["content"],
        "$thinking": message.get("reasoning_content", ""),
        ".ToolName": message.get("name", ""),
        ".ToolCallID": message.get("tool_call_id", ""),
        ".ToolCalls": message.get("tool_calls"),
        CALLS.name: [_call_scope(call) for call in message.get("tool_calls", ())],
    }


_SPLIT_REASONING = """{{- $content := .Content }}
{{- if and (eq .Role "assistant") (eq (printf AS_OPENING .Content) OPENING) }}
  {{- range $at := len .Content }}
    {{- $rest := slice $message.Content $at }}
    {{- if eq (printf AS_CLOSING $rest) CLOSING }}
      {{- $thinking = slice $message.Content (len OPENING) $at }}
      {{- $content = slice $rest (len CLOSING) }}TRIM
      {{- break }}
    {{- end }}
  {{- end }}
{{- end }}"""
_TRIM_ANSWER = r"""
      {{- range len $content }}
        {{- if eq (slice $content 0 1) "\n" }}{{ $content = slice $content 1 }}
        {{- else }}{{ break }}{{ end }}
      {{- end }}"""


def splitting_reasoning(opening: str, closing: str, trims: bool) -> Level:
    """The messages, for a template that takes apart an answer that has its reasoning in it."""
    declaration = fill(
        _SPLIT_REASONING,
        OPENING=quote(opening),
        CLOSING=quote(closing),
        AS_OPENING=quote(f"%.{len(opening)}s"),
        AS_CLOSING=quote(f"%.{len(closing)}s"),
        TRIM=_TRIM_ANSWER if trims else "",
    )
    return replace(MESSAGES, variables={**MESSAGES.variables, "$content": declaration})


# Ollama sorts an object's keys. The list of required ones keeps its order, so they lead.
_IN_ORDER = """{{- range $wanted := $required }}{{ range $key, $value := OBJECT }}
  {{- if ne $key $wanted }}{{ continue }}{{ end }}
  BODY
{{- end }}{{ end }}
{{- range $key, $value := OBJECT }}
  {{- $isRequired := false }}
  {{- range $required }}{{ if eq . $key }}{{ $isRequired = true }}{{ end }}{{ end }}
  {{- if $isRequired }}{{ continue }}{{ end }}
  BODY
{{- end }}"""

# Ollama forgets the order of a schema's keys too. These have the one that transformers writes.
_ADD_PROPERTY = r"""{{- $schema := json $value }}
  {{- if and $value.Enum $value.Description (not $value.Items) $value.Type }}
    {{- $schema = printf `{"type":%s,"enum":%s,"description":%s}` (json $value.Type)
      (json $value.Enum) (json $value.Description) }}
  {{- end }}
  {{- $properties = print $properties (and $properties ",") (json $key) ":" $schema }}"""
_PROPERTIES = "$tool.Function.Parameters.Properties"

TOOLS = Level(
    "tools",
    "{{- range $tool := $.Tools }}\n  BODY\n{{- end }}",
    {
        "$required": "{{- $required := .Function.Parameters.Required }}",
        "$properties": '{{- $properties := "" }}\n'
        + fill(_IN_ORDER, OBJECT=_PROPERTIES, BODY=_ADD_PROPERTY),
        "$parameters": """{{- $parameters := "" }}
{{- with .Function.Parameters }}
  {{- if .Defs }}{{ $parameters = printf `"$defs":%s,` (json .Defs) }}{{ end }}
  {{- $parameters = printf `%s"type":%s,"properties":{%s}` $parameters
    (json (or .Type "object")) $properties }}
  {{- if ne (json $required) "null" }}
    {{- $parameters = printf `%s,"required":%s` $parameters (json $required) }}
  {{- end }}
  {{- $parameters = printf "{%s}" $parameters }}
{{- end }}""",
        "$function": """{{- $function := print `{"name":` (json .Function.Name) }}
{{- with .Function.Description }}{{ $function = print $function `,"description":` (json .) }}
{{- end }}
{{- if or .Function.Parameters.Type $properties }}
  {{- $function = print $function `,"parameters":` $parameters }}
{{- end }}
{{- $function = print $function "}" }}""",
        "$whole": '{{- $whole := printf `{"type":"function","function":%s}` $function }}',
    },
    (_PROPERTIES, "$required"),
)


def _tool_scope(tool: Json) -> Scope:
    function = tool["function"]
    properties = function["parameters"]["properties"]
    return {
        "$whole": tool,
        "$function": function,
        "$parameters": function["parameters"],
        'printf "{%s}" $properties': properties,
        _PROPERTIES: properties,
        "$required": function["parameters"].get("required"),
        "json $required": function["parameters"].get("required"),
        ".Function.Name": function["name"],
        ".Function.Description": function["description"],
        "json .Function.Description": function["description"],
        PARAMETERS.name: [_parameter_scope(*entry) for entry in properties.items()],
    }


PARAMETERS = Level(
    "parameters",
    fill(_IN_ORDER, OBJECT=_PROPERTIES),
    {},
    ("$value.Description", "$value.Enum", "$value.Items"),
)


def _parameter_scope(name: str, schema: Json) -> Scope:
    return {
        "$key": name,
        "$value.Type": schema["type"],
        "$value.Description": schema.get("description", ""),
        "$value.Enum": schema.get("enum"),
        "json $value.Enum": schema.get("enum"),
        "$value.Items": schema.get("items"),
        "json $value.Items": schema.get("items"),
    }


_ARGUMENTS = "$call.Function.Arguments"
_ADD_ARGUMENT = '{{- $members = print $members (and $members ",") (json $key) ":" (json $value) }}'

CALLS = Level(
    "calls",
    "{{- range $call := $message.ToolCalls }}\n  BODY\n{{- end }}",
    {
        "$required": """{{- $required := slice $messages 0 0 }}
{{- range $.Tools }}
  {{- if eq .Function.Name $call.Function.Name }}
    {{- $required = .Function.Parameters.Required }}
  {{- end }}
{{- end }}""",
        "$members": '{{- $members := "" }}\n'
        + fill(_IN_ORDER, OBJECT=_ARGUMENTS, BODY=_ADD_ARGUMENT),
        "$arguments": '{{- $arguments := printf "{%s}" $members }}',
    },
    (_ARGUMENTS, "$call.ID"),
)


def _call_scope(call: Json) -> Scope:
    arguments = call["function"]["arguments"]
    return {
        "$call.ID": call.get("id", ""),
        "$call.Function.Name": call["function"]["name"],
        _ARGUMENTS: arguments,
        "$arguments": arguments,
        ARGUMENTS.name: [_argument_scope(*entry) for entry in arguments.items()],
    }


_IS_TEXT = 'eq (printf "%T" $value) "string"'

ARGUMENTS = Level(
    "arguments",
    fill(_IN_ORDER, OBJECT=_ARGUMENTS),
    {},
    (_IS_TEXT, *(f'eq (json $value) "{literal}"' for literal in _LITERALS)),
)


def _argument_scope(name: str, value: Any) -> Scope:
    return {
        "$key": name,
        "$value": value if isinstance(value, str) else "",
        "json $value": value,
        _IS_TEXT: isinstance(value, str),
        **{f'eq (json $value) "{literal}"': json.dumps(value) == literal for literal in _LITERALS},
    }
