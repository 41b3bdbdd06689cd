"""What `check` and `preview` say of classification data, and the fields that mend it."""

import csv
import json
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from helpers import FILLER, assert_same_training, losses, make_tiny_bert, slow

import trainnb
from trainnb.data import overlap
from trainnb.data.splits import Selection, Strata
from trainnb.tasks.classify import prepare as classify
from trainnb.tasks.classify.data.rows import TableScan


def text(number):
    """Another text for each number, in characters that the tiny model knows."""
    return "".join(FILLER[int(digit, 8)] for digit in f"{number:06o}")


def rows(labels, start=0):
    return [(text(number), label) for number, label in enumerate(labels, start)]


@pytest.fixture
def make(tmp_path, tiny_job):
    """A job on CSV files, given as the rows of each split."""

    def make(splits, overrides=None, **parameters):
        (folder := tmp_path / "data").mkdir(exist_ok=True)
        for name, content in splits.items():
            with open(folder / f"{name}.csv", "w", encoding="utf-8", newline="") as file:
                csv.writer(file).writerows([("text", "label"), *content])
        return tiny_job(tmp_path / "run", overrides, data=folder, **parameters)

    return make


def found(job, *levels):
    findings = trainnb.check(job).findings
    return [finding for finding in findings if finding.level in (levels or ("error", "warning"))]


def warned(job, *parts, level="warning"):
    """The one finding of this level, and no worse one, which says all of `parts`."""
    (finding,) = found(job, "error", level)
    assert finding.level == level and [part for part in parts if part not in finding.message] == [], finding
    return finding


def used(job, split):
    return list(classify._checked(job)[0][split].examples())


# Labels


@pytest.mark.parametrize(
    "marker",
    ["NA", "NaN", "<NA>", "None", "NULL", "#N/A", "#VALUE!", "#DIV/0!", "\\N", "-", "-99", "#ЗНАЧ!", "#Н/Д", "####"],
)
def test_markers_of_missing_values(make, marker):
    labels = [0, 1, 0, marker] * 5
    warned(make({"train": rows(labels), "dev": rows([0, 1], 100)}), "missing", "5 of 20", "train.csv, line 5", marker)


@pytest.mark.parametrize(
    "classes",
    [
        ["favor", "against", "none"],
        ["NA", "EU", "APAC"],
        ["NA", "Europe", "Africa"],
        ["NA", "DE", "FR", "ZA"],
        ["Washington, DC", "Seattle, Washington", "Austin, Texas"],
        ["#metoo", "#news", "C#"],
        ["+", "-"],
        [-1, 0, 1],
        [stars / 2 for stars in range(1, 11)],
        list(range(77)),
        ["World", "Sci/Tech", "Food, drink", "Society & Culture"],
        ["very negative", "negative", "neutral", "positive", "very positive"],
        ["sport/tennis", "sport/golf", "news/world", "entailment", "not_entailment"],
    ],
)
def test_honest_classes_get_no_warning(make, classes):
    assert found(make({"train": rows(classes * 12), "dev": rows(classes, 5000)})) == []


@pytest.mark.parametrize("spelling", ["{:.3f}".format, "{:.1%}".format, lambda score: f"{score:.2f}".replace(".", ",")])
def test_continuous_labels(make, spelling):
    job = make({"train": rows(spelling(number * 0.027) for number in range(1, 31))})
    assert warned(job, "continuous", "train.csv, line 2", "30 different labels").field == "task.label_column"


def test_ages_as_labels(make):
    warned(make({"train": rows(list(range(18, 80)) * 4)}), "continuous", "248 of 248", "train.csv, line 2")
    assert found(make({"train": rows(list(range(62)) * 4), "dev": rows(range(62), 5000)})) == []


def test_test_rows_that_are_in_validation(make):
    job = make({"train": rows("ab" * 10), "dev": rows("ab" * 5, 100), "test": rows("ab" * 5, 106)})
    warned(job, "4 of the 10 rows of test", "validation split: test.csv, line 2 is also at dev.csv, line 8")
    assert found(trainnb.change(job, {"splits.test": ["dev"]})) == []


def test_ids_as_labels(make):
    warned(make({"train": rows(range(1000, 1100))}), "continuous", "100 of 100")


@pytest.mark.parametrize("join", [",".join, "; ".join, "|".join, " ".join, "+".join, " and ".join, str])
@pytest.mark.parametrize("names", [("joy", "anger", "fear"), ("1", "2", "3")])
def test_several_labels_in_a_cell(make, join, names):
    cells = [[name] for name in names] + [list(names[:2]), list(names[1:])]
    warned(make({"train": rows(map(join, cells * 8))}), "several labels", "16 of 40", "train.csv, line 5")


def test_a_flag_for_each_label(make):
    warned(make({"train": rows(["1 0 0", "0 1 1"] * 30)}), "several labels", "60 of 60")


def test_the_cases_as_filed(tiny_job, tmp_path, shared):
    for name, said in {"r-NA.csv": "missing values (NA) in 5 of 40", "continuous-labels.csv": "continuous"}.items():
        findings = found(tiny_job(tmp_path, data=shared / "cases" / name))
        assert any(said in finding.message and f"{name}, line" in finding.message for finding in findings)


def test_scores_explain_the_error_that_they_cause(tiny_job, tmp_path, shared):
    job = tiny_job(tmp_path, {"task.label_column": "score"}, data=shared / "data/stsb")
    error, warning = found(job)
    assert "is not among" in error.message and "continuous" in warning.message
    with pytest.raises(trainnb.TrainnbError, match="continuous"):
        trainnb.preview(job)
    warned(tiny_job(tmp_path, data=shared / "data/goemotions"), "multi-label", "line 1", level="error")


# Classes that a split lacks


def test_a_rare_class_and_stratified_carving(make):
    job = make({"train": rows(["usual"] * 60 + ["rare"] * 2 + ["other"] * 38)})
    assert warned(job, "carved validation", '"rare" has 2', "train.csv, line 62").field == "splits.stratify"
    mended = trainnb.change(job, {"splits.stratify": True})
    assert found(mended) == []
    assert Counter(row.label for row in used(mended, "validation")) == {"usual": 6, "rare": 1, "other": 4}
    assert sorted(row.id for name in ("train", "validation") for row in used(mended, name)) == list(range(100))
    assert used(trainnb.change(mended, seed=1), "validation") != used(mended, "validation")
    assert trainnb.check(mended).fingerprints != trainnb.check(job).fingerprints


def test_a_class_that_a_given_split_lacks(make):
    job = make({"train": rows("abc" * 5), "dev": rows("abc", 100), "test": rows("ab", 200)})
    warned(job, "The test split has 2 of 3 classes", '"c"', "train.csv, line 4")


@pytest.mark.parametrize("seed", range(5))
def test_stratified_parts_are_exact_whatever_the_blocks(seed):
    generator = np.random.default_rng(seed)
    classes, fraction = generator.geometric(0.2, 500), generator.uniform(0.05, 0.9)
    counts = np.bincount(classes)

    def part(name, blocks):
        strata = Strata(tuple(counts), lambda: np.array_split(classes, blocks))
        return Selection(("train",), None, name, fraction, seed, strata=strata).rows(500).tolist()

    assert part("carved", 1) == part("carved", 7) and sorted(part("carved", 3) + part("kept", 2)) == list(range(500))
    for count, carved in zip(counts, np.bincount(classes[part("carved", 1)], minlength=len(counts)), strict=True):
        assert (0 < carved < count and abs(carved - count * fraction) < 1) if count > 1 else carved == 0


def test_a_trial_on_a_sorted_file_and_a_seeded_sample(make):
    splits = {"train": rows(number // 130 for number in range(10_010)), "dev": rows(range(77), 20_000)}
    job = make(splits, max_train_examples=500)
    finding = warned(job, "4 of 77 classes", "train.csv, line 522", "splits.subset=random")
    assert finding.field == "max_train_examples"
    sampled = trainnb.change(job, {"splits.subset": "random"})
    sample = used(sampled, "train")
    assert len({row.id for row in sample}) == 500 and len({row.label for row in sample}) >= 75
    assert found(sampled) == [] and used(sampled, "train") == sample != used(trainnb.change(sampled, seed=1), "train")
    warned(trainnb.change(job, max_train_examples=None, max_eval_examples=10), "max_eval_examples=10", "10 of 77")


# Overlap


def test_overlap_is_counted_with_both_places(make):
    splits = {"train": rows("ab" * 50), "dev": rows("ab" * 10, 200) + rows("ab" * 3, 40), "test": rows("ab" * 9, 99)}
    job = make(splits)
    warned(job, "6 of the 26 rows of validation", "dev.csv, line 22 is also at train.csv, line 42")
    assert any("1 of the 18 rows of test" in finding.message for finding in found(job, "note"))
    assert found(trainnb.change(job, max_train_examples=40)) == []
    shown = trainnb.preview(job)
    assert "6 of the 26 rows" in repr(shown) and "6 of the 26 rows" in shown._repr_html_() and len(shown.table) == 8


def test_overlap_inside_a_carved_split(make):
    job = make({"train": rows("ab" * 50) * 2})
    trained = {row.text for row in used(job, "train")}
    count = sum(row.text in trained for row in used(job, "validation"))
    warned(job, f"{count} of the 20 rows", "remove the duplicates")


def test_pairs_overlap_only_as_pairs(make, tmp_path):
    job = make({})
    for name, start in {"train": 0, "dev": 18}.items():
        lines = [f"{FILLER},{text(number)},{number % 2}\n" for number in range(start, start + 20)]
        (tmp_path / "data" / f"{name}.csv").write_text("premise,hypothesis,label\n" + "".join(lines), encoding="utf-8")
    warned(job, "2 of the 20 rows")


@pytest.mark.slow
def test_overlap_keeps_memory_flat():
    def peak(blocks):
        def hashes(start):
            return (np.arange(1 << 14, dtype=np.uint64) + np.uint64(n << 14) for n in range(start, start + blocks))

        tracemalloc.start()
        assert overlap.find_overlap(hashes(blocks - 1), lambda: hashes(0)).count == 1 << 14
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(192) < 1.2 * peak(128)


def test_a_repeated_check_reads_only_the_first_rows(make, monkeypatch):
    job = make({"train": rows("ab" * 1500), "dev": rows("ab" * 10)})
    first, read, lines = found(job), [], TableScan.lines
    monkeypatch.setattr(TableScan, "lines", lambda scan: (read.append(line) or line for line in lines(scan)))
    assert found(trainnb.change(job, max_steps=20)) == first != [] and len(read) == 1000


# Real data


@pytest.mark.slow
def test_tnews_is_clean_until_its_removed_rows_are_joined(shared, tmp_path):
    characters = set((shared / "data/tnews/train.json").read_text(encoding="utf-8").lower())
    pieces = [piece for one in sorted(characters) if one.strip() for piece in (one, f"##{one}")]
    (tmp_path / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]), "utf-8")
    (tmp_path / "config.json").write_text('{"model_type": "bert", "hidden_size": 12}')
    (tmp_path / "model.safetensors").touch()
    assert found(trainnb.preset("tnews", model=tmp_path)) == []
    job = trainnb.preset("tnews", data=shared / "data/tnews", model=tmp_path)
    assert found(job) == [] and any("1 of the 10,000 rows of test" in note.message for note in found(job, "note"))
    warned(trainnb.change(job, {"splits.train": "train+train_removed_dev_overlap"}), "1,099 of the 10,000 rows")


# The tokenizer and the model


def test_chinese_text_with_an_english_tokenizer(make, tmp_path):
    model = make_tiny_bert(tmp_path / "english")
    for file in model.glob("tokenizer*"):
        file.unlink()
    (model / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nnews\n")
    job = make({"train": [(f"news news {words}", label) for words, label in rows("ab" * 20)]}, model=model)
    first = next(finding for finding in found(job) if "train" in finding.message)
    assert first.level == "warning" and "75% of the tokens" in first.message and "train.csv, line" in first.message


def test_a_tokenizer_that_outgrows_its_model(make, tiny_bert, tmp_path):
    from transformers import AutoModel, AutoTokenizer

    folder = shutil.copytree(tiny_bert, tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["covid"])
    tokenizer.save_pretrained(folder)
    splits = {"train": rows("ab" * 2000), "dev": rows("ab", 9000)}
    warned(make(splits, model=folder), '"covid"', "resize_token_embeddings")
    splits["train"][1] = ("covid", "b")  # Between the rows that are sampled.
    job = make(splits, model=folder)
    warned(job, "train.csv, line 3", "resize_token_embeddings", level="error")
    model = AutoModel.from_pretrained(folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.save_pretrained(folder)
    assert found(job) == []


@pytest.mark.slow
def test_a_literal_end_token_under_bart(make, tmp_path):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import BartConfig, BartModel, BartTokenizer

    tokens = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet())]
    BartTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=[]).save_pretrained(tmp_path / "m")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    BartModel(BartConfig(vocab_size=len(tokens), d_model=8, **sizes)).save_pretrained(tmp_path / "m")
    splits = {"train": rows("ab" * 12), "dev": [*rows("ab", 100), ("<s>struck</s> out", "a")]}
    job = make(splits, model=tmp_path / "m", max_steps=2)
    warned(job, "1 of the 3 rows", "</s> at dev.csv, line 4", "task.split_special_tokens", level="error")
    assert found(trainnb.change(job, eval_batch_size=1)) == []
    job = trainnb.change(job, {"task.split_special_tokens": True})
    assert found(job) == []
    run = trainnb.train(job)
    assert len(trainnb.load_model(run)([splits["dev"][-1][0], "plain"])) == 2
    (tmp_path / "mixed.csv").write_text(
        "text,text_pair,label\n" + "".join(f"{n},b,{n % 2}\n" for n in range(30)) + "c,,0"
    )
    assert any("mixes pairs" in one.message for one in found(trainnb.change(job, data=tmp_path / "mixed.csv")))


def test_a_special_token_is_a_note_for_other_models_and_keeps_its_id(make):
    job = make({"train": [*rows("ab" * 12), ("今 [SEP] 天", "a")], "dev": rows("ab", 100)})
    assert found(job) == [] and any("[SEP] at train.csv, line 26" in note.message for note in found(job, "note"))
    assert classify.prepare(job).splits["train"].packed(np.array([24]))[0].tolist().count(3) == 2


@pytest.mark.parametrize("family", [slow("big_bird"), slow("rembert")])
def test_unused_parameters_on_two_workers(tiny_job, tiny_bert, tmp_path, family):
    """BigBird never uses its pooler. RemBERT with cross-attention, as any BERT, uses that only beside an encoder."""
    from transformers import AutoConfig, AutoModel

    folder = shutil.copytree(tiny_bert, tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    sizes = {key: value for key, value in stored.items() if key.endswith(("_size", "_layers", "_heads"))}
    own = (
        {"attention_type": "original_full"}
        if family == "big_bird"
        else {"is_decoder": True, "add_cross_attention": True}
    )
    AutoModel.from_config(AutoConfig.for_model(family, **sizes, **own)).save_pretrained(folder)
    one, two = (trainnb.train(tiny_job(tmp_path / str(n), model=folder, max_steps=3, processes=n)) for n in (1, 2))
    assert losses(two) == pytest.approx(losses(one), abs=1e-4) and len(losses(two)) == 3
    if family == "big_bird":
        assert_same_training(two, one)
