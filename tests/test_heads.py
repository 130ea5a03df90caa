"""Each kind of head is scored by what it is for."""

import json
import re
import shutil
from pydoc_data.topics import topics

import pytest
import tiny
import torch
import transformers as tf
from outputs import edit_json, edit_tensors
from test_encoders import BERT

import bitlathe
from bitlathe._data.batches import Encoder
from bitlathe.contracts import DataSource
from bitlathe.errors import ModelError
from bitlathe.testing._bench import opened
from bitlathe_encoders import _measures as measures

CLASSIFIER = tf.BertForSequenceClassification
HEADS = {
    "nearest text": (tf.BertModel, {}),
    "best passage": (CLASSIFIER, {"num_labels": 1}),
    "highest-scoring text": (CLASSIFIER, {"num_labels": 2, "problem_type": "regression"}),
    "label": (CLASSIFIER, {"num_labels": 3}),
    "yes or no for a label": (
        CLASSIFIER,
        {"num_labels": 4, "problem_type": "multi_label_classification"},
    ),
    "label for a token": (tf.BertForTokenClassification, {"num_labels": 5}),
    "start or end of an answer": (tf.BertForQuestionAnswering, {}),
}
ONE = {"report_samples": 1}


def save(choice, folder):
    torch.manual_seed(0)
    kind, settings = HEADS[choice]
    return tiny.save(kind(tf.BertConfig(**BERT, **settings)), folder)


@pytest.mark.parametrize("choice", HEADS)
def test_the_verdict_tells_8_bits_from_2(choice, run, tmp_path):
    source = save(choice, tmp_path / "source")
    fine, coarse = (run(source, bits=bits, force=True, **ONE) for bits in (8, 2))
    assert fine.quality.choice == choice and fine.quality.is_close
    assert not coarse.quality.is_close
    for measure in coarse.quality.measures:
        assert measure.name in (coarse.output / "README.md").read_text()


@pytest.mark.parametrize("choice", ["best passage", "highest-scoring text"])
def test_scores_that_keep_their_order_but_not_their_values_are_ruined(choice, run, tmp_path):
    source = save(choice, tmp_path / "source")
    output = run(source, bits=8, force=True).output
    edit_tensors(output, lambda stored: stored["classifier.bias"].add_(0.5))
    quality = bitlathe.evaluate(output, nsamples=8, seqlen=64, device="cpu")
    assert quality.kl_divergence < 0.001 and quality.is_ruined

    batches = Encoder(*opened(source)).sequences(DataSource(held_out=True), 64)
    model = CLASSIFIER.from_pretrained(source)
    spreads = torch.cat([model(**next(batches)).logits for _ in range(8)]).std(0, correction=0)
    assert quality.measures[0].value == pytest.approx(float(0.5 / spreads.min()), rel=0.02)


def test_an_answering_model_loads_and_the_end_of_an_answer_counts(run, readers, tmp_path):
    result = run(save("start or end of an answer", tmp_path / "in"), bits=8, force=True)
    readers.check_verdict(result, {"input_ids": tiny.token_rows(1)})
    output = result.output
    edit_tensors(output, lambda stored: stored["qa_outputs.weight"][1].neg_())
    quality = bitlathe.evaluate(output, nsamples=4, seqlen=96, device="cpu")
    assert quality.measures[0].value == 0 and not quality.is_close


def test_always_giving_the_commonest_label_is_ruin():
    labels = (torch.arange(1000) % 25 == 0).long()
    expected = 5.0 * torch.nn.functional.one_hot(labels, 3)
    lazy = expected[1].expand_as(expected)  # which agrees on 96% of the cases
    assert measures.of_one_label(expected, lazy)[0].grade == 4
    # One changed label among many that are all alike is no ruin.
    slip = torch.cat([expected[:1], lazy[1:]])
    assert measures.of_one_label(lazy, slip)[0].grade <= 1


def test_a_lost_pooling_shows(run, tmp_path):
    source = save("nearest text", tmp_path / "source")
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (source / "modules.json").write_text(json.dumps(modules))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    output = run(source, force=True).output
    shutil.rmtree(output / "1_Pooling")
    assert not bitlathe.evaluate(output, nsamples=8, seqlen=64, device="cpu").is_close


def test_an_embedding_model_gets_8_bits_unless_told_otherwise(tmp_path):
    source = save("nearest text", tmp_path / "source")

    def bits(model=source, **options):
        return bitlathe.plan(model, **options).main_scheme.bits

    assert bits() == bits(algo="rtn", format="compressed_tensors") == 8
    assert "8 bits" in " ".join(bitlathe.plan(source).notes)
    assert bits(bits=4) == bits(scheme="W4A16") == bits(format="auto_awq") == 4
    assert bits(save("label", tmp_path / "classifier")) == 4


@pytest.mark.long
def test_a_real_embedding_model_keeps_its_neighbours_by_default(run):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    manual = " ".join(" ".join(topics.values()).split())
    sentences = list(dict.fromkeys(re.findall(r"[A-Z][a-z ,]{40,120}\.", manual)))[:300]
    batch = tf.AutoTokenizer.from_pretrained(name)(sentences, padding=True, return_tensors="pt")
    assert len(sentences) > 200

    def nearest(model):
        sums = (model(**batch)[0] * batch.attention_mask[..., None]).sum(1)
        units = torch.nn.functional.normalize(sums)
        return (units @ units.T).fill_diagonal_(-1).argmax(1)

    expected = nearest(tf.AutoModel.from_pretrained(name))
    default, small = run(name, **ONE), run(name, bits=4, **ONE)
    kept, kept_at_4_bits = (
        float((nearest(bitlathe.load(each.output)) == expected).float().mean())
        for each in (default, small)
    )
    assert kept > 0.96 and default.quality.verdict.startswith("practically the same")
    assert kept_at_4_bits < 0.93 and not small.quality.is_close
    assert small.quality.top1_agreement == pytest.approx(kept_at_4_bits, abs=0.15)


@pytest.mark.parametrize("prefix", ["model.", ""])
def test_a_decoder_without_its_head_is_an_embedding_model(prefix, own_llama, run, readers):
    def behead(stored):
        del stored["lm_head.weight"]
        for name in list(stored):
            stored[prefix + name.removeprefix("model.")] = stored.pop(name)

    edit_tensors(own_llama, behead)
    result, rows = run(own_llama, force=True, **ONE), tiny.token_rows(1)
    assert result.quality.choice == "nearest text" and result.quality.is_close
    expected = tiny.build().model(rows).last_hidden_state
    assert bitlathe.load(result.output)(rows)[0].dist(expected) < 0.03 * expected.norm()
    readers.check_verdict(result, {"input_ids": rows})


def test_a_head_under_another_name_or_in_a_lost_shard_is_not_taken_for_none(saved, tmp_path):
    assert bitlathe.plan(saved("gpt_neox"), algo="rtn").layout.task is None

    source = tiny.save(tiny.build(), tmp_path / "source", max_shard_size="80KB")
    index = source / "model.safetensors.index.json"
    edit_json(index, lambda own: (source / own["weight_map"]["lm_head.weight"]).unlink())
    with pytest.raises(ModelError, match="lacks the shard"):
        bitlathe.plan(source, algo="rtn")


def test_a_decoder_that_lacks_more_than_its_head_is_refused(own_llama):
    lost = "lm_head.weight", "model.norm.weight"
    edit_tensors(own_llama, lambda stored: [stored.pop(name) for name in lost])
    with pytest.raises(ModelError, match=r"norm\.weight is missing"):
        bitlathe.plan(own_llama, algo="rtn")


def test_a_checkpoint_that_lost_its_head_is_faulty(llama, run):
    output = run(llama).output
    edit_tensors(output, lambda stored: stored.pop("lm_head.weight"))
    assert "lm_head.weight is missing" in " ".join(bitlathe.verify(output).problems)
