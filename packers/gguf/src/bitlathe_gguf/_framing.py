"""What llama.cpp puts before a prompt and beside its special tokens.

A file has three switches for that, where a tokenizer and its template have many. So each setting
is tried on a few texts. Chats count first, since a chat model was tuned on them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import product
from typing import Any

from gguf import TokenType

from bitlathe_gguf._token_types import SPACE_MARK, Token

# llama.cpp strips after every special token but these, in a model whose name says Phi-3.
_NEVER_STRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
# Without these, a file of that name fails to load.
_PHI3_TOKENS = {*_NEVER_STRIPPED, "</s>"}
_FOUND_IN_TEXT = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
_IN_A_CHAT = "in a chat"


@dataclass(frozen=True)
class Framing:
    adds_bos: bool
    adds_space: bool
    """At the start of a text, and after every special token."""
    strips: bool
    """The white space after special tokens."""


def choose_framing(
    tokenizer: Any, layout: Mapping[str, Any], tokens: Sequence[Token], chat: str
) -> tuple[Framing, list[str]]:
    """The one that comes closest to transformers, and remarks on what still differs."""
    trial = _Trial(tokenizer, layout, tokens, chat)
    differences = {framing: trial.differences(framing) for framing in trial.framings()}
    best = min(differences, key=lambda framing: [len(d) for d in differences[framing].values()])
    remarks = [f"{where} it {found[0]}" for where, found in differences[best].items() if found]
    # The later probes are plain prompts too, and would only say the same again.
    return best, remarks[: 1 + bool(differences[best][_IN_A_CHAT])]


class _Trial:
    def __init__(
        self, tokenizer: Any, layout: Mapping[str, Any], tokens: Sequence[Token], chat: str
    ) -> None:
        self._tokenizer, self._tokens = tokenizer, tokens
        self._is_sentencepiece = bool(layout["model"].get("byte_fallback"))
        self._special = {t.text: n for n, t in enumerate(tokens) if t.type in _FOUND_IN_TEXT}
        self._added = [t for t in layout["added_tokens"] if t["content"] in self._special]
        one_of_each_kind = {_kind(token): token["content"] for token in self._added}.values()
        beside = [f"a{gap}{text}{gap}b" for text in one_of_each_kind for gap in ("", " ")]
        self._probes = {
            _IN_A_CHAT: [chat] if chat else [],
            "in a plain prompt": ["Hello there"],
            "beside an added token": beside,
            "after a leading space": [" Hello"],
        }

    def framings(self) -> Iterator[Framing]:
        """Those that the file could have. Of equals, the first wins."""
        has_bos = self._expected("a", is_chat=False)[0] == self._tokenizer.bos_token_id
        can_strip = {token.text for token in self._tokens} >= _PHI3_TOKENS
        should_strip = any(token["rstrip"] for token in self._added)
        possible = (has_bos, self._is_sentencepiece, can_strip and should_strip)
        for switches in product(*([True, False] if switch else [False] for switch in possible)):
            yield Framing(*switches)

    def differences(self, framing: Framing) -> dict[str, list[str]]:
        differences: dict[str, list[str]] = {}
        for where, texts in self._probes.items():
            is_chat = where == _IN_A_CHAT
            differences[where] = []
            for text in texts:
                found, expected = self._fed(text, is_chat, framing), self._expected(text, is_chat)
                differences[where] += self._compare(found, expected)
        return differences

    def _expected(self, text: str, is_chat: bool) -> list[int]:
        ids = self._tokenizer(text, add_special_tokens=not is_chat).input_ids
        # An end token that the tokenizer appends is for training: a prompt stays open.
        is_closed = not is_chat and ids[-1] == self._tokenizer.eos_token_id
        return ids[:-1] if is_closed else ids

    def _fed(self, text: str, is_chat: bool, framing: Framing) -> list[int]:
        """The tokens that llama.cpp feeds the model."""
        ids = [self._tokenizer.bos_token_id] if framing.adds_bos else []
        if framing.adds_bos and is_chat:
            text = text.removeprefix(self._tokenizer.bos_token)
        present = sorted((t for t in self._special if t in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, present))})", text) if present else [text]
        strips = False
        for part in parts:
            if part in self._special:
                ids.append(self._special[part])
                strips = framing.strips and part not in _NEVER_STRIPPED
            elif rest := part.lstrip() if strips else part:
                ids += self._merged(" " + rest if framing.adds_space else rest)
        return ids

    def _merged(self, text: str) -> list[int]:
        backend = self._tokenizer.backend_tokenizer
        if self._is_sentencepiece:
            words = [text.replace(" ", SPACE_MARK)]
        else:
            words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
        return [token.id for word in words for token in backend.model.tokenize(word)]

    def _compare(self, found: list[int], expected: list[int]) -> Iterator[str]:
        spell = self._tokenizer.convert_ids_to_tokens
        matcher = SequenceMatcher(None, found, expected, autojunk=False)
        for change, start, end, expected_start, expected_end in matcher.get_opcodes():
            if change != "equal":
                # With the token on either side, which shows where it is.
                ours = spell(found[max(start - 1, 0) : end + 1])
                theirs = spell(expected[max(expected_start - 1, 0) : expected_end + 1])
                yield f"feeds {ours} where transformers feeds {theirs}"


def _kind(token: Mapping[str, Any]) -> tuple[bool, ...]:
    flags = (token[name] for name in ("lstrip", "rstrip", "single_word", "normalized"))
    return (*flags, token["content"] in _NEVER_STRIPPED)
