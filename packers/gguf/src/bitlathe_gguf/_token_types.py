"""Each token's text and type in the file, so that llama.cpp finds and prints it as it should.

llama.cpp looks for CONTROL and USER_DEFINED tokens in the raw text, and prints the latter
letter for letter. It reaches NORMAL ones by merging, and decodes them. It hides CONTROL ones.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
"""SentencePiece's spelling of a space."""
_BYTE_LEVEL_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"
# Clients find thoughts and tool calls by these tags, even if a fine-tune calls them special.
TAG = re.compile("think|thought|reason|answer|tool|function", re.IGNORECASE)


@dataclass(frozen=True)
class Token:
    text: str
    type: TokenType


class TokenTable:
    def __init__(
        self,
        layout: Mapping[str, Any],
        texts: Mapping[int, str],
        merged: Collection[str],
        hidden: Collection[int],
        templates: str,
    ) -> None:
        """`layout` is a tokenizer.json, `merged` what its merges make, `hidden` never printed."""
        self._texts, self._merged, self._hidden = texts, merged, hidden
        self._templates = templates
        self._taken = set(texts.values())
        self._added = {token["id"]: token for token in layout["added_tokens"]}
        self._model = layout["model"]
        self._is_sentencepiece = bool(self._model.get("byte_fallback"))
        self._normalizes = layout["normalizer"] is not None

    def token(self, number: int) -> Token:
        if (text := self._texts.get(number)) is None:
            return Token(f"[PAD{number}]", TokenType.UNUSED)
        if self._is_sentencepiece and text == self._model["unk_token"]:
            return Token(text, TokenType.UNKNOWN)
        if self._is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text):
            return Token(text, TokenType.BYTE)
        if (added := self._added.get(number)) is None:
            return Token(text, TokenType.NORMAL)
        if number in self._hidden or (added["special"] and not self._is_tag(text)):
            return Token(text, TokenType.CONTROL)
        if self._is_sentencepiece:
            return self._added_piece(text, added["normalized"])
        # One that is also made of bytes, such as "é" for 0xE9, must be printed as those.
        is_bytes = text in self._merged or (len(text) == 1 and text in self._model["vocab"])
        if _BYTE_LEVEL_SPACE in text or (is_bytes and not text.isascii()):
            return Token(text, TokenType.NORMAL)
        return Token(text, TokenType.USER_DEFINED)

    def _is_tag(self, text: str) -> bool:
        name = text.strip("</>")
        return bool(TAG.search(text)) or {f"<{name}>", f"</{name}>"} <= self._taken

    def _added_piece(self, text: str, is_normalized: bool) -> Token:
        """An added token of SentencePiece's, in which a space mark stands for a space."""
        is_written_so = text.strip(SPACE_MARK) and text in self._templates
        if SPACE_MARK not in text or is_written_so:
            return Token(text, TokenType.USER_DEFINED)
        spaced = text.replace(SPACE_MARK, " ")
        if spaced in self._taken:
            return Token(text, TokenType.NORMAL)
        if is_normalized and self._normalizes:  # transformers finds it where the text has spaces
            return Token(spaced, TokenType.USER_DEFINED)
        # Otherwise only a merge leads to it. Spelt with spaces, llama.cpp cannot make one up.
        return Token(text if text in self._merged else spaced, TokenType.NORMAL)
