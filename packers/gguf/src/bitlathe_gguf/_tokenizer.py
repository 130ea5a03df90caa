"""A transformers tokenizer in llama.cpp's terms. One that it would run differently is refused."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf

from bitlathe.contracts import read_tokenizer
from bitlathe.errors import ModelError
from bitlathe_gguf._end_tokens import assign_roles, list_end_tokens
from bitlathe_gguf._false_ends import FalseEnds, find_false_ends
from bitlathe_gguf._framing import choose_framing
from bitlathe_gguf._ollama.jinja import ChatTemplate
from bitlathe_gguf._settings import sampling_defaults
from bitlathe_gguf._stored_templates import find_templates, render
from bitlathe_gguf._token_types import SPACE_MARK, TokenTable

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CASED_WORDS_WITH_ENDINGS = _CASED_WORDS.replace("|", f"{_ENDING}|")
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp knows them by name.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "tekken",
    (_CASED_WORDS_WITH_ENDINGS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "gpt-4o",
}
_NFC = {"type": "NFC"}
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_SENTENCEPIECE_NORMALIZERS = (_NFC, _MARKS_SPACES, {"type": "Prepend", "prepend": SPACE_MARK})
# llama.cpp refuses a file without merges. This one never applies: no byte is spelt so.
_IDLE_MERGE = "\N{SNOWMAN} \N{SNOWMAN}"
_PHI3 = re.compile("(phi)-?3", re.IGNORECASE)
# The file holds only a language model, so no prompt has a token for these.
_MEDIA = re.compile("image|img|vision|video|audio", re.IGNORECASE)
# Ollama's own engine takes its end tokens from here, and knows none by their text.
_ALL_END_TOKENS_KEY = "tokenizer.ggml.eos_token_ids"


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        self.tokenizer, self._layout = _load(folder)
        self._is_sentencepiece = bool(self._layout["model"].get("byte_fallback"))
        self._splitter = _name_splitter(self._layout)
        self._merges = [
            pair.split(" ") if isinstance(pair, str) else pair
            for pair in self._layout["model"]["merges"]
        ]
        self.templates = find_templates(self.tokenizer)
        self._sampling = sampling_defaults(folder)
        template = self.templates.get("default")

        texts = {number: text for text, number in self.tokenizer.get_vocab().items()}
        listed = list_end_tokens(folder, self.tokenizer, template)
        left_out = self._past_the_embeddings(texts, size, listed)
        self._texts = {number: texts.get(number, f"[PAD{number}]") for number in range(size)}
        self.end_tokens = assign_roles(listed, self._texts)
        self.end_texts = [self._texts[number] for number in self.end_tokens.ids]

        merged = {"".join(pair) for pair in self._merges}
        hidden = {*self.end_tokens.ids, self.tokenizer.bos_token_id}
        table = TokenTable(self._layout, texts, merged, hidden, "".join(self.templates.values()))
        self._tokens = [table.token(number) for number in range(size)]

        chat = render(self.tokenizer, template, ["user", "assistant", "user"])
        self.framing, remarks = choose_framing(self.tokenizer, self._layout, self._tokens, chat)
        self.remarks: list[str] = [*remarks, *self._other_remarks(merged, left_out)]
        """How llama.cpp reads text unlike transformers."""

    def _past_the_embeddings(
        self, texts: Mapping[int, str], size: int, ends: list[Any]
    ) -> list[str]:
        """The tokens that have no embedding. They are left out, if the model can do without."""
        past = {number: text for number, text in sorted(texts.items()) if number >= size}
        added = {token["id"] for token in self._layout["added_tokens"]}
        for number, text in past.items():
            is_written = any(text in template for template in self.templates.values())
            is_needed = number not in added or number in [*ends, self.tokenizer.bos_token_id]
            if is_needed or (is_written and not _MEDIA.search(text)):
                raise ModelError(
                    f"The tokenizer has more tokens than the model's {size} embeddings, and "
                    f"prompts or answers need {text!r}, which is number {number}. Use the "
                    "tokenizer that the model was trained with, or the model as it was after "
                    "resize_token_embeddings."
                )
        return list(past.values())

    def _other_remarks(self, merged: set[str], left_out: list[str]) -> Iterator[str]:
        if _NFC in _normalizers(self._layout):
            yield "it does not join a letter and a separate accent, as the tokenizer's NFC does"
        splits_words = any(step.get("split") for step in _pre_tokenizers(self._layout))
        if splits_words and any(SPACE_MARK in text[1:] for text in merged):
            yield "it merges across spaces, where transformers does not"
        if left_out:
            more = f" and {len(left_out) - 1} more" if left_out[1:] else ""
            yield f"it lacks the token {left_out[0]!r}{more}, for which the model has no embedding"

    @cached_property
    def false_ends(self) -> FalseEnds:
        template = ChatTemplate(self.tokenizer, self.templates, added_bos="")
        return find_false_ends(template, set(self._texts.values()), self.end_texts)

    @cached_property
    def stored_bytes(self) -> int:
        """At least what `describe` adds to a file. A string has its length in front, in 8 bytes."""
        texts = [token.text for token in self._tokens]
        if not self._is_sentencepiece:
            texts += map(" ".join, self._merges)
        numbers = 4 * len(self._tokens) * (1 + self._is_sentencepiece)
        template = 2 * len(json.dumps(self.templates))
        return sum(8 + len(text.encode()) for text in texts) + numbers + template

    def model_name(self, source: str) -> str:
        """llama.cpp drops the spaces after special tokens if a model's name says Phi-3."""
        if self.framing.strips:
            return source if _PHI3.search(source) else f"{source} (Phi-3)"
        return _PHI3.sub(r"\1 3", source)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_token_list([token.text for token in self._tokens])
        writer.add_token_types([token.type for token in self._tokens])
        if self._is_sentencepiece:
            writer.add_tokenizer_model("llama")
            writer.add_token_scores(self._scores())
            writer.add_add_space_prefix(self.framing.adds_space)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._splitter)
            writer.add_token_merges([" ".join(pair) for pair in self._merges] or [_IDLE_MERGE])
        for role in ("bos", "unk", "pad"):
            if (number := getattr(self.tokenizer, f"{role}_token_id")) in self._texts:
                getattr(writer, f"add_{role}_token_id")(number)
        for role, number in self.end_tokens.by_role.items():
            getattr(writer, f"add_{role}_token_id")(number)
        writer.add_array(_ALL_END_TOKENS_KEY, self.end_tokens.ids)
        writer.add_add_bos_token(self.framing.adds_bos)
        # A tokenizer that was saved after training may append one. A prompt must stay open.
        writer.add_add_eos_token(False)
        writer.add_chat_template([{"name": k, "template": v} for k, v in self.templates.items()])
        for key, value in self._sampling.items():
            getattr(writer, f"add_sampling_{key}")(value)

    def _scores(self) -> list[float]:
        """llama.cpp joins the pair with the highest score first, so these follow the merges."""
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
        return [-float(ranks.get(token.text, len(self._merges))) for token in self._tokens]


def _load(folder: Path) -> tuple[Any, dict[str, Any]]:
    """The tokenizer, and its layout as in a tokenizer.json."""
    try:
        tokenizer = read_tokenizer(folder)
        return tokenizer, json.loads(tokenizer.backend_tokenizer.to_str())
    except Exception as error:
        raise ModelError(
            f"GGUF needs the model's tokenizer, which fails to load: {error}"
        ) from error


def _name_splitter(layout: Mapping[str, Any]) -> str | None:
    """llama.cpp's name for the way in which text is split. SentencePiece needs none."""
    model, steps = layout["model"], tuple(_steps(layout))
    name = SPLITTERS.get(steps)
    if name == "llama-bpe" and not model.get("ignore_merges"):
        name = "dbrx"  # which splits alike, but never takes a whole word unmerged
    normalizers = _normalizers(layout)
    if model.get("byte_fallback"):
        # Gemma's splits at spaces, after it has replaced them all.
        idle = {" "} if _MARKS_SPACES in normalizers else set()
        is_known = all(step in _SENTENCEPIECE_NORMALIZERS for step in normalizers)
        is_known &= set(steps) <= {"Metaspace", *idle} and _has_every_byte(model["vocab"])
    else:
        is_known = all(step == _NFC for step in normalizers) and name is not None
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model["type"] != "BPE" or has_affixes or not is_known:
        raise ModelError(
            "llama.cpp is not known to split text as this model's tokenizer does. "
            "Use another --format."
        )
    return name


def _has_every_byte(vocab: Mapping[str, int]) -> bool:
    """llama.cpp aborts on a character that it can spell in no way."""
    return all(f"<0x{n:02X}>" in vocab or (n < 128 and chr(n) in vocab) for n in range(256))


def _normalizers(layout: Mapping[str, Any]) -> list[dict[str, Any]]:
    normalizer = layout["normalizer"]
    return normalizer.get("normalizers", [normalizer]) if normalizer else []


def _pre_tokenizers(layout: Mapping[str, Any]) -> list[dict[str, Any]]:
    splitter = layout.get("pre_tokenizer")
    return splitter.get("pretokenizers", [splitter]) if splitter else []


def _steps(layout: Mapping[str, Any]) -> Iterator[str]:
    """The steps that split text, each as its regex or else its type."""
    for step in _pre_tokenizers(layout):
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            yield "unlike any of llama.cpp's"
        elif step["type"] == "Split":
            yield step["pattern"].get("Regex") or step["pattern"]["String"]
        elif step.get("use_regex", True):
            yield step["type"]
