"""Tell what a model is for, from the class that it was saved as."""

from collections.abc import Sequence
from fnmatch import filter as matching
from typing import Any

from transformers.models.auto import modeling_auto as auto

from bitlathe.contracts import Task

EMBEDDING = Task("AutoModel", "nearest text")
ENCODER_HALF = Task("AutoModelForTextEncoding", "nearest text")
RERANKING = Task("AutoModelForSequenceClassification", "best passage")
CLASSIFYING = Task("AutoModelForSequenceClassification", "label")
TAGGING = Task("AutoModelForTokenClassification", "label for a token")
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
            return RERANKING if task is CLASSIFYING and config.num_labels == 1 else task
    return None


def task_of_files(config: Any, files: Sequence[str]) -> Task | None:
    kind = config.model_type
    saved = task_of_class(next(iter(config.architectures or ()), ""), config)
    has_pooling = bool(matching(files, POOLING_FILES))
    is_decoder = kind in auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_encoder = kind in _CLASSES[FILLING_IN] and not getattr(config, "is_decoder", False)
    if saved in (RERANKING, CLASSIFYING, TAGGING, ENCODER_HALF):
        return saved
    if config.is_encoder_decoder:
        if has_pooling and kind in _CLASSES[ENCODER_HALF]:
            return ENCODER_HALF
        return next((task for task in _WITH_A_DECODER if kind in _CLASSES[task]), None)
    if has_pooling or (saved is EMBEDDING and is_decoder):
        return EMBEDDING
    # Another head of an encoder's is copied as it is.
    return (saved or EMBEDDING) if is_encoder else None
