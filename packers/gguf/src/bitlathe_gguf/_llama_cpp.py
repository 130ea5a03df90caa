"""The file in llama.cpp's own server."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bitlathe.contracts import Answer, Chat, RunningModel
from bitlathe.errors import ModelError
from bitlathe_gguf._reading import describe
from bitlathe_gguf._server import HOST, Server, find_program, free_port, serving

_HOW_TO_INSTALL = (
    "install llama.cpp with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"
)
# Enough for any check. A model's whole context can take more memory than its weights.
_CONTEXT = 2048
_LIKELIEST = 1000
_TEMPERATURE = 50
_OVERWHELMING_BIAS = 1e6
_GREEDY = {"temperature": 0, "repeat_penalty": 1, "cache_prompt": False}


@contextmanager
def start(path: Path) -> Iterator[RunningModel]:
    program, port = find_program("llama-server", _HOW_TO_INSTALL), free_port()
    command = [program, "--model", str(path), "--jinja", "--host", HOST, "--port", str(port)]
    command += ["--ctx-size", str(_CONTEXT), "--parallel", "1", "--no-warmup"]
    with serving(command, port, "/health") as server:
        yield LlamaServer(server, describe(path)["num_hidden_layers"])


class LlamaServer(RunningModel):
    def __init__(self, server: Server, depth: int) -> None:
        self._server = server
        # It rounds activations to 8 bits, and the errors add up. Sound files are off by up to 3%
        # with two blocks, and by 4 to 5% with thirty.
        self.logit_tolerance = min(0.03 * math.sqrt(depth), 0.1)

    def tokenize(self, text: str) -> list[int]:
        return self._server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]

    def decode(self, tokens: Sequence[int]) -> str:
        return self._server.ask("/detokenize", {"tokens": list(tokens)})["content"]

    def prompt(self, chat: Chat) -> list[int]:
        return self.tokenize(self._server.ask("/apply-template", _request(chat))["prompt"])

    def predict(self, text: str) -> Mapping[int, float]:
        # It reports nothing if it samples half a character, so a bias makes it sample a letter.
        # The temperature keeps a confident model's other probabilities from rounding to zero.
        letter = self.tokenize("a")[-1]
        reply = self._complete(
            text,
            n_predict=1,
            n_probs=_LIKELIEST,
            post_sampling_probs=True,
            samplers=["top_k", "temperature"],
            top_k=_LIKELIEST,
            temperature=_TEMPERATURE,
            logit_bias=[[letter, 30 * _TEMPERATURE]],
        )
        likeliest = reply["completion_probabilities"][0]["top_probs"]
        probabilities = {entry["id"]: entry["prob"] for entry in likeliest if entry["id"] != letter}
        logits = _TEMPERATURE * torch.tensor(list(probabilities.values())).log()
        return dict(zip(probabilities, logits.log_softmax(-1).tolist(), strict=True))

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
