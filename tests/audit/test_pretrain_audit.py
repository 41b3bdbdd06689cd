"""What `check` says of a pretraining corpus."""

import json
import shutil

import numpy as np
import pytest
from pretrain_fixtures import pretrain_job, shard_columns, write_shard, write_shards

import trainnb
from trainnb.tasks.pretrain.data import corpus
from trainnb.tasks.pretrain.prepare import load


def said(job, level="warning"):
    """The messages of this level, but for the one that shards without a tokenizer get."""
    messages = [finding.message for finding in trainnb.check(job).findings if finding.level == level]
    return "\n".join(message for message in messages if "No tokenizer is known" not in message)


def documents(start, stop):
    return [f"The miller grinds {n} sacks of corn.\nThe baker sells {n} loaves of bread." for n in range(start, stop)]


def text_job(folder, overrides=None, **files):
    for name, texts in files.items():
        (folder / f"{name}.txt").write_text("\n\n".join(texts))
    return pretrain_job(folder, overrides)


def test_held_out_documents_that_are_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PART_CHARACTERS", 500)
    assert said(text_job(tmp_path, train=documents(0, 40), valid=documents(40, 60))) == ""
    job = text_job(tmp_path, valid=documents(40, 57) + [text.upper() for text in documents(30, 33)])
    assert "3 of the 20 documents of validation" in said(job)
    assert "valid.txt, line 52 is also at train.txt, line 91" in said(job)
    assert "3 of the 20 documents" in trainnb.preview(job)._repr_html_()
    job = text_job(tmp_path, valid=documents(39, 59))
    assert said(job) == "" and "1 of the 20 documents" in said(job, "note")


def test_part_of_one_long_document(tmp_path):
    job = text_job(tmp_path, train=documents(0, 40), valid=["\n".join(documents(40, 55) + documents(0, 5))])
    assert "10 of the 40 sentences" in said(job) and "valid.txt, line 31 is also at train.txt, line 1" in said(job)


def test_a_corpus_that_repeats_itself_leaks_into_the_carved_split(tmp_path):
    assert "overlap" not in said(text_job(tmp_path, corpus=documents(0, 100)))
    assert "remove the copies" in said(text_job(tmp_path, corpus=documents(0, 50) * 2))


def test_unknown_tokens_have_a_count_and_a_place(tmp_path):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"0123456789.", "the", "miller", "grinds", "sacks", "of"]
    (tmp_path / "vocab.txt").write_text("\n".join([*tokens, "corn", "baker", "sells", "loaves", "bread"]))
    job = text_job(tmp_path, train=[*documents(0, 10), "今天下雨明天晴天后天" * 4], valid=documents(0, 1))
    assert "20% of the tokens in train.txt" in said(job) and "(40 of 200)" in said(job) and "line 31" in said(job)


def test_held_out_rows_under_other_masks_and_copied_shards(tmp_path):
    job = pretrain_job(write_shards(tmp_path))
    assert said(job) == ""
    held = shard_columns(20, seed=1)
    for row, (position, word) in enumerate(
        zip(held["masked_lm_positions"][:, 0], held["masked_lm_ids"][:, 0], strict=True)
    ):
        held["input_ids"][row, position] = word
    held["masked_lm_positions"], held["masked_lm_ids"] = (
        np.roll(held[name] * (np.arange(4) > 0), -1, 1) for name in ("masked_lm_positions", "masked_lm_ids")
    )
    write_shard(tmp_path / "wiki_test_1.hdf5", held)
    assert "20 of the 29 rows of validation" in said(job)
    assert "wiki_test_1.hdf5, row 0 (from 0) is also at wiki_training_1.hdf5, row 0" in said(job)
    shutil.copy(tmp_path / "wiki_training_0.hdf5", tmp_path / "wiki_training_2.hdf5")
    assert "1 of the 3 shards of train are copies" in said(job)


def test_shards_that_are_missing_or_ignored(tmp_path):
    job = pretrain_job(write_shards(tmp_path, sizes=(12, 12, 12, 12)))
    (tmp_path / "wiki_training_2.hdf5").rename(tmp_path / "wiki_train_2.hdf5")
    assert "1 missing, by number: 2" in said(job)
    assert "Not part of the corpus: wiki_train_2.hdf5" in said(job)


def test_text_shards_that_do_not_add_up_or_cannot_be_read(tmp_path):
    for number in (0, 2):
        lines = (json.dumps({"text": text}) for text in documents(20 * number, 20 * number + 20))
        (tmp_path / f"c4-train.{number:05}-of-00003.jsonl").write_text("\n".join(lines))
    job = pretrain_job(tmp_path)
    assert "c4-train.00000-of-00003.jsonl" in said(job, "error") and "legacy_reading" in said(job, "error")
    (tmp_path / "books.jsonl.zst").write_bytes(b"")
    job = trainnb.change(job, {"legacy_reading": True})
    assert said(job, "error") == "" and "there are 2 of 3" in said(job) and "books.jsonl.zst" in said(job)


def test_a_tokenizer_that_outgrows_the_model(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(99))]))
    assert "resize_token_embeddings" in said(text_job(tmp_path, corpus=documents(0, 40)), "error")


@pytest.mark.slow
def test_a_seeded_subset_comes_from_all_shards(tmp_path):
    def rows(**changes):
        job = pretrain_job(tmp_path, {"splits.subset": "random"}, max_train_examples=20, **changes)
        return [(span.path, row) for span in load(job).source.spans["train"] for row in range(span.start, span.stop)]

    write_shards(tmp_path, sizes=(50, 50, 50))
    assert len(set(rows())) == 20 and len({path for path, _ in rows()}) == 3 and rows() == rows() != rows(seed=1)
    assert (
        len(
            trainnb.train(
                pretrain_job(
                    tmp_path, {"splits.subset": "random"}, max_train_examples=20, max_steps=2, run_dir=tmp_path / "run"
                )
            ).checkpoints
        )
        == 1
    )


@pytest.mark.parametrize("name", [None, pytest.param("state_of_the_union", marks=pytest.mark.slow)])
def test_clean_text_gets_no_warning(name, request):
    data = name and request.getfixturevalue("shared") / "data/text" / name
    assert said(trainnb.preset("bert-tiny", data=data)) == ""
