"""Models' answers to prompts."""

from collections.abc import Sequence
from typing import Any

from bitlathe._checkpoint.load import fill, materialize
from bitlathe._checkpoint.lone_file import LoneFile
from bitlathe._checkpoint.verify import open_to_run
from bitlathe._data.chats import render_chat
from bitlathe._engine.device import choose_device
from bitlathe._jobs.evaluate import open_source
from bitlathe._model.files import Access
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton, quiet_transformers
from bitlathe._model.tokenizer import load_tokenizer
from bitlathe.contracts import Row
from bitlathe.errors import DataError, ModelError

LONGEST_ANSWER = 64


def answer(checkpoint: str, prompt: str, limit: int, device: str | None, access: Access) -> str:
    opened = open_to_run(checkpoint, access)
    _require_answers(opened.model, [prompt])
    tokenizer = load_tokenizer(opened.files)
    return _answers(materialize(opened, choose_device(device)), tokenizer, [prompt], limit)[0]


def compare_answers(
    locations: Sequence[str],
    source: str | None,
    lora: str | None,
    prompts: Sequence[str],
    device: str | None,
    access: Access,
) -> list[list[str]]:
    """The source's answers, then each checkpoint's. One whole model is in memory at a time."""
    chosen, checkpoints = choose_device(device), [open_to_run(own, access) for own in locations]
    first, original = checkpoints[0], open_source(checkpoints, source, lora)
    _require_answers(original, prompts)
    original.files.download(weights=True)
    tokenizer = load_tokenizer(original.files if isinstance(first.files, LoneFile) else first.files)
    whole = fill(build_skeleton(original.files, first.plugins, runnable=True), original, chosen)
    answers = [_answers(whole, tokenizer, prompts)]
    del whole
    return answers + [_answers(materialize(own, chosen), tokenizer, prompts) for own in checkpoints]


def _require_answers(model: Model, prompts: Sequence[str]) -> None:
    if not all(map(str.strip, prompts)):
        raise DataError("The prompt is empty.")
    task = model.layout.task
    if task and not (task.reads_text and model.skeleton.can_generate()):
        raise ModelError(f"{model.files.name} is not a model that answers a text.")


def _answers(
    model: Any, tokenizer: Any, prompts: Sequence[str], limit: int = LONGEST_ANSWER
) -> list[str]:
    answers, is_chat = [], bool(tokenizer.chat_template)
    for prompt in prompts:
        chat = Row(messages=[{"role": "user", "content": prompt}])
        text = render_chat(tokenizer, chat, open_reply=True)[0] if is_chat else prompt
        ids = tokenizer(text, add_special_tokens=not is_chat, return_tensors="pt").input_ids
        with quiet_transformers():
            (output,) = model.generate(ids.to(model.device), max_new_tokens=limit, do_sample=False)
        has_prompt = not model.config.is_encoder_decoder
        reply = tokenizer.decode(output[ids.shape[1] * has_prompt :], skip_special_tokens=True)
        answers.append(prompt + reply if has_prompt and not is_chat else reply.strip())
    return answers
