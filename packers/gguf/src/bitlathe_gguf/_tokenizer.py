"""A transformers tokenizer in llama.cpp's terms. One that it would run differently is refused."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
from transformers import AutoTokenizer

from bitlathe.errors import ModelError
from bitlathe_gguf._end_tokens import assign_roles

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_CASED_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
)
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CASED_WORDS_WITH_ENDINGS = _CASED_WORDS.replace("|", f"{_ENDING}|")
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp refuses a file without merges. This one never applies: no byte is spelt so.
_IDLE_MERGE = "\N{SNOWMAN} \N{SNOWMAN}"
_PHI3 = re.compile("(phi)-?3", re.IGNORECASE)
# Without these, a file of that name fails to load.
_PHI3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
# llama.cpp has its ways of splitting text built in, and knows them by name.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "llama-bpe",
    (_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,): "qwen2",
    (_CASED_WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "tekken",
    (_CASED_WORDS_WITH_ENDINGS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "gpt-4o",
}


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        self.remarks: list[str] = []
        """How llama.cpp reads text unlike transformers."""
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self._layout = json.loads(self._tokenizer.backend_tokenizer.to_str())
        except Exception as error:
            raise ModelError(
                f"GGUF needs the model's tokenizer, which fails to load: {error}"
            ) from error
        model = self._layout["model"]
        self._is_sentencepiece = bool(model.get("byte_fallback"))
        self._splitter = SPLITTERS.get(steps := tuple(_steps(self._layout["pre_tokenizer"])))
        if self._splitter == "llama-bpe" and not model.get("ignore_merges"):
            self._splitter = "dbrx"  # which splits alike, but never takes a whole word unmerged
        normalizer = self._layout["normalizer"] or {}
        changes = {step["type"] for step in normalizer.get("normalizers", [normalizer]) if step}
        if self._is_sentencepiece:
            # Gemma's splits at spaces, after it has replaced them all.
            idle = {" "} if "Replace" in changes else set()
            is_known = changes <= {"Prepend", "Replace"} and set(steps) <= {"Metaspace", *idle}
        else:
            is_known = changes <= {"NFC"} and self._splitter is not None
        if model["type"] != "BPE" or not is_known:
            raise ModelError(
                "llama.cpp is not known to split text as this model's tokenizer does. "
                "Use another --format."
            )
        if len(self._tokenizer) > size:
            raise ModelError(f"The tokenizer has more tokens than the model's {size} embeddings.")
        self._by_id = {number: token for token, number in self._tokenizer.get_vocab().items()}
        self._tokens = [self._by_id.get(number, f"[PAD{number}]") for number in range(size)]
        eos = self._tokenizer.eos_token_id
        self.end_tokens = assign_roles(folder, eos, dict(enumerate(self._tokens)))
        self.end_texts = [self._tokens[number] for number in self.end_tokens.by_role.values()]

    @cached_property
    def stored_bytes(self) -> int:
        """At least what `describe` adds to a file. A string has its length in front, in 8 bytes."""
        texts = list(self._tokens)
        if not self._is_sentencepiece:
            texts += map(" ".join, self._merges())
        numbers = 4 * len(self._tokens) * (1 + self._is_sentencepiece)
        template = 2 * len(json.dumps(self._tokenizer.chat_template))
        return sum(8 + len(text.encode()) for text in texts) + numbers + template

    def model_name(self, source: str) -> str:
        """llama.cpp drops the spaces after special tokens if a model's name says Phi-3."""
        strips = any(token["rstrip"] for token in self._layout["added_tokens"])
        if strips and set(self._tokens) >= _PHI3_TOKENS:
            return source if _PHI3.search(source) else f"{source} (Phi-3)"
        return _PHI3.sub(r"\1 3", source)

    def _merges(self) -> list[list[str]]:
        return [m.split(" ") if isinstance(m, str) else m for m in self._layout["model"]["merges"]]

    def describe(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, tokens = self._tokenizer, self._tokens
        writer.add_token_list(tokens)
        writer.add_token_types(self._types())
        merges = self._merges()
        if self._is_sentencepiece:
            # It joins the pair with the highest score first, so scores follow the merges' order.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("\u2581"))
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._splitter)
            writer.add_token_merges([" ".join(pair) for pair in merges] or [_IDLE_MERGE])
        for role in ("bos", "unk", "pad"):
            if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
                getattr(writer, f"add_{role}_token_id")(number)
        for role, number in self.end_tokens.by_role.items():
            getattr(writer, f"add_{role}_token_id")(number)
        ids = tokenizer("a").input_ids
        writer.add_add_bos_token(ids[0] == tokenizer.bos_token_id)
        writer.add_add_eos_token(ids[-1] == tokenizer.eos_token_id)
        if isinstance(template := tokenizer.chat_template, dict):
            writer.add_chat_template([{"name": k, "template": v} for k, v in template.items()])
        elif template:
            writer.add_chat_template(template)

    def _types(self) -> list[int]:
        kinds, types = gguf.TokenType, []
        added = {token["id"]: token["special"] for token in self._layout["added_tokens"]}
        for number, token in enumerate(self._tokens):
            if number not in self._by_id:
                types.append(kinds.UNUSED)
            elif self._is_sentencepiece and token == self._layout["model"]["unk_token"]:
                types.append(kinds.UNKNOWN)
            elif number in added:
                types.append(kinds.CONTROL if added[number] else kinds.USER_DEFINED)
            elif self._is_sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", token):
                types.append(kinds.BYTE)
            else:
                types.append(kinds.NORMAL)
        return types


def _steps(splitter: dict[str, Any] | None) -> Iterator[str]:
    """The steps that split text, each as its regex or else its type."""
    for step in splitter.get("pretokenizers", [splitter]) if splitter else []:
        if step.get("add_prefix_space") or step.get("individual_digits") is False:
            yield "unlike any of llama.cpp's"
        elif step["type"] == "Split":
            yield step["pattern"].get("Regex") or step["pattern"]["String"]
        elif step.get("use_regex", True):
            yield step["type"]
