"""The folder in mlx-lm itself, through the calls that `mlx_lm.generate` makes."""

import importlib
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from bitlathe.contracts import Answer, Chat, RunningModel
from bitlathe.errors import MissingRuntimeError, ModelError

_HOW_TO_INSTALL = "`pip install mlx-lm` on a Mac, or `pip install mlx-lm 'mlx[cpu]'` on Linux"


@contextmanager
def start(folder: Path, trust_remote_code: bool) -> Iterator[RunningModel]:
    try:
        mx, mlx_lm = importlib.import_module("mlx.core"), importlib.import_module("mlx_lm")
    except ImportError as error:
        raise MissingRuntimeError(
            f"mlx-lm cannot be imported ({error}): install it with {_HOW_TO_INSTALL}."
        ) from error
    trust = {"trust_remote_code": trust_remote_code}
    with _reporting("it does not load"):
        model, tokenizer = mlx_lm.load(str(folder), tokenizer_config=trust, **trust)
    yield MlxLm(mx, mlx_lm, model, tokenizer)


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    """mlx-lm has no errors of its own: a folder that it misreads can raise any."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"{failure}: {type(error).__name__}: {reason}") from error


class MlxLm(RunningModel):
    # In bfloat16, right models were off by 1% to 3%.
    logit_tolerance = 0.08

    def __init__(self, mx: Any, mlx_lm: Any, model: Any, tokenizer: Any) -> None:
        self._mx, self._mlx_lm = mx, mlx_lm
        self._model, self._tokenizer = model, tokenizer

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        detokenizer, segments = self._tokenizer.detokenizer, []
        with _reporting("its detokenizer fails"):
            for token in tokens:
                detokenizer.add_token(token)
                segments.append(detokenizer.last_segment)
            detokenizer.finalize()
        return "".join(segments) + detokenizer.last_segment

    def prompt(self, chat: Chat) -> list[int]:
        thinking = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
        with _reporting("its chat template fails"):
            return self._tokenizer.apply_chat_template(
                list(chat.messages),
                tools=list(chat.tools) or None,
                add_generation_prompt=True,
                **thinking,
            )

    def predict(self, text: str) -> Mapping[int, float]:
        (response,) = self._generate(text, max_tokens=1)
        return dict(enumerate(response.logprobs.tolist()))

    def stops_at(self, token: int) -> bool:
        responses = self._generate("a", max_tokens=1, sampler=lambda _: self._mx.array([token]))
        return responses[-1].finish_reason == "stop"

    def answer(self, chat: Chat, max_tokens: int) -> Answer:
        responses = self._generate(self.prompt(chat), max_tokens=max_tokens)
        text = "".join(response.text for response in responses)
        return Answer(text, responses[-1].finish_reason == "stop", self._tool_calls(text, chat))

    def _generate(self, prompt: str | list[int], **options: Any) -> list[Any]:
        with _reporting("it fails to generate"):
            stream = self._mlx_lm.stream_generate(self._model, self._tokenizer, prompt, **options)
            return list(stream)

    def _tool_calls(self, text: str, chat: Chat) -> list[Mapping[str, Any]] | None:
        """By the parser that mlx-lm chose for the template, which is what its server uses."""
        tokenizer = self._tokenizer
        if not tokenizer.has_tool_calling:
            return None
        opening = re.escape(tokenizer.tool_call_start)
        closing = re.escape(tokenizer.tool_call_end) or r"\Z"
        calls = []
        for body in re.findall(f"{opening}(.*?){closing}", text, re.DOTALL):
            with suppress(ValueError):  # the server drops a malformed call too
                parsed = tokenizer.tool_parser(body, list(chat.tools))
                calls += parsed if isinstance(parsed, list) else [parsed]
        return calls
