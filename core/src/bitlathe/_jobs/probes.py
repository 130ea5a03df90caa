"""The texts and chats on which runtimes most often differ from transformers."""

from typing import Any

from bitlathe.contracts import Chat

AWKWARD_TEXTS = (
    "Hello world",
    " A leading space, and two  between ",
    "def f(x):\n    if x:\n\t\treturn [1, 2]\n\n\n        # done\r\n",
    "It's 3.14159, isn't it? I'LL pay $1,234,567.89 (by 2031-04-05)...",
    "Grüße, señor: ça coûte 5 €. Привет, мир! Ψηφίδες",
    "你好世界。こんにちは。안녕하세요. مرحبا नमस्ते สวัสดี",
    "🙂 👩‍💻 🇳🇴 ∑ ½",
    '{"url": "https://example.com/a_b?c=1&d=%20", "html": "<b>x</b>"}',
)

_LATHE = (
    "A lathe turns a piece of wood or metal against a cutting tool. The turner moves the tool "
    "along the piece, and takes off a little with each pass, until the shape is right. "
)
_TIDES = (
    "Tides rise and fall twice a day, because the Moon pulls harder on the near side of the Earth "
    "than on the far side. They are highest when the Sun and the Moon are in line. "
)
_CODE = (
    "def mean(values):\n    return sum(values) / len(values)\n\n\n"
    "def variance(values):\n    centre = mean(values)\n"
    "    return mean([(value - centre) ** 2 for value in values])\n\n\n"
)
# Most are long and look far back, since wrong positions or windows show only at a distance.
PLAIN_PROMPTS = (
    "The capital of France is",
    f"{_CODE}# {_TIDES}\ndef deviation(values):\n    return math.sqrt(",
    f"{_LATHE}{_TIDES}\n\nQuestion: what does the turner move along the piece?\nAnswer: the",
    f"The key is 7391. {_TIDES}{_LATHE}\n{_CODE}As I said at the start, the key is",
    f"{_TIDES}{_LATHE}Tides rise and fall twice a day, because the Moon pulls",
)

TOOL_NAME = "get_weather"
# Its keys are in the order of transformers' get_json_schema. Some runtimes keep no other.
_TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Get the current weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The name of the city."}},
            "required": ["city"],
        },
    },
}
_CALL = {"type": "function", "function": {"name": TOOL_NAME, "arguments": {"city": "Paris"}}}

_SYSTEM = {"role": "system", "content": "Answer briefly."}
_QUESTION = {"role": "user", "content": "What is the capital of France?"}
_EARLIER = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]
_ROUGH = [
    {"role": "user", "content": 'Two lines:\n\n"a" & <b>\r\nGrüße'},
    {"role": "assistant", "content": "- one\n\n- two"},
]
_WEATHER = {"role": "user", "content": "What is the weather in Paris?"}
_CALLED: list[dict[str, Any]] = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": "18 degrees and sunny"},
]

QUESTION = Chat([_QUESTION])
TOOL_QUESTION = Chat([_WEATHER], [_TOOL])
CHATS = {
    "one turn": QUESTION,
    "a system prompt": Chat([_SYSTEM, _QUESTION]),
    "several turns": Chat([*_EARLIER, _QUESTION]),
    "several turns with a system prompt": Chat([_SYSTEM, *_EARLIER, _QUESTION]),
    "many turns of rough text": Chat([*_ROUGH * 8, _QUESTION]),
}
TOOL_CHATS = {
    "tools": TOOL_QUESTION,
    "tools with a system prompt": Chat([_SYSTEM, _WEATHER], [_TOOL]),
    "a tool's result": Chat([_WEATHER, *_CALLED], [_TOOL]),
}
THINKING_CHATS = {
    "thinking on": Chat([_QUESTION], thinking=True),
    "thinking off": Chat([_QUESTION], thinking=False),
}
