"""Embedding models, rerankers, encoders and encoder-decoders."""

import json
import shutil
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import soundfile
import tiny
import torch
import transformers as tf
from outputs import Recorder, edit_json, edit_tensors, files, packed_layers
from readers import transformers_verdict
from test_cli import cli

import bitlathe
from bitlathe._data.batches import Encoder
from bitlathe.contracts import DataSource
from bitlathe.errors import BitlatheError
from bitlathe.testing._bench import logits_block_by_block, opened

SIZES = {"vocab_size": tiny.VOCABULARY, "pad_token_id": tiny.EOS}
BERT = {**SIZES, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
BERT |= {"num_attention_heads": 2, "max_position_embeddings": 128, "initializer_range": 0.1}
T5 = {**SIZES, "d_model": 64, "d_ff": 128, "d_kv": 32, "num_layers": 2, "num_heads": 2}
T5 |= {"decoder_start_token_id": tiny.EOS}
BART = {**SIZES, "d_model": 64, "init_std": 0.1, "decoder_start_token_id": tiny.BOS}
for half in ("encoder", "decoder"):
    BART |= {f"{half}_layers": 2, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 128}
WHISPER = {**BART, "max_source_positions": 50, "bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS}
# The class, its config, what the score is of, and the number of layers in its blocks.
MODELS = {
    "bert": (tf.BertModel, BERT, "nearest text", 12),
    "reranker": (tf.BertForSequenceClassification, BERT | {"num_labels": 1}, "best passage", 12),
    "tagger": (tf.BertForTokenClassification, BERT | {"num_labels": 5}, "label for a token", 12),
    "masked": (tf.BertForMaskedLM, BERT, "masked token", 12),
    "headless": (tf.Qwen3Model, tiny.TEXT, "nearest text", 14),
    "classifier": (tf.Qwen3ForSequenceClassification, tiny.TEXT | {"num_labels": 3}, "label", 14),
    "t5 encoder": (tf.T5EncoderModel, T5, "nearest text", 10),
    "t5": (tf.T5ForConditionalGeneration, T5, "next token", 28),
    "bart": (tf.BartForConditionalGeneration, BART, "next token", 32),
    "whisper": (tf.WhisperForConditionalGeneration, WHISPER, "next token", 32),
}


def build(name):
    torch.manual_seed(0)
    kind, settings, *_ = MODELS[name]
    return kind(kind.config_class(**settings)).eval()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {}
    for name in MODELS:
        build(name).save_pretrained(folder := tmp_path_factory.mktemp(name))
        tokenizer = tiny.tokenizer(template=None)
        tokenizer.mask_token = "</s>"
        tokenizer.save_pretrained(folder)
        folders[name] = folder
    tf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folders["whisper"])
    return folders


def clips(count=24):
    waves = np.random.default_rng(0).normal(0, 0.1, (count, 8000))
    text = "Clip {} says something about lathes, and goes on for a while."
    return [
        {"audio": {"array": wave, "sampling_rate": 16000}, "text": text.format(number)}
        for number, wave in enumerate(waves)
    ]


def data(name):
    return {"dataset": clips() if name == "whisper" else None, "nsamples": 16, "seqlen": 96}


def some_batch(name, folder):
    return next(Encoder(*opened(folder)).sequences(DataSource(data(name)["dataset"]), 96))


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_block_by_block_is_calibrated_and_is_scored(name, folders, run, tmp_path):
    batch = some_batch(name, folders[name])
    (ours,) = logits_block_by_block(opened(folders[name])[0], [batch], tmp_path)
    torch.testing.assert_close(ours, build(name)(**batch)[0], atol=1e-4, rtol=1e-4)

    result = run(folders[name], algo="lathe", report_samples=1, force=True, **data(name))
    *_, choice, layers = MODELS[name]
    assert len(packed_layers(result.output)) == layers and not any(
        "token" in n for n in result.notes
    )
    quality = result.quality
    assert quality.choice == choice and not quality.is_ruined
    assert (quality.perplexity is None) == (choice != "next token")
    assert (quality.cosine_similarity is None) == (choice != "nearest text")
    held_out = {"dataset": clips()[16:]} if name == "whisper" else {}
    coarse = run(folders[name], bits=2, force=True).output
    worse = bitlathe.evaluate(coarse, nsamples=4, seqlen=96, **held_out)
    assert worse.kl_divergence > 3 * quality.kl_divergence


@pytest.mark.parametrize(
    "format", ["auto_round", pytest.param("compressed_tensors", marks=pytest.mark.long)]
)
@pytest.mark.parametrize(
    "name", ["bert", "reranker", "masked", "headless", "t5", "bart", "whisper"]
)
def test_transformers_loads_it_exactly_when_the_plan_says_so(name, format, folders, run, readers):
    result = run(folders[name], format=format, force=True)
    readers.check_verdict(result, some_batch(name, folders[name]))


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "format"),
    [
        *product(["bert", "headless"], ["auto_gptq", "auto_awq"]),
        *product(["t5", "whisper"], ["auto_awq"]),
    ],
)
def test_the_other_formats_verdicts(name, format, folders, run, readers):
    result = run(folders[name], format=format, force=True)
    readers.check_verdict(result, some_batch(name, folders[name]))


# In a process of its own, since auto-round patches transformers.
COSINE = """
import sys
from sentence_transformers import SentenceTransformer
texts = ["A lathe turns a workpiece.", "Quantization makes a model smaller."]
ours, theirs = (SentenceTransformer(name, device="cpu").encode(texts) for name in sys.argv[1:])
print((ours * theirs).sum(1).mean())  # the model's last module normalises them
"""


@pytest.mark.long
def test_sentence_transformers_loads_a_real_model_with_its_pooling(run):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    result = run(name, algo="gptq", bits=4, dataset=None, nsamples=4, seqlen=512, report_samples=1)
    assert "AutoModel.from_pretrained" in transformers_verdict(result).usage
    printed = subprocess.check_output(
        [sys.executable, "-c", COSINE, result.output, name], text=True
    )
    cosine = float(printed.split()[-1])
    assert 0.95 < cosine < 1 and result.quality.cosine_similarity == pytest.approx(cosine, abs=0.03)
    assert "Cosine similarity" in cli("eval", result.output, "--nsamples", 1).stdout


def test_an_embedding_model_may_lack_its_pooler(run, tmp_path):
    model = tf.BertModel(tf.BertConfig(**BERT), add_pooling_layer=False).eval()
    output = run(tiny.save(model, tmp_path / "source"), algo="gptq", bits=8).output
    ours, theirs = (each(tiny.token_rows(1))[0] for each in (bitlathe.load(output), model))
    assert ours.dist(theirs) < 0.02 * theirs.norm()


def test_a_head_that_is_stored_apart_is_not_tied(folders, run, tmp_path):
    """As flan-t5's, for which transformers declares a tie all the same."""
    source = shutil.copytree(folders["t5"], tmp_path / "source")
    edit_json(source / "config.json", lambda config: config.update(tie_word_embeddings=False))
    edit_tensors(source, lambda own: own.update({"lm_head.weight": own["shared.weight"].flip(0)}))
    options = {"format": "compressed_tensors", "bits": 8, "embedding_bits": 8, "force": True}
    loaded, batch = bitlathe.load(run(source, **options).output), some_batch("t5", source)
    expected = tf.AutoModelForSeq2SeqLM.from_pretrained(source)(**batch).logits
    assert loaded(**batch).logits.dist(expected) < 0.05 * expected.norm()


def test_a_block_that_runs_many_times_is_refused(tmp_path):
    source = tiny.save(tf.AlbertModel(tf.AlbertConfig(**BERT)), tmp_path)
    with pytest.raises(BitlatheError, match="one block many times"):
        bitlathe.plan(source)


def test_audio_files_of_any_rate_and_channels(folders, run, tmp_path):
    wave = 0.5 * np.sin(np.arange(24000) * 2 * np.pi * 440 / 48000)
    soundfile.write(tmp_path / "a.flac", np.stack([wave, wave], 1), 48000)
    (path := tmp_path / "rows.jsonl").write_text(json.dumps({"audio": "a.flac", "sentence": "la"}))
    plain = [{"audio": {"array": wave[::3], "sampling_rate": 16000}, "text": "la"}]
    encoder = Encoder(*opened(folders["whisper"]))
    one, other = (next(encoder.sequences(DataSource(rows), 96)) for rows in (path, plain))
    assert one["decoder_input_ids"].equal(other["decoder_input_ids"])
    assert (one["input_features"] - other["input_features"]).abs().mean() < 0.02


def test_an_encoder_decoder_resumes_and_takes_rules_for_one_half(folders, run, tmp_path):
    options = {"algo": "lathe", "layer": "decoder.block:bits=8", "force": True, **data("t5")}
    with pytest.raises(KeyboardInterrupt):
        run(folders["t5"], tmp_path / "out", listeners=[Recorder(stop_after=3)], **options)
    result = run(folders["t5"], tmp_path / "out", **options)
    assert files(result.output) == files(run(folders["t5"], **options).output)
    assert all((own.bits == 8) == ("decoder" in spec.name) for spec, own in result.plan.quantized)
    assert cli("generate", result.output, "hello", "--max-new-tokens", 2).exit_code == 0


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("bert", {"effort": "best", "algo": "lathe"}, "decoder-only"),
        ("bert", {"target_bits": 4.5}, "size budget needs"),
        ("t5", {"steps": "distill"}, "tunes the whole model"),
        ("t5", {"format": "auto_gptq"}, "one list of blocks"),
        ("headless", {"steps": "rotate"}, "rotate needs"),
        ("headless", {"format": "gguf"}, "output layer"),
        ("headless", {"format": "mlx"}, "output layer"),
        ("bert", {"disable": "encoders"}, "`encoders` plugin"),
        ("whisper", {"algo": "gptq", "dataset": None}, "built-in text cannot"),
        ("whisper", {"algo": "gptq", "dataset": ["only text"]}, "each have `audio`"),
        ("whisper", {"algo": "gptq", "dataset": [{"audio": "no.wav", "text": "a"}]}, "no.wav"),
        (
            "whisper",
            {
                "algo": "gptq",
                "dataset": [{"audio": {"array": [0] * 9, "sampling_rate": 3}, "text": "a"}],
            },
            "lasts 3 s",
        ),
    ],
)
def test_what_cannot_be_had_is_refused(name, options, words, folders, run):
    with pytest.raises(BitlatheError, match=words):
        run(folders[name], **options)


def test_an_encoder_is_not_advised_to_pack_its_embeddings(tmp_path):
    model = tf.BertModel(tf.BertConfig(**BERT | {"vocab_size": 30_000}))
    assert bitlathe.plan(tiny.save(model, tmp_path), algo="rtn").size_advice is None


def test_a_router_of_sentence_transformers_keeps_its_routes(run, tmp_path):
    from sentence_transformers import SentenceTransformer, models

    base = tiny.save(build("bert"), tmp_path / "base")
    router = models.Router.for_query_document([models.Dense(64, 8)], [models.Dense(64, 8)])
    modules = [models.Transformer(str(base)), models.Pooling(64), router]
    SentenceTransformer(modules=modules, device="cpu").save(str(tmp_path / "source"))
    before, after = files(tmp_path / "source"), files(run(tmp_path / "source").output)
    routes = [name for name in before if name.startswith("2_Router/")]
    assert len(routes) == 5 and all(after[name] == before[name] for name in routes)
