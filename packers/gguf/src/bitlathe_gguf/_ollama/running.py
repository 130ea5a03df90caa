"""The folder in a server of Ollama's that knows nothing of the user's own."""

import itertools
import json
import math
import os
import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from bitlathe.contracts import Answer, Chat, RunningModel, read_tokenizer
from bitlathe.errors import ModelError
from bitlathe_gguf import MODELFILE
from bitlathe_gguf._ollama.translation import PASS_THROUGH
from bitlathe_gguf._server import HOST, Server, find_program, free_port, serving

_HOW_TO_INSTALL = (
    "install Ollama from https://ollama.com/download, or with `conda install -c conda-forge ollama`"
)
# Enough for any check. A model's whole context can take more memory than its weights.
_CONTEXT = 4096
_LIKELIEST = 20  # the most that it tells


@contextmanager
def start(folder: Path) -> Iterator[RunningModel]:
    with serve() as ollama:
        yield ollama.create(folder)


@contextmanager
def serve() -> Iterator["Ollama"]:
    program, port = find_program("ollama", _HOW_TO_INSTALL), free_port()
    with tempfile.TemporaryDirectory(prefix="bitlathe-ollama-") as home:
        own = {
            "HOME": home,
            "USERPROFILE": home,
            "OLLAMA_MODELS": str(Path(home, "models")),
            "OLLAMA_HOST": f"{HOST}:{port}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_CONTEXT_LENGTH": str(_CONTEXT),
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        env = {**os.environ, **own}
        with serving([program, "serve"], port, "/api/version", env) as server:
            yield Ollama(program, env, server)


@dataclass(frozen=True)
class Ollama:
    program: str
    env: Mapping[str, str]
    server: Server
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def create(self, folder: Path) -> "OllamaModel":
        """Create the model from its Modelfile, as its users do, and load it."""
        modelfile, name = folder.resolve() / MODELFILE, f"model-{next(self._numbers)}"
        _require_own_weights(modelfile)
        done = subprocess.run(
            [self.program, "create", name, "-f", modelfile],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env=self.env,
        )
        if done.returncode:
            reason = done.stderr.rpartition("Error:")[2].strip()
            raise ModelError(f"`ollama create` fails: {reason}")
        model = OllamaModel(self.server, name, folder)
        model.ask("/api/generate")  # without a prompt, this only loads it
        return model


def _require_own_weights(modelfile: Path) -> None:
    """Ollama would take any other FROM for a name, and download that model."""
    if not modelfile.exists():
        raise ModelError(f"{modelfile} is missing: restore it, or write the folder again.")
    text = modelfile.read_text(encoding="utf-8-sig", errors="replace")
    for source in re.findall(r"(?im)^[ \t]*FROM[ \t]+(.*\S)", text):
        if not (modelfile.parent / source.strip('"')).is_file():
            raise ModelError(f"{modelfile} is FROM {source}, which is no file: name the .gguf.")


class OllamaModel(RunningModel):
    # It rounds activations to 8 bits, which moves a real model's logits by 7% in Q4_K_M.
    logit_tolerance = 0.15

    def __init__(self, server: Server, name: str, folder: Path) -> None:
        self._server, self._name, self._folder = server, name, folder
        # The errors add up over the blocks, so a shallow model is held to less.
        depth = self._metadata[f"{self._metadata['general.architecture']}.block_count"]
        self.logit_tolerance = min(0.03 * math.sqrt(depth), self.logit_tolerance)

    def ask(self, route: str, options: Mapping[str, Any] | None = None, **request: Any) -> Any:
        greedy = {"temperature": 0, "repeat_penalty": 1, "num_thread": torch.get_num_threads()}
        settings = {"model": self._name, "stream": False, "options": {**greedy, **(options or {})}}
        return self._server.ask(route, settings | request)

    def tokenize(self, text: str) -> list[int]:
        # `context` has the tokens of the prompt and the answer, so the answer is made empty.
        options = {"stop": ["1"], "num_predict": 4}
        reply = self._generate(text, options, template=PASS_THROUGH, format={"const": 1})
        tokens = reply.get("context", [])
        # It leaves out those that Ollama adds, which only the count shows.
        added = reply["prompt_eval_count"] - len(tokens)
        if added and self._metadata.get("tokenizer.ggml.add_eos_token"):
            tokens, added = [*tokens, self._metadata["tokenizer.ggml.eos_token_id"]], added - 1
        return [self._metadata.get("tokenizer.ggml.bos_token_id")] * added + tokens

    def decode(self, tokens: Sequence[int]) -> str:
        context = list(tokens)
        reply = self._generate(".", context=context, template=PASS_THROUGH, _debug_render_only=True)
        return _rendered(reply).removesuffix(".")

    def render(self, chat: Chat) -> str:
        """The prompt as text, without the BOS token that Ollama may add."""
        return _rendered(self.ask("/api/chat", **_request(chat), _debug_render_only=True))

    def prompt(self, chat: Chat) -> list[int]:
        return self.tokenize(self.render(chat))

    def predict(self, text: str) -> Mapping[int, float]:
        # It reports nothing for a token that is half a character, so the format picks another.
        # The probabilities are those before sampling.
        request = {"raw": True, "logprobs": True, "top_logprobs": _LIKELIEST}
        reply = self._generate(text, {"num_predict": 1}, format={"const": 1}, **request)
        if "logprobs" not in reply:
            raise NotImplementedError  # in an old version
        likeliest = reply["logprobs"][0]["top_logprobs"]
        known = [entry for entry in likeliest if entry["token"] in self._tokens_by_text]
        if len(known) < 2:
            raise NotImplementedError
        return {self._tokens_by_text[entry["token"]]: entry["logprob"] for entry in known}

    def stops_at(self, token: int) -> bool:
        roles = ("eos", "eot", "eom")
        if token in (self._metadata.get(f"tokenizer.ggml.{role}_token_id") for role in roles):
            return True
        # No request can force a token. Stop words are matched on text, which a format can force.
        spelled = self.decode([token])
        options = {"num_predict": len(json.dumps(spelled)) + 4}
        reply = self._generate("a", options, raw=True, format={"const": spelled})
        return reply.get("done_reason") == "stop" and reply["response"] == '"'

    def answer(self, chat: Chat, max_tokens: int) -> Answer:
        reply = self.ask("/api/chat", {"num_predict": max_tokens}, **_request(chat))
        message = reply["message"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        # It gives no reason when it cuts off a model that repeats one token.
        return Answer(message["content"], reply.get("done_reason") == "stop", calls)

    def _generate(self, prompt: str, options: Mapping[str, Any] | None = None, **more: Any) -> Any:
        return self.ask("/api/generate", options, prompt=prompt, think=False, **more)

    @cached_property
    def _metadata(self) -> Any:
        return self._server.ask("/api/show", {"model": self._name})["model_info"]

    @cached_property
    def _tokens_by_text(self) -> dict[str, int]:
        """Ollama names the likeliest tokens by their text, which a few of them share."""
        tokenizer = read_tokenizer(self._folder)
        decoder = tokenizer.backend_tokenizer
        # Another token goes first, since a decoder may drop a space at the start.
        first = decoder.encode("a", add_special_tokens=False).ids
        sequences = [[*first, token] for token in range(len(tokenizer))]
        start = len(decoder.decode(first))
        texts = [text[start:] for text in decoder.decode_batch(sequences, False)]
        counts = Counter(texts)
        return {text: token for token, text in enumerate(texts) if counts[text] == 1}


def _rendered(reply: Mapping[str, Any]) -> str:
    if "_debug_info" not in reply:
        raise NotImplementedError  # in an old version
    return reply["_debug_info"]["rendered_template"]


def _request(chat: Chat) -> dict[str, Any]:
    names = {"reasoning_content": "thinking", "name": "tool_name"}
    messages = [
        {names.get(key, key): value for key, value in message.items()} for message in chat.messages
    ]
    tools = list(chat.tools)
    return {"messages": messages, "tools": tools, "think": chat.thinking, "truncate": False}
