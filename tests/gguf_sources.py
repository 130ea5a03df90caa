"""Tiny models with each kind of tokenizer that GGUF takes."""

import json
import shutil

import pytest
import tiny
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from bitlathe_gguf._tokenizer import SPLITTERS

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-debug"), reason="llama.cpp is not on PATH"
)
TEXT = "The lathe's 1234 spindles turn,\n\n  and TurnAgain: don't stop (é, 日本)/\nat 56.7!"


def trained_tokenizer(splitter):
    if splitter in ("sentencepiece", "gemma"):
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.train_from_iterator(
            [*TEXT[:40].split(), "a     b"],
            trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False),
        )
        learnt = json.loads(backend.to_str())["model"]
        tokens = [*learnt["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
        merges = [tuple(pair) for pair in learnt["merges"]]
        kind = transformers.GemmaTokenizer if splitter == "gemma" else transformers.LlamaTokenizer
        return kind(vocab={t: n for n, t in enumerate(tokens)}, merges=merges)
    steps = next(
        s for s, name in SPLITTERS.items() if name == splitter.replace("dbrx", "llama-bpe")
    )
    backend = Tokenizer(models.BPE(ignore_merges=splitter == "llama-bpe"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    # Trained without splitting, its merges span words, so a wrong split gives other tokens.
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        [TEXT], trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    )
    first = {"ByteLevel": [], "Digits": [pre_tokenizers.Digits(individual_digits=True)]}.get(
        steps[0]
    )
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=first is not None)
    first = [pre_tokenizers.Split(Regex(steps[0]), "isolated")] if first is None else first
    backend.pre_tokenizer, backend.decoder = (
        pre_tokenizers.Sequence([*first, last]),
        decoders.ByteLevel(),
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )


def save(folder, family="llama", splitter="gpt-2", template=None, **changes):
    tiny.build(family, vocab_size=384, **changes).save_pretrained(folder)
    tokenizer = trained_tokenizer(splitter)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder
