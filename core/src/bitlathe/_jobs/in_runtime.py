"""Run a checkpoint in a real runtime, and compare each step from the prompt to the answer."""

import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from bitlathe import hooks
from bitlathe._checkpoint.lone_file import LoneFile
from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._checkpoint.verify import inspect
from bitlathe._jobs import probes
from bitlathe._jobs.reference import Reference
from bitlathe._model.files import Access, Location
from bitlathe.contracts import Chat, Check, RunningModel, Runtime, Verification
from bitlathe.errors import BitlatheError, MissingRuntimeError, ModelError, RecipeError

Outcome = tuple[bool | None, str]
"""Whether a check passed, and its detail."""
Comparison = Callable[[RunningModel, Reference], Outcome]

_LONGEST_ANSWER = 48
# Runtimes treat the very start of a text in their own ways, so this goes before awkward ones.
_LEAD = "Some words go first:"
# Above this probability, rounding cannot explain a runtime's choice of another token.
_SURE = 0.9


def verify_in_runtime(location: Location, access: Access, name: str) -> Verification:
    checkpoint = Checkpoint(location, access, runnable=True)
    verification = inspect(checkpoint)
    if verification.problems:
        return verification
    checks = list(_checks(checkpoint, _find_runtime(checkpoint, name)))
    differences = [f"{check.name}: {check.detail}" for check in checks if check.passed is False]
    return replace(verification, problems=differences, checks=checks)


def _find_runtime(checkpoint: Checkpoint, name: str) -> Runtime:
    hook, config = hooks.bitlathe_check_runtimes, checkpoint.config
    runtimes = checkpoint.plugins.call(hook, plan=checkpoint.plan, config=config) or []
    for runtime in runtimes:
        if _spelling(runtime.name) == _spelling(name):
            return runtime
    known = ", ".join(runtime.name for runtime in runtimes) or "none"
    raise RecipeError(f"{name} is no runtime of the {checkpoint.packer}, which has: {known}.")


def _spelling(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _checks(checkpoint: Checkpoint, runtime: Runtime) -> Iterator[Check]:
    files = checkpoint.files
    if isinstance(files, LoneFile) or not files.has_tokenizer():
        raise ModelError(
            f"{files.name} comes without the tokenizer that {runtime.name} is compared with: "
            "pass the whole folder that the run wrote."
        )
    if checkpoint.plan.layout.task:
        raise ModelError(f"--runtime checks models that write text, unlike {files.name}.")
    reference = Reference(checkpoint)
    try:
        starting = checkpoint.plugins.call(
            hooks.bitlathe_start_runtime,
            runtime=runtime,
            folder=files.folder,
            plan=checkpoint.plan,
            trust_remote_code=files.access.trust_remote_code,
        )
        if starting is None:
            raise MissingRuntimeError(f"The {checkpoint.packer} cannot start {runtime.name}.")
        with starting as running:
            yield Check("Load", True, f"{runtime.name} has loaded it")
            for name, compare in _comparisons(reference).items():
                yield _check(name, partial(compare, running, reference))
    except MissingRuntimeError:
        raise
    except BitlatheError as error:
        yield Check("Load", False, str(error))


def _comparisons(reference: Reference) -> dict[str, Comparison]:
    chats = reference.chats()
    comparisons: dict[str, Comparison] = {"Tokens": _tokens, "Text": _text}
    comparisons |= {f"Prompt, {name}": partial(_prompt, chat) for name, chat in chats.items()}
    comparisons |= {"Logits": _logits, "Stop": _stop}
    if chats:
        comparisons["Answer"] = _answer
    if reference.takes_tools:
        comparisons["Tool call"] = _tool_call
    return comparisons


def _check(name: str, compare: Callable[[], Outcome]) -> Check:
    try:
        return Check(name, *compare())
    except NotImplementedError:
        return Check(name, None, "this runtime does not tell")
    except BitlatheError as error:
        return Check(name, False, str(error))


def _tokens(running: RunningModel, reference: Reference) -> Outcome:
    texts, is_chat_model = reference.awkward_texts(), bool(reference.chats())
    for text in texts:
        # A chat model's prompts start in its template, which has checks of its own.
        lead = _LEAD if is_chat_model else ""
        found, expected = running.tokenize(lead + text), reference.tokenize(lead + text)
        if is_chat_model:
            shared = expected[len(reference.tokenize(_LEAD)) - 2]
            found, expected = (_from(shared, tokens) for tokens in (found, expected))
        if found != expected:
            return False, _token_difference(found, expected, reference)
    return True, f"the same for {len(texts)} awkward strings"


def _from(token: int, tokens: list[int]) -> list[int]:
    return tokens[tokens.index(token) :] if token in tokens else tokens


def _text(running: RunningModel, reference: Reference) -> Outcome:
    texts, special = reference.awkward_texts(), set(reference.tokenizer.all_special_ids)
    for text in texts:
        tokens = reference.tokenize(_LEAD + text, add_special_tokens=False)
        tokens = [token for token in tokens if token not in special]
        found, expected = running.decode(tokens).lstrip(), reference.decode(tokens).lstrip()
        if found != expected:
            return False, _text_difference(found, expected)
    return True, f"the same for {len(texts)} awkward strings"


def _prompt(chat: Chat, running: RunningModel, reference: Reference) -> Outcome:
    found, expected = running.prompt(chat), reference.prompt(chat) or []
    if found != expected:
        return False, _token_difference(found, expected, reference)
    return True, f"the same {len(found)} tokens"


def _logits(running: RunningModel, reference: Reference) -> Outcome:
    texts = reference.plain_prompts()
    predictions = [running.predict(text) for text in texts]
    # On the runtime's own tokens, so that a difference in those does not count twice.
    try:
        sequences = list(map(running.tokenize, texts))
    except NotImplementedError:
        sequences = list(map(reference.tokenize, texts))
    expected = reference.logits(sequences)
    errors = []
    for predicted, (logits,) in zip(predictions, expected, strict=True):
        tokens = [token for token in predicted if token < len(logits)]
        found = torch.tensor([predicted[token] for token in tokens])
        # A standard deviation, because adding a constant to all logits changes nothing.
        errors.append(float(((found - logits[tokens]).std() / logits.std()).nan_to_num(torch.inf)))
    # The median, because rounding can send one token to another expert.
    error, tolerance = statistics.median(errors), running.logit_tolerance
    return error <= tolerance, f"off by {error:.1%} of their spread, of {tolerance:.0%} allowed"


def _stop(running: RunningModel, reference: Reference) -> Outcome:
    if not (tokens := reference.end_tokens):
        return None, "the model has no end token"
    if ignored := [token for token in tokens if not running.stops_at(token)]:
        return False, f"it goes on after {reference.tokenizer.convert_ids_to_tokens(ignored)}"
    return True, f"it stops at {', '.join(reference.tokenizer.convert_ids_to_tokens(tokens))}"


def _answer(running: RunningModel, reference: Reference) -> Outcome:
    """Rounding may change the words, so only where the answer ends is held against it."""
    chat = reference.without_thinking(probes.QUESTION)
    answer, end_tokens = running.answer(chat, _LONGEST_ANSWER), reference.end_tokens
    written = reference.tokenize(answer.text, add_special_tokens=False)
    if set(written) & set(end_tokens):
        return False, f"an end token shows in {answer.text!r}"
    (logits,) = reference.logits([(reference.prompt(chat) or []) + written], len(written) + 1)
    ending = logits.softmax(-1)[:, end_tokens].sum(-1)
    if answer.stopped and not answer.text.strip() and ending[-1] < 1 - _SURE:
        return False, "it is empty, where the model has something to say"
    if not answer.stopped and (ending[:-1] > _SURE).any():
        return False, f"it runs past the end of the model's turn: {answer.text!r}"
    how = "and it stops" if answer.stopped else f"cut off at {_LONGEST_ANSWER} tokens"
    return True, f"{answer.text[:60]!r}, {how}"


def _tool_call(running: RunningModel, reference: Reference) -> Outcome:
    answer = running.answer(reference.without_thinking(probes.TOOL_QUESTION), 2 * _LONGEST_ANSWER)
    if answer.tool_calls is None:
        return None, "this runtime leaves the parsing to its caller"
    if answer.tool_calls:
        call = answer.tool_calls[0]
        return True, f"{call['name']}({call['arguments']}) comes back parsed"
    if re.search(rf"[\"=]{probes.TOOL_NAME}\b", answer.text):
        return False, f"it comes back as plain text: {answer.text!r}"
    return None, "the model called no tool"


def _token_difference(found: list[int], expected: list[int], reference: Reference) -> str:
    texts = reference.decode(found), reference.decode(expected)
    if texts[0] != texts[1]:
        return _text_difference(*texts)
    start = _first_difference(found, expected)
    spell = reference.tokenizer.convert_ids_to_tokens
    window = slice(max(start - 1, 0), start + 3)
    return f"it has {spell(found[window])} in place of {spell(expected[window])}"


def _text_difference(found: str, expected: str) -> str:
    start = _first_difference(found, expected)
    window = slice(max(start - 20, 0), start + 40)
    return f"it has {found[window]!r} in place of {expected[window]!r}"


def _first_difference(found: Sequence[object], expected: Sequence[object]) -> int:
    length = min(len(found), len(expected))
    return next((n for n in range(length) if found[n] != expected[n]), length)
