"""Tokens at which llama.cpp and Ollama stop because of their text, though the model goes on."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from bitlathe_gguf._ollama import probes
from bitlathe_gguf._ollama.jinja import ChatTemplate

# Of all that it knows by text, these may mean something else than an end in another model.
_AMBIGUOUS = ("<|end|>", "<|call|>", "<|calls|>", "<|return|>", "<|flush|>", "<|tool_response>")


@dataclass(frozen=True)
class FalseEnds:
    refusal: str | None
    remarks: tuple[str, ...]


def find_false_ends(
    template: ChatTemplate, vocabulary: Collection[str], end_texts: Sequence[str]
) -> FalseEnds:
    suspects = [text for text in _AMBIGUOUS if text in vocabulary and text not in end_texts]
    for text in suspects:
        if any(_goes_on_after(text, answer, end_texts) for answer in _answers(template)):
            refusal = (
                f"it stops at {text} in any model, and this one writes that in the middle of its "
                "answers; rename it in the tokenizer and the template, or use another --format"
            )
            return FalseEnds(refusal, ())
    remarks = (f"it also stops at {text}, which is no end token of this model" for text in suspects)
    return FalseEnds(None, tuple(remarks))


def _answers(template: ChatTemplate) -> list[str]:
    """What the model writes for an answer with reasoning, and for one with a tool call."""
    answers = []
    for shape, has_tools in (("ur", False), ("ud", True)):
        prompt = template.prompt(probes.chat("u", tools=has_tools)) or ""
        transcript = template.transcript(probes.chat(shape, tools=has_tools)) or ""
        shared = zip(prompt, transcript, strict=False)
        start = next((n for n, (one, other) in enumerate(shared) if one != other), len(prompt))
        answers.append(transcript[start:])
    return answers


def _goes_on_after(text: str, answer: str, end_texts: Sequence[str]) -> bool:
    for end in end_texts:
        answer = answer.partition(end)[0]
    return bool(answer.partition(text)[2].strip())
