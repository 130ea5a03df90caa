"""Tell what a model is for, from the class that it was saved as."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import filter as matching
from typing import Any

from transformers.models.auto import modeling_auto as auto

from bitlathe.contracts import Task
from bitlathe_encoders import _measures as measures
from bitlathe_encoders._headless import lacks_head

# A sequence is cut into four texts. So an embedding model's sample is 256 of a sentence's length.
_SENTENCES, _PASSAGES, _PAIRS = (64, 96), (16, 128), (12, 256)
_CLASSIFIER = "AutoModelForSequenceClassification"

# At 4 bits, a tenth or more of all sentences get another nearest neighbour. At 8, a hundredth.
EMBEDDING = Task(
    "AutoModel", "nearest text", default_bits=8, sample=_SENTENCES, measure=measures.of_embeddings
)
ENCODER_HALF = replace(EMBEDDING, auto_class="AutoModelForTextEncoding")
RERANKING = Task(_CLASSIFIER, "best passage", sample=_PAIRS, measure=measures.of_scores)
REGRESSION = Task(_CLASSIFIER, "highest-scoring text", sample=_PASSAGES, measure=measures.of_scores)
CLASSIFYING = Task(_CLASSIFIER, "label", sample=_PASSAGES, measure=measures.of_one_label)
MULTI_LABEL = Task(
    _CLASSIFIER, "yes or no for a label", sample=_PASSAGES, measure=measures.of_label_sets
)
TAGGING = Task(
    "AutoModelForTokenClassification",
    "label for a token",
    sample=_PASSAGES,
    measure=measures.of_one_label,
)
ANSWERING = Task(
    "AutoModelForQuestionAnswering",
    "start or end of an answer",
    sample=_PAIRS,
    measure=measures.of_spans,
)
FILLING_IN = Task("AutoModelForMaskedLM", "masked token")
TEXT_TO_TEXT = Task("AutoModelForSeq2SeqLM", "next token")
SPEECH_TO_TEXT = Task("AutoModelForSpeechSeq2Seq", "next token", reads_text=False)

POOLING_FILES = "[1-9]_Pooling/config.json"
# Of those that share a class, the first counts.
_CLASSES = {
    SPEECH_TO_TEXT: auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    TEXT_TO_TEXT: auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    CLASSIFYING: auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    TAGGING: auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    ANSWERING: auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    FILLING_IN: auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    EMBEDDING: auto.MODEL_MAPPING_NAMES,
    ENCODER_HALF: auto.MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES,
}
_WITH_A_DECODER = SPEECH_TO_TEXT, TEXT_TO_TEXT


def task_of_class(name: str, config: Any) -> Task | None:
    """None for a decoder with its head, and for a class that transformers does not list."""
    for task, classes in _CLASSES.items():
        is_possible = config.is_encoder_decoder or task not in _WITH_A_DECODER
        if is_possible and classes.get(config.model_type) == name:
            return _kind_of_classifier(config) if task is CLASSIFYING else task
    return None


def _kind_of_classifier(config: Any) -> Task:
    """Training by transformers records the problem's type. A reranker's seldom does."""
    problem = getattr(config, "problem_type", None)
    if problem == "regression":
        return REGRESSION
    if problem == "multi_label_classification":
        return MULTI_LABEL
    return RERANKING if config.num_labels == 1 else CLASSIFYING


def task_of_files(config: Any, files: Sequence[str], tensors: Collection[str]) -> Task | None:
    kind = config.model_type
    saved = task_of_class(next(iter(config.architectures or ()), ""), config)
    has_pooling = bool(matching(files, POOLING_FILES))
    is_decoder = kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_encoder = kind in _CLASSES[FILLING_IN] and not getattr(config, "is_decoder", False)
    if saved and (saved.auto_class == _CLASSIFIER or saved in (TAGGING, ANSWERING, ENCODER_HALF)):
        return saved
    if config.is_encoder_decoder:
        if has_pooling and kind in _CLASSES[ENCODER_HALF]:
            return ENCODER_HALF
        return next((task for task in _WITH_A_DECODER if kind in _CLASSES[task]), None)
    if has_pooling or (saved is EMBEDDING and is_decoder):
        return EMBEDDING
    if is_encoder:
        return saved or EMBEDDING  # another head is copied as it is
    return EMBEDDING if is_decoder and lacks_head(config, tensors) else None
