"""Hold a checkpoint in transformers, and answer requests: one line of JSON in, one line out.

It is a script, run in a process of its own, because the formats' libraries patch transformers.
"""

import json
import os
import sys
from typing import Any

import torch
import transformers
from torch import Tensor


class Session:
    def load(
        self, auto_class: str, folder: str, options: dict[str, Any], config_class: str | None
    ) -> dict[str, list[str]]:
        if config_class:
            options["quantization_config"] = getattr(transformers, config_class)()
        loader = getattr(transformers, auto_class)
        self.model, report = loader.from_pretrained(folder, output_loading_info=True, **options)
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=options["trust_remote_code"]
        )
        return {kind: sorted(report[kind]) for kind in ("missing_keys", "unexpected_keys")}

    def tokenize(self, text: str) -> list[int]:
        return self.tokenizer(text).input_ids

    def decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False)

    def prompt(self, messages: list[Any], **options: Any) -> list[int]:
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, **options
        ).input_ids

    def predict(self, text: str) -> list[float]:
        logits = self.model(input_ids=self._as_batch(self.tokenize(text))).logits
        return logits[0, -1].float().log_softmax(-1).tolist()

    def stops_at(self, token: int) -> bool:
        def force(_tokens: Tensor, scores: Tensor) -> Tensor:
            forced = torch.full_like(scores, -torch.inf)
            forced[:, token] = 0
            return forced

        return self._generate(self.tokenize("Hello"), 2, logits_processor=[force]) == [token]

    def answer(self, prompt: list[int], max_tokens: int) -> tuple[str, bool]:
        # One more token shows whether it stops. The last is that one, or else the end token.
        tokens = self._generate(prompt, max_tokens + 1)
        return self.decode(tokens[:-1]), len(tokens) <= max_tokens

    def _generate(self, prompt: list[int], limit: int, **options: Any) -> list[int]:
        batch = self._as_batch(prompt)
        mask = torch.ones_like(batch)
        whole = self.model.generate(
            batch, attention_mask=mask, max_new_tokens=limit, do_sample=False, **options
        )
        return whole[0, len(prompt) :].tolist()

    def _as_batch(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], device=self.model.device)


@torch.no_grad()
def main() -> None:
    # The libraries print to the standard output, so the replies get a copy of it to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    session = Session()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(session, method)(**arguments)}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
