"""What a checkpoint should give in any runtime: transformers' tokens, and its weights' logits."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from jinja2 import TemplateError
from torch import Tensor

from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._engine.network import Network
from bitlathe._engine.world import Machine, World
from bitlathe._jobs import probes
from bitlathe._model.tokenizer import load_tokenizer
from bitlathe._plan.memory import default_memory
from bitlathe.contracts import Chat
from bitlathe.errors import ModelError

_ADDED_TOKENS = 4


class Reference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self.tokenizer = load_tokenizer(checkpoint.files)

    @property
    def end_tokens(self) -> list[int]:
        own = self.tokenizer.eos_token_id
        return sorted(self._checkpoint.files.end_tokens() | (set() if own is None else {own}))

    def tokenize(self, text: str, add_special_tokens: bool = True) -> list[int]:
        tokens = self.tokenizer(text, add_special_tokens=add_special_tokens).input_ids
        # An end token that another tool's checkpoint appends is for training: prompts stay open.
        is_closed = add_special_tokens and tokens[-1] == self.tokenizer.eos_token_id
        return tokens[:-1] if is_closed else tokens

    def awkward_texts(self) -> list[str]:
        """With one that holds the last of the plain tokens that were added to the vocabulary."""
        size = self._checkpoint.model.text_config.vocab_size
        added = [own for token, own in self.tokenizer.added_tokens_decoder.items() if token < size]
        words = [own.content for own in added if not own.special][-_ADDED_TOKENS:]
        return [*probes.AWKWARD_TEXTS, *([f"x{'y'.join(words)}z"] if words else [])]

    def plain_prompts(self) -> list[str]:
        longest = self._checkpoint.model.longest_sequence
        return [text for text in probes.PLAIN_PROMPTS if len(self.tokenize(text)) < longest]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def prompt(self, chat: Chat) -> list[int] | None:
        """None if the model has no template, or its template refuses this chat."""
        if not self.tokenizer.chat_template:
            return None
        thinking = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
        # A multimodal template may read only lists of parts, and drop a plain string.
        in_parts = [
            {**m, "content": [{"type": "text", "text": m["content"]}]} for m in chat.messages
        ]
        for messages in (list(chat.messages), in_parts):
            with suppress(TemplateError, TypeError):
                text = self.tokenizer.apply_chat_template(
                    messages,
                    tools=list(chat.tools) or None,
                    tokenize=False,
                    add_generation_prompt=True,
                    **thinking,
                )
                asked = next(m["content"] for m in chat.messages if m["role"] == "user")
                # A template for plain strings would print the list itself.
                if asked in text and "'type': 'text'" not in text:
                    return self.tokenize(text, add_special_tokens=False)
        return None

    @property
    def takes_tools(self) -> bool:
        return probes.TOOL_NAME in self.decode(self.prompt(probes.TOOL_QUESTION) or [])

    def chats(self) -> dict[str, Chat]:
        """Those of the probes that its template has a place for."""
        chats = dict(probes.CHATS)
        if self.takes_tools:
            chats |= probes.TOOL_CHATS
        thinking_on, thinking_off = map(self.prompt, probes.THINKING_CHATS.values())
        if thinking_on != thinking_off:
            chats |= probes.THINKING_CHATS
        return {name: chat for name, chat in chats.items() if self.prompt(chat)}

    def without_thinking(self, chat: Chat) -> Chat:
        """Where the template has that switch, so that a short answer is not spent on reasoning."""
        return replace(chat, thinking=False) if "thinking off" in self.chats() else chat

    @torch.no_grad()
    def logits(self, sequences: Sequence[Sequence[int]], last: int = 1) -> list[Tensor]:
        """[last, vocabulary] for each. One block is loaded at a time, so any size of model does."""
        last_token = max(map(max, sequences))
        if last_token >= self._checkpoint.model.text_config.vocab_size:
            raise ModelError(f"the model has no embedding for token {last_token}")
        batches = [{"input_ids": torch.tensor([tokens])} for tokens in sequences]
        with tempfile.TemporaryDirectory() as folder:
            machine = Machine(World(torch.device("cpu")), default_memory(), Path(folder))
            with Network(self._checkpoint.model, batches, machine) as network:
                outputs = network.forward(None, self._checkpoint.rounding)
                return [logits[0, -last:].clone() for logits in outputs]
