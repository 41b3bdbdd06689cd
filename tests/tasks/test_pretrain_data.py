"""Shards and raw text become the right rows, and bad ones are named before training."""

import gzip
import json
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pretrain_fixtures import SIZES, VOCABULARY, pretrain_job, shard_columns, write_shard, write_shards

import trainnb
from trainnb.common.errors import TrainnbError
from trainnb.config.changes import phases
from trainnb.data import parallel
from trainnb.data.order import micro_batches
from trainnb.data.reading import Reading
from trainnb.rundir.files import RunDir
from trainnb.tasks.pretrain.data import corpus, shards
from trainnb.tasks.pretrain.data import shuffle as windows
from trainnb.tasks.pretrain.data.documents import read_documents, sentences
from trainnb.tasks.pretrain.data.pairs import Document, make_pairs
from trainnb.tasks.pretrain.data.shuffle import Span, Windows
from trainnb.tasks.pretrain.prepare import inspect, load, token_strings
from trainnb.tasks.pretrain.settings import Settings

SAMPLE = Path(trainnb.__file__).with_name("samples") / "village" / "trades.txt"
TEXT = "\n\n".join(SAMPLE.read_text().split("\n\n")[:60]) + "\n"


def rows_of(job, split="train"):
    reader = Windows(load(job).source.spans[split], 100)
    return reader.read(np.arange(len(reader)))


def ids_of(job, split="train"):
    return [tuple(example.ids.tolist()) for example in rows_of(job, split)]


def text_job(path, text=TEXT, overrides=None, **parameters):
    if text is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return trainnb.preset("bert-tiny", data=path, global_batch_size=8, overrides=overrides or {}, **parameters)


def messages(job):
    return "\n".join(finding.message for finding in inspect(job).findings)


# Shards


def test_rows_are_read_unchanged(tmp_path):
    columns = shard_columns(30)
    columns["masked_lm_positions"][0] = [3, 0, 5, 0]
    write_shard(tmp_path / "a_training.hdf5", columns, chunk_rows=4)
    write_shard(tmp_path / "a_test.hdf5", shard_columns(3))
    examples = rows_of(pretrain_job(tmp_path, {"task.shuffle_window": 7}))
    assert len(examples) == 30 and examples[0].positions.tolist() == [3]
    for row, example in enumerate(examples):
        real, count = columns["input_mask"][row] == 1, len(example.positions)
        assert example.ids.tolist() == columns["input_ids"][row][real].tolist()
        assert example.segments.tolist() == columns["segment_ids"][row][real].tolist()
        assert example.labels.tolist() == columns["masked_lm_ids"][row][:count].tolist()
        assert example.is_random == columns["next_sentence_labels"][row]


def test_names_pick_the_splits(tmp_path):
    write_shards(tmp_path)
    write_shard(tmp_path / "extra.hdf5", shard_columns(5))
    assert inspect(pretrain_job(tmp_path)).rows == {"train": 45, "validation": 9}
    assert "Not part of the corpus: extra.hdf5" in messages(pretrain_job(tmp_path))
    other = pretrain_job(tmp_path, {"task.train_files": "*_0.hdf5", "task.eval_files": "extra*"})
    assert inspect(other).rows == {"train": 34, "validation": 5}
    for patterns, rows in [({"task.train_files": "wiki*"}, [45, 9]), ({"task.eval_files": "*training_1*"}, [25, 20])]:
        assert list(inspect(pretrain_job(tmp_path, patterns)).rows.values()) == rows, "a shard to score was trained on"
    assert "too small for global_batch_size=46" in messages(pretrain_job(tmp_path, global_batch_size=46))
    limited = pretrain_job(tmp_path, max_train_examples=30, max_eval_examples=2)
    assert ids_of(limited) == ids_of(pretrain_job(tmp_path))[:30] and inspect(limited).rows["validation"] == 2
    assert inspect(pretrain_job(tmp_path / "extra.hdf5", max_steps=0)).rows == {"validation": 5}


def test_a_lone_shard_is_split_without_overlap(tmp_path):
    job = pretrain_job(write_shard(tmp_path / "only.hdf5", shard_columns(50)))
    train, held = ids_of(job), ids_of(job, "validation")
    assert (len(train), len(held), len({*train, *held})) == (45, 5, 50)


def test_each_phase_takes_the_shards_of_its_width(tmp_path):
    write_shards(tmp_path / "seq_16")
    write_shards(tmp_path / "seq_32", sizes=(12,), test=4, width=32)
    job = pretrain_job(tmp_path, later_phases=[{"task.max_length": 32}])
    assert [inspect(phase).rows["train"] for phase in phases(job)] == [45, 12]
    assert "shards are 16 tokens wide" in messages(phases(trainnb.change(job, data=tmp_path / "seq_16"))[1])


@pytest.mark.parametrize("workers, batch", [(1, 16), (5, 40), (5, 400)])
def test_an_epoch_reads_each_chunk_a_bounded_number_of_times(workers, batch, tmp_path, monkeypatch):
    """Five workers on two shards: more ranks than shards."""
    paths = [write_shard(tmp_path / f"{n}.hdf5", shard_columns(400, seed=n), chunk_rows=20) for n in range(2)]
    reads, read, seen = Counter(), windows._read, []
    monkeypatch.setattr(windows, "_read", lambda *where: reads.update([(rank, *where)]) or read(*where))
    for rank in range(workers):
        reader = Windows([Span(str(path), 0, 400, 20) for path in paths], 30)
        for start in range(0, 800, batch):
            rows = reader.order(np.arange(start, start + batch), seed=3)
            for part in micro_batches(rows, None, rank=rank, workers=workers, limit=4):
                seen += [tuple(example.ids) for example in reader.read(part)]
    assert len(seen) == len(set(seen)) == 800
    assert set(reads.values()) == {1} and all(start % 20 == 0 and stop - start == 40 for *_, start, stop in reads)
    if batch == 400:
        assert len(reads) == 20, "shares of whole windows are read by one worker each"


def test_a_billion_rows_need_no_list():
    tracemalloc.start()
    reader = Windows([Span(f"{n}.hdf5", 0, 500_000, 4096) for n in range(2000)], 8192)
    rows = reader.order(np.arange(10**9 - 65536, 10**9), seed=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(np.unique(rows)) == 65536 and rows.max() < len(reader) == 10**9
    assert peak < 30e6


def spoil(name, index, value):
    def change(columns):
        columns[name][index] = value

    return change


@pytest.mark.parametrize(
    "damage, expected",
    [
        (lambda columns: columns.pop("segment_ids"), "no dataset 'segment_ids'"),
        (lambda columns: columns.update(masked_lm_ids=columns["masked_lm_ids"][:5]), "shapes do not agree"),
        (lambda columns: columns.update(input_ids=columns["input_ids"] / 2), "input_ids should be 2-D integers"),
        (
            lambda columns: columns.update(shard_columns(400, width=40)),
            "40 tokens long, more than the model's positions",
        ),
        (spoil("input_ids", (17, 2), VOCABULARY), "row 17 .* token id 61, beyond the model's vocabulary"),
        (spoil("masked_lm_ids", (3, 0), 9999), "row 3 .* token id 9999"),
        (spoil("input_ids", (4, 1), -1), "row 4 .* negative id"),
        (spoil("segment_ids", (5, 1), 2), "row 5 .* segment id 2"),
        (spoil("masked_lm_positions", (6, 0), 16), "row 6 .* outside the row's tokens"),
        (spoil("input_mask", (7, 1), 0), "row 7 .* padding before a token"),
        (spoil("next_sentence_labels", 8, 3), "row 8 .* neither 0 nor 1"),
    ],
)
def test_a_bad_shard_is_named(damage, expected, tmp_path):
    columns = shard_columns(20)
    damage(columns)
    write_shards(tmp_path)
    write_shard(tmp_path / "wiki_training_7.hdf5", columns)
    with pytest.raises(TrainnbError, match=f"wiki_training_7.hdf5.*{expected}"):
        inspect(pretrain_job(tmp_path, {"task.max_length": 24}))


@pytest.mark.parametrize("keep", [0, 0.01, 0.5, 0.99])
def test_a_truncated_shard_is_named_though_it_was_sound_before(keep, tmp_path):
    job, path = pretrain_job(write_shards(tmp_path)), tmp_path / "wiki_training_1.hdf5"
    inspect(job)
    path.write_bytes(path.read_bytes()[: int(keep * path.stat().st_size)])
    (error,) = [finding for finding in trainnb.check(job).findings if finding.level == "error"]
    assert "wiki_training_1.hdf5 is truncated" in error.message


def test_a_scan_is_parallel_resumable_and_follows_the_content(tmp_path, monkeypatch):
    job = pretrain_job(write_shards(tmp_path / "a"))
    monkeypatch.setattr(parallel, "PARALLEL_BYTES", 0)
    (tmp_path / "a" / "wiki_training_2.hdf5").write_text("cut short")
    with pytest.raises(TrainnbError, match="wiki_training_2.hdf5"):
        inspect(job)
    (tmp_path / "a" / "wiki_training_2.hdf5").unlink()
    fingerprints = inspect(job).fingerprints
    monkeypatch.undo()
    assert inspect(pretrain_job(shutil.copytree(tmp_path / "a", tmp_path / "b"))).fingerprints == fingerprints
    scanned, scan = [], shards.scan_shard
    monkeypatch.setattr(shards, "scan_shard", lambda path, *rest: scanned.append(path.name) or scan(path, *rest))
    write_shard(tmp_path / "a" / "wiki_training_1.hdf5", shard_columns(20, seed=5))
    assert inspect(job).fingerprints["train"] != fingerprints["train"] and scanned == ["wiki_training_1.hdf5"]


# Text


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=6), min_size=1, max_size=4), st.integers(2, 20))
def test_pairs_fit_and_lose_no_token(lengths, room):
    starts = np.cumsum([0, *map(sum, lengths)])
    documents = [Document(np.arange(starts[n], starts[n + 1]), np.cumsum(sizes)) for n, sizes in enumerate(lengths)]
    for paired in (True, False):
        pairs = list(make_pairs(documents, room, np.random.default_rng(0), short=0.3, paired=paired))
        assert all(len(a) and bool(len(b)) == paired and len(a) + len(b) <= room for a, b, _ in pairs)
        covered = [token for a, b, is_random in pairs for token in (a if is_random else [*a, *b])]
        assert covered == list(range(starts[-1]))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text('.!?。”"() \naAéM r'))
def test_sentences_lose_no_text(text):
    assert "".join("".join(sentences(text)).split()) == "".join(text.split())


def test_real_text_has_its_known_documents(shared):
    def count(*paths):
        return sum(1 for _ in read_documents(paths, Settings(), Reading()))

    text = shared / "data" / "text"
    assert [count(text / "wikitext-2-raw" / f"wiki.{name}.raw") for name in ("valid", "test")] == [60, 60]
    assert count(*sorted((text / "state_of_the_union").iterdir())) == 77


def test_held_out_sentences_are_in_no_training_row_of_any_phase(tmp_path):
    text = "\n\n".join("\n".join(f"Line w{d}x{s} w{d}x{s} ends." for s in range(8)) for d in range(40))
    job = text_job(tmp_path / "a.txt", text, later_phases=[{"task.max_length": 128}])
    vocabulary = load(job).vocabulary

    def words(phase, split):
        return {token for ids in ids_of(phase, split) for token in token_strings(ids, vocabulary) if "x" in token}

    first, second = phases(job)
    assert (len(words(first, "train")), len(words(first, "validation"))) == (288, 32)
    assert not words(first, "validation") & (words(first, "train") | words(second, "train"))


def test_text_as_people_save_it_gives_the_same_rows(tmp_path):
    expected, documents = ids_of(text_job(tmp_path / "clean.txt")), TEXT.strip().split("\n\n")
    forms = {
        "windows.txt": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.txt": TEXT.encode("utf-16"),
        "spaced.txt": "\n\n" + TEXT.replace("\n\n", "\n \n\n").replace(".\n", ".  \n"),
        "packed.txt.gz": gzip.compress(TEXT.encode()),
        "table.jsonl": "".join(json.dumps({"text": document}) + "\n" for document in documents),
    }
    for name, content in forms.items():
        assert ids_of(text_job(tmp_path / name, content)) == expected, name
    for number, document in enumerate(documents):
        text_job(tmp_path / "folder" / f"{number:03}.txt", document.replace("\n", " "))
    assert ids_of(text_job(tmp_path / "folder", None)) == expected


def test_special_tokens_in_the_text_are_text(tmp_path):
    job = text_job(tmp_path / "a.txt", TEXT.replace("market", "[SEP] [MASK]"))
    special = load(job).vocabulary.ids
    assert all(ids.count(special["[SEP]"]) == 2 and special["[MASK]"] not in ids for ids in ids_of(job))


def test_an_interrupted_build_goes_on_and_equals_a_parallel_one(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "PART_CHARACTERS", 5000)
    job, built, build = text_job(tmp_path / "a.txt"), [], corpus._build_part

    def interrupted(stem, *rest):
        built.append(stem.name)
        if len(built) == 3:
            raise KeyboardInterrupt
        build(stem, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(corpus, "_build_part", interrupted)
        with pytest.raises(KeyboardInterrupt):
            inspect(job)
        resumed = ids_of(job)
    assert [int(name[-1]) for name in built[:5]] == [0, 1, 2, 2, 3] and len(built) == len(set(built)) + 1
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "another cache"))
    monkeypatch.setattr(parallel, "PARALLEL_BYTES", 0)
    assert ids_of(job) == resumed


def test_a_run_keeps_its_tokenizer_for_resumes_later_phases_and_new_jobs(tmp_path, monkeypatch):
    other = text_job(tmp_path / "other.txt", TEXT.replace("the", "thy")).data
    first, second = phases(text_job(tmp_path / "a.txt", later_phases=[{"data": other}]))
    vocabulary = load(first, tmp_path / "run").vocabulary
    assert load(second).vocabulary == vocabulary != load(trainnb.change(first, data=other)).vocabulary
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "another cache"))
    monkeypatch.setattr(corpus, "train_wordpiece", None)
    assert load(first, tmp_path / "run").vocabulary == vocabulary
    branch = trainnb.change(first, data=other, branch_from=tmp_path / "run" / "checkpoints" / "step-5")
    assert load(branch, tmp_path / "branch").vocabulary == vocabulary
    shutil.rmtree(tmp_path / "run")
    assert load(trainnb.change(branch, run_dir=tmp_path / "branch")).vocabulary == vocabulary


def test_no_phase_reads_its_data_with_another_tokenizer(tmp_path):
    wiki = "".join(
        f"\n = Part {n} = \n\n{part.replace(' the ', ' the @-@ ')}\n" for n, part in enumerate(TEXT.split("\n\n"))
    )
    first, second = phases(text_job(tmp_path / "a.txt", wiki, later_phases=[{"task.documents": "blank_lines"}]))
    assert load(first).vocabulary == load(second).vocabulary
    with pytest.raises(TrainnbError, match="task.text_column cannot differ"):
        trainnb.change(first, later_phases=[{"task.text_column": "body"}])
    with pytest.raises(TrainnbError, match="the one that the shards were made with"):
        load(phases(trainnb.change(first, later_phases=[{"data": write_shards(tmp_path / "shards")}]))[1])


def test_a_cased_vocabulary_is_not_lowered_in_silence(tmp_path):
    cased = text_job(tmp_path / "corpus" / "a.txt", overrides={"task.lowercase": False})
    (tmp_path / "vocab.txt").write_text("\n".join(load(cased).vocabulary.tokens))
    job = trainnb.change(cased, {"task.tokenizer": tmp_path / "vocab.txt"})
    assert ids_of(job) == ids_of(cased) and "capitals" not in messages(job)
    assert "set task.lowercase=false" in messages(trainnb.change(job, {"task.lowercase": True}))


def test_a_run_inside_the_corpus_is_not_part_of_it(tmp_path):
    text_job(tmp_path / "a.txt")
    job, run = text_job(tmp_path, None), RunDir(tmp_path / "runs" / "first")
    before = inspect(job)
    run.control.mkdir(parents=True)
    run.update_status(state="running")
    assert inspect(job) == before


def test_a_given_tokenizer_is_used_and_a_wrong_one_noticed(tiny_bert, tmp_path):
    job = text_job(tmp_path / "a.txt", overrides={"task.tokenizer": tiny_bert})
    assert "股" in load(job).vocabulary.ids and "are [UNK]" in messages(job)


@pytest.mark.parametrize(
    "text, overrides, expected",
    [
        ("", {}, "a.txt is empty"),
        (" \n\n\t\n", {}, "a.txt is empty"),
        ("One sentence. And another.", {}, "a.txt is too small"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" * 50, {}, "a.txt"),
        (TEXT, {"task.max_length": 600}, "task.max_length=600 needs more .* max_position_embeddings=512"),
        (TEXT, {"task.tokenizer": "./nowhere"}, "task.tokenizer=.*no such"),
        (TEXT, {"architecture": SIZES, "init_from": "/"}, "Set task.tokenizer"),
    ],
    ids=range(7),
)
def test_bad_text_is_named(text, overrides, expected, tmp_path):
    with pytest.raises(TrainnbError, match=expected):
        inspect(text_job(tmp_path / "a.txt", text, overrides))


def test_an_empty_folder_is_named(tmp_path):
    with pytest.raises(TrainnbError, match="has no shards and no text"):
        inspect(text_job(tmp_path, None))
