"""The file in llama.cpp's own server."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bitlathe.contracts import Answer, Chat, RunningModel
from bitlathe.errors import ModelError
from bitlathe_gguf._server import HOST, Server, find_program, free_port, serving

_HOW_TO_INSTALL = (
    "install llama.cpp with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"
)
# Enough for any check. A model's whole context can take more memory than its weights.
_CONTEXT = 2048
_LIKELIEST = 1000
_OVERWHELMING_BIAS = 1e6
_GREEDY = {"temperature": 0, "repeat_penalty": 1, "cache_prompt": False}


@contextmanager
def start(path: Path) -> Iterator[RunningModel]:
    program, port = find_program("llama-server", _HOW_TO_INSTALL), free_port()
    command = [program, "--model", str(path), "--jinja", "--host", HOST, "--port", str(port)]
    command += ["--ctx-size", str(_CONTEXT), "--parallel", "1", "--no-warmup"]
    with serving(command, port, "/health") as server:
        yield LlamaServer(server)


class LlamaServer(RunningModel):
    logit_tolerance = 0.1

    def __init__(self, server: Server) -> None:
        self._server = server

    def tokenize(self, text: str) -> list[int]:
        return self._server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._server.ask("/detokenize", {"tokens": list(tokens)})["content"]

    def prompt(self, chat: Chat) -> list[int]:
        return self.tokenize(self._server.ask("/apply-template", _request(chat))["prompt"])

    def predict(self, text: str) -> Mapping[int, float]:
        # It reports nothing for a token that is half a character, so the grammar picks another.
        # The probabilities are those before sampling.
        reply = self._complete(text, n_predict=1, n_probs=_LIKELIEST, grammar='root ::= "a"')
        likeliest = reply["completion_probabilities"][0]["top_logprobs"]
        return {entry["id"]: entry["logprob"] for entry in likeliest}

    def stops_at(self, token: int) -> bool:
        reply = self._complete("a", n_predict=2, logit_bias=[[token, _OVERWHELMING_BIAS]])
        return reply["stop_type"] == "eos" and reply["tokens"] == [token]

    def answer(self, chat: Chat, max_tokens: int) -> Answer:
        request = _request(chat) | {"max_tokens": max_tokens, **_GREEDY}
        try:
            (choice,) = self._server.ask("/v1/chat/completions", request)["choices"]
        except ModelError as error:
            # Its parser fails on bytes that are no UTF-8, as an untrained model writes them.
            # Those are the model's own answer, so they are no difference.
            if "Failed to parse" in str(error) and "\N{REPLACEMENT CHARACTER}" in str(error):
                raise NotImplementedError from error
            raise
        message = choice["message"]
        calls = [call["function"] for call in message.get("tool_calls") or []]
        return Answer(message["content"] or "", choice["finish_reason"] != "length", calls)

    def _complete(self, text: str, **options: Any) -> Any:
        request = {"prompt": text, "return_tokens": True, **_GREEDY, **options}
        return self._server.ask("/completion", request)


def _request(chat: Chat) -> dict[str, Any]:
    request: dict[str, Any] = {"messages": [_as_openai(message) for message in chat.messages]}
    if chat.tools:
        request["tools"] = list(chat.tools)
    if chat.thinking is not None:
        request["chat_template_kwargs"] = {"enable_thinking": chat.thinking}
    return request


def _as_openai(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """Clients send a call's arguments as JSON text, where transformers takes a mapping."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"])
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls} if calls else message
