"""Tagged sentences as people save them, malformed tags, and the scores."""

import gzip
import random
import re
import shutil

import datasets
import pandas as pd
import pytest
from encoder_fixtures import SAMPLE, make_encoder, sentences, tagging_job, write_rows

import trainnb
from trainnb.tasks.tagging.data.scores import entity_scores
from trainnb.tasks.tagging.prepare import inspect, prepare

ROWS = [(["#ferry", "Marta", "#", "it's"], ["O", "B-PER", "O", "O"]), *sentences()[:19]]
NAMES = ["O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"))


def conll(line="{word}\t{tag}", gap="\n", before="", rows=ROWS):
    blocks = [
        before
        + "".join(
            line.format(word=word, tag=tag, n=n) + "\n" for n, (word, tag) in enumerate(zip(*row, strict=True), 1)
        )
        for row in rows
    ]
    return gap.join(blocks)


def read(model, data, overrides=None):
    """All rows, of the training split and of the one that is carved from it."""
    stores = prepare(tagging_job(model, overrides, data=data)).splits.values()
    found = sorted(store.sentence(row) for store in stores for row in range(len(store)))
    return [(sentence.tokens, sentence.tags) for sentence in found]


def messages(model, data, level, overrides=None):
    return [one.message for one in inspect(tagging_job(model, overrides, data=data)).findings if one.level == level]


SAVED = {
    "tabs.conll": conll().encode(),
    "spaces.txt": conll("{word} {tag}").encode(),
    "aligned.iob": conll("  {word:<20} {tag}  ").encode(),
    "trailing-tabs.tsv": conll("{word}\t\t{tag}\t", gap="\t\n").encode(),
    "windows.txt": conll().replace("\n", "\r\n").encode("utf-8-sig"),
    "excel.txt": conll().replace("\n", "\r\n").encode("utf-16"),
    "old-mac.conll": conll().replace("\n", "\r").encode(),
    "gaps": ("\n\n" + conll(gap=" \n\n\u00a0\n") + "\n\n").encode(),
    "unended.conll": conll().rstrip().encode(),
    "2003.train": conll("{word} NN I-NP {tag}", before="-DOCSTART- -X- -X- O\n\n").encode(),
    "documents.conll": conll(gap="-DOCSTART-\n").encode(),
    "comments.conll": conll("{word} _ _ {tag}", before="# sent_id = 7\n# newdoc\n#checked\n").encode(),
    "short-comments.conll": conll("{word} {tag}", before="# tweet\n").encode(),
    "header.tsv": ("Word\tTag\n" + conll()).encode(),
    "quoted.tsv": ('"word"\t"tag"\n' + conll('"{word}"\t"{tag}"', gap='""\t""\n').replace('"""', '""""')).encode(),
    "named.tsv": ("tag\tlemma\ttoken\n" + conll("{tag}\tx\t{word}")).encode(),
    "numbered.tsv": conll("{n}\t{word}\t{tag}", before="#\tsource\t[2009]\n").encode(),
    "ud.conllu": conll(
        "{n}\t{word}\t_\t{tag}" + "\t_" * 6, before="# text = x\n1-2\tdon't" + "\t_" * 8 + "\n"
    ).encode(),
    "packed.conll.gz": gzip.compress(conll().encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_conll_file_as_it_is_saved(name, model, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(model, tmp_path / name) == ROWS


def test_another_column_by_its_number(model, tmp_path):
    (file := tmp_path / "data.conll").write_text(conll("{word} {tag} O"))
    assert read(model, file, {"task.tags_column": "2"}) == ROWS
    with pytest.raises(trainnb.TrainnbError, match='every tag is "O".*\n.*the tags from column 3'):
        read(model, file)
    with pytest.raises(trainnb.TrainnbError, match="Give a number from 1 to 3"):
        read(model, file, {"task.tags_column": "4"})


def labelled_set():
    features = {"tokens": datasets.Value("string"), "ner_tags": datasets.ClassLabel(names=NAMES)}
    rows = [{"tokens": words, "ner_tags": list(map(NAMES.index, tags))} for words, tags in ROWS]
    return datasets.Dataset.from_list(
        rows, datasets.Features({key: datasets.List(one) for key, one in features.items()})
    )


FRAME = pd.DataFrame(ROWS, columns=["words", "labels"])
TABLES = {
    "rows.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "rows.txt": lambda path: FRAME.to_json(path, orient="records"),
    "pandas.csv": FRAME.to_csv,
    "pandas.tsv": lambda path: FRAME.to_csv(path, sep="\t", index=False),
    "numpy.csv": lambda path: datasets.Dataset.from_pandas(FRAME).to_csv(path),
    "spaces.csv": lambda path: FRAME.map(" ".join).to_csv(path, index=False),
    "spaces.xlsx": lambda path: FRAME.map(" ".join).to_excel(path, index=False),
    "codes.parquet": lambda path: labelled_set().to_parquet(path),
    "saved": lambda path: labelled_set().save_to_disk(path),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_lists(name, model, tmp_path):
    TABLES[name](tmp_path / name)
    assert read(model, tmp_path / name) == ROWS


def test_objects_in_the_kernel_and_numbers_without_names(model, tmp_path):
    assert read(model, FRAME) == read(model, labelled_set()) == ROWS
    labelled_set().to_json(file := tmp_path / "numbers.jsonl")
    with pytest.raises(trainnb.TrainnbError, match="numbers.jsonl, line 1, word 1: the tags are numbers"):
        read(model, file)
    assert read(model, file, {"task.tag_names": NAMES}) == ROWS


@pytest.mark.parametrize(
    "names",
    [
        "eng.train eng.testa eng.testb",
        "x-ud-train.conllu x-ud-dev.conllu x-ud-test.conllu",
        "train.tsv devel.tsv test.tsv",
    ],
)
def test_the_splits_of_a_folder(names, model, tmp_path):
    for ours, name in zip(("train", "dev", "test"), names.split(), strict=True):
        shutil.copy(SAMPLE / f"{ours}.conll", tmp_path / name)
    (tmp_path / "README.txt").write_text("Some words about the data.")
    summary, plain = inspect(tagging_job(model, data=tmp_path)), inspect(tagging_job(model))
    assert (summary.rows, summary.fingerprints) == ({"train": 120, "validation": 20, "test": 10}, plain.fingerprints)
    assert [one for one in summary.findings if one.level != "note"] == []


def write_tags(path, *lines):
    rows = [([f"w{row}{at}" for at in range(len(line.split()))], line.split()) for row, line in enumerate(lines)]
    path.write_text(conll(rows=rows))
    return path


@pytest.mark.parametrize(
    ("scheme", "good", "bad", "message"),
    [
        ("iob2", "B-A I-A O", "O I-A O", 'line 14: "I-A" continues an entity that has not begun'),
        ("iob2", "B-A I-A B-C", "B-A I-C O", 'line 14: "I-C" continues'),
        ("iob2", "B-A I-A O", "B-A 0 O", 'line 14: the tag "0" is neither "O" nor'),
        ("iob2", "B-A I-A O", "O b-A O", 'line 14: the tag "b-A" is neither "O" nor'),
        ("iob2", "B-A O B-C", "O O S-A", 'line 15: "S-A" is not a tag of this scheme'),
        ("iob2", "B I O", "I O O", 'line 13: "I" continues'),
        ("iob1", "I-A B-A I-C", "O B-A O", 'line 14: "B-A" does not follow'),
        ("bioes", "B-A E-A S-C", "O B-A I-A", 'line 15: the entity of "I-A" is not closed'),
        ("bioes", "B-A M-A E-A", "O O E-A", 'line 15: "E-A" continues'),
        ("bioes", "B-A L-A U-A", "B-A U-A O", 'line 14: the entity of "B-A" is not closed'),
    ],
)
def test_a_malformed_sequence_is_named(scheme, good, bad, message, model, tmp_path):
    assert prepare(tagging_job(model, data=write_tags(tmp_path / "good.conll", *[good] * 4))).tags.scheme == scheme
    job = tagging_job(model, data=write_tags(tmp_path / "bad.conll", *[good] * 3, bad), run_dir=tmp_path / "run")
    with pytest.raises(trainnb.TrainnbError, match=re.escape(f"bad.conll, {message}")):
        trainnb.train(job)
    if "neither" not in message:
        assert any(message in one for one in messages(model, job.data, "warning", {"task.strict_tags": False}))


def test_parts_of_speech_are_scored_by_word(model, tmp_path):
    data = write_tags(tmp_path / "pos.conll", "NN NN VBZ -LRB-", "S I NN .")
    assert prepare(tagging_job(model, data=data)).tags.scheme == "plain"
    scores = entity_scores([("NN NN VBZ NNS".split(), "NN NNS VBZ NNS".split())], "plain")
    assert scores["f1"] == scores["accuracy"] == 0.75


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "to O\nNew York B-LOC\nnow O\n", "a.conll, line 2: 'New York B-LOC' has 3 column"),
        ("a.conll", "to O\n#ferry\nnow O\n", "a.conll, line 2: '#ferry' has 1 column"),
        ("a.conll", "to\nOslo\n\nnow\n", "a.conll, line 1: the tags are missing"),
        ("a.conll", "\n \n", "a.conll is empty"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "a.jsonl, line 1: 2 tokens have 1 tags"),
        ("a.jsonl", '{"tokens": ["a", "b"], "tags": ["O", null]}', "a.jsonl, line 1, word 2: None is among the tags"),
        ("a.jsonl", '{"tokens": ["\\ud83d"], "tags": ["O"]}', "a.jsonl, line 1: has half of a"),
        ("a.jsonl", '{"tokens": ["a"], "spans": []}', "no column 'ner_tags' or 'tags'"),
    ],
)
def test_a_broken_row_is_named(name, content, message, model, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(trainnb.TrainnbError, match=re.escape(message)):
        read(model, tmp_path / name)


def test_the_audit(model, tmp_path):
    train = [{"tokens": words, "tags": tags} for words, tags in ROWS]
    write_rows(tmp_path / "train.jsonl", [*train, {"tokens": ["Kiel"], "tags": ["B-loc"]}])
    write_rows(tmp_path / "dev.jsonl", [*train[:2], {"tokens": ["Осло"] * 9, "tags": ["B-CITY"] * 9}])
    write_rows(tmp_path / "test.jsonl", [{"tokens": ["a"], "tags": ["O"]}, {"tokens": ["b"]}])
    expected = [
        'train.jsonl, line 21, word 1: "loc" looks like "LOC"',
        'dev.jsonl, line 3, word 1: validation has tags that the model cannot give: "B-CITY"',
        "2 of the 3 sentences of validation (66.7%) overlap",
        'Every tag of test is "O"',
        "No tags in 1 sentences of test; the first is test.jsonl, line 2",
        "of the words of validation are unknown",
    ]
    found = messages(model, tmp_path, "warning")
    assert len(found) == len(expected) and all(part in whole for part, whole in zip(expected, found, strict=True))
    with pytest.raises(trainnb.TrainnbError, match="'B-PRE', which is not a class"):
        inspect(tagging_job(model, {"task.class_weights": {"B-PRE": 2}}))


def test_the_preview_keeps_text_as_text(model, tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"tokens": ["<script>", "x"], "tags": ["B-<b>", "O"]}] * 3)
    page = trainnb.preview(tagging_job(model, data=data))._repr_html_()
    assert "&lt;script&gt; (&lt;b&gt;)" in page and "<script>" not in page and "&lt;b&gt; 2" in page


@pytest.mark.parametrize("tags", ["O B-A I-A B-x-y I-x-y", "O B-A I-A E-A S-A B-C I-C E-C S-C", "O B I"])
def test_the_scores_are_those_of_seqeval(tags):
    """Also for sequences that keep to no scheme, as a model's may."""
    from seqeval import metrics

    rng, tags = random.Random(0), tags.split()
    true = [rng.choices(tags, k=rng.randint(1, 12)) for _ in range(300)]
    predicted = [[tag if rng.random() < 0.8 else rng.choice(tags) for tag in row] for row in true]
    ours = entity_scores(zip(true, predicted, strict=True), "iob2")
    for name in ("f1", "precision", "recall", "accuracy"):
        assert ours[name] == pytest.approx(getattr(metrics, f"{name}_score")(true, predicted), abs=1e-12)
    report = metrics.classification_report(true, predicted, output_dict=True)
    for name, scores in ours["by_class"].items():
        theirs = report["_" if name == "entity" else name]
        assert [scores["f1"], scores["support"]] == pytest.approx([theirs["f1-score"], theirs["support"]])


@pytest.mark.slow
def test_wnut17_has_its_published_sizes(shared, model):
    data = prepare(tagging_job(model, data=shared / "data/wnut17"))
    sizes = {name: (len(store), len(store.labels)) for name, store in data.splits.items()}
    assert sizes == {"train": (3394, 62730), "validation": (1009, 15733), "test": (1287, 23394)}
    assert (len(data.tags.names), data.tags.scheme) == (13, "iob2")
