"""Values that stored runs depend on, as they were released. None of them may ever be updated to make a test pass."""

import json

import numpy as np
import pytest
from pretrain_fixtures import pretrain_job, shard_columns, write_shard
from pydantic_core import to_jsonable_python
from releases import HERE
from whisper_fixtures import make_checkpoint

import trainnb
from trainnb.cluster.site.files import load_profile
from trainnb.config.fields import marks, walk
from trainnb.config.identity import identity_hash
from trainnb.data.order import derive_seed, micro_batches, shuffled
from trainnb.data.splits import choose_splits
from trainnb.tasks.asr.task import make_task as make_asr_task
from trainnb.tasks.base import BatchSeed
from trainnb.tasks.classify.task import make_task as make_classify_task
from trainnb.tasks.pretrain.data.shuffle import Span, select
from trainnb.tasks.pretrain.task import make_task as make_pretrain_task

HASHES = {
    "bert-1.5b-gaudi": "94fd5b7d",
    "bert-large-two-phase": "7e3dff5a",
    "bert-tiny": "be48ca54",
    "custom": "d6c8a2c1",
    "custom-lm": "5992a846",
    "ebranchformer-small": "7bb6bc47",
    "ebranchformer-tiny": "28f92833",
    "tnews": "96a9640d",
    "tnews-3.9b": "2bf97dc5",
    "whisper-large-v3-ascend": "9c7b67bf",
    "whisper-tiny": "c33e3caf",
}
SAMPLES = {
    "tnews": (
        {
            "train": "f69fb14078affd6bb098c606b5afae6c",
            "validation": "9604b72ac500b0f4b00850d5a92a9a59",
            "test": "ec7fbd38024273b4edf335ed5f345769",
        },
        "tnews-611bd389",
    ),
    "whisper-tiny": (
        {
            "train": "fa9d7ff5dd34435662f0ff41ba99700d",
            "validation": "4a184af66952c2f90a5e1cd964732b92",
            "test": "a15fccd9d183ac9d730a20bb15fbd8dd",
        },
        "whisper-tiny-e3f7b77b",
    ),
    "bert-tiny": (
        {"train": "86086eeb911a722247f275aeef9ab932", "validation": "cc9e8e6eedf1fac77c2fa6d1c4cd0223"},
        "bert-tiny-c3bd00f7",
    ),
    "ebranchformer-tiny": (
        {
            "train": "178f8945aabb4a79bcf210b060f80e73",
            "validation": "4afd1d72519dfb9ba45a586e53d07793",
            "test": "c152f1e3acc565727a9ba4e75328bbd4",
        },
        "ebranchformer-tiny-f694a425",
    ),
}
FIELDS = json.loads((HERE / "released_fields.json").read_text())
"""The default and the role of each field: those of every job, of each task, and of a site profile."""


@pytest.mark.parametrize("name", HASHES)
def test_the_identity_of_a_preset(name):
    assert identity_hash(trainnb.preset(name), {"train": "content"}) == HASHES[name]


def test_what_counts_towards_an_identity():
    def hashed(overrides):
        return identity_hash(trainnb.preset("tnews", overrides=overrides), {"train": "content"})

    assert hashed({"max_steps": 9, "processes": 4, "zero_stage": 3, "data": "elsewhere"}) == HASHES["tnews"]
    assert hashed({"max_steps": 0}) == "3b2b8031"
    assert hashed({"seed": 1, "optimizer.betas": [0.8, 0.9], "task.text_column": "标题"}) == "4ee3f597"


@pytest.mark.parametrize("name", SAMPLES)
def test_the_run_directory_of_an_embedded_sample(name, tiny_bert, tmp_path):
    """A preset that names a model on the hub reads its sample with a tiny one, which the fingerprints do not see."""
    model = tiny_bert if name == "tnews" else None
    if name == "whisper-tiny":
        model = make_checkpoint(tmp_path, max_source_positions=1500, max_target_positions=448)
    check, (fingerprints, directory) = trainnb.check(trainnb.preset(name, model=model)), SAMPLES[name]
    assert check.fingerprints == fingerprints
    assert f"{name}-{identity_hash(trainnb.preset(name), fingerprints)}" == directory
    if model is None:
        assert check.run_dir.path.parts[-2:] == ("runs", directory)


def test_the_fingerprints_of_a_custom_task():
    class Mixed(trainnb.CustomTask):
        name, version = "mixed", 1
        model = collate = loss = None

        def data(self):
            return {"train": [{"text": f"第{row}", "x": np.arange(row), "pair": (row / 4, None)} for row in range(20)]}

    assert trainnb.check(Mixed.attach(trainnb.preset("custom"))).fingerprints == {
        "train": "0739dccd5000aa34cf88fb28e3b27cdc",
        "validation": "d01e9eb69f085e52ef38cd025b829e90",
    }


@pytest.mark.parametrize("group", FIELDS)
def test_defaults_and_roles(group, tmp_path):
    """A file that sets nothing gets the released values, and the identity hash leaves out just those."""
    file = tmp_path / "bare.yaml"
    if group == "site":
        file.write_text("container: {image: name}")
        fields, given = list(walk(load_profile(file))), {"container.image"}
        file.write_text("{}")
        fields += [item for item in walk(load_profile(file)) if item[0] == "container"]
    else:
        file.write_text(f"task: {{kind: {'classify' if group == 'job' else group}}}\nepochs: 1")
        fields, given = list(walk(trainnb.load_job(file))), {"epochs"}
    released = FIELDS[group]
    declared = {
        path: ["required" if field.is_required() else to_jsonable_python(field.default), marks(field)["role"]]
        for path, field, _ in fields
    }
    # As JSON, since a hash tells 1 from 1.0.
    assert {path: json.dumps(declared.get(path)) for path in released} == {
        path: json.dumps(pair) for path, pair in released.items()
    }
    loaded = {path: to_jsonable_python(value) for path, _, value in fields if path in released.keys() - given}
    assert loaded == {path: released[path][0] for path in released.keys() - given}


def test_derive_seed():
    assert [derive_seed(0), derive_seed(42, "order", 0), derive_seed(2**63 - 1, "名", -1)] == [
        4761921975702974394,
        8135689836156478190,
        1789971427533239594,
    ]


def test_the_shuffle():
    assert shuffled(np.arange(10), 10, 42).tolist() == [1, 3, 6, 4, 0, 2, 7, 8, 9, 5]
    assert shuffled(np.arange(3), 3, 0).tolist() == [0, 1, 2]
    assert shuffled(np.array([0, 1, 10**10 - 1]), 10**10, 7).tolist() == [8528441573, 6830739600, 7585760329]


def test_which_worker_takes_which_rows():
    """Dropout is drawn by worker and position, so another division gives other losses."""

    def shares(lengths):
        parts = (micro_batches(np.arange(10, 17), lengths, rank=rank, workers=2, limit=2) for rank in (0, 1))
        return [[batch.tolist() for batch in batches] for batches in parts]

    assert shares(None) == [[[10, 11], [12, 13]], [[14, 15], [16]]]
    assert shares(np.array([3, 9, 3, 5, 9, 1, 4])) == [[[11, 16], [10]], [[14, 13], [12, 15]]]


def epoch(task, number, rows=12):
    return task.splits["train"].order(np.arange(rows), seed=42, epoch=number).tolist()


@pytest.fixture(scope="module")
def classify_task(tiny_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classify")
    return make_classify_task(tiny_job(folder), folder)


def test_the_order_of_an_epoch(classify_task):
    assert epoch(classify_task, 0) == [39, 32, 28, 34, 11, 33, 16, 35, 21, 8, 12, 5]
    assert epoch(classify_task, 3) == [20, 34, 44, 29, 43, 40, 25, 5, 31, 3, 4, 33]


def test_the_order_of_pretraining_windows(tmp_path):
    for name, rows in (("training_0", 10), ("training_1", 7), ("test_0", 3)):
        write_shard(tmp_path / "shards" / f"{name}.hdf5", shard_columns(rows), chunk_rows=2)
    task = make_pretrain_task(pretrain_job(tmp_path / "shards", {"task.shuffle_window": 3}), tmp_path)
    assert epoch(task, 0, 17) == [9, 8, 12, 11, 13, 10, 4, 7, 5, 6, 1, 2, 3, 0, 16, 15, 14]
    assert epoch(task, 3, 17) == [4, 7, 6, 5, 2, 1, 3, 0, 8, 9, 11, 13, 12, 10, 15, 14, 16]


def test_the_order_of_length_pools(tmp_path):
    job = trainnb.preset("ebranchformer-tiny", global_batch_size=2, max_train_examples=17)
    task = make_asr_task(job, tmp_path)
    assert epoch(task, 0, 17) == [2, 9, 11, 0, 10, 4, 16, 6, 5, 3, 13, 7, 1, 12, 15, 8, 14]
    assert epoch(task, 3, 17) == [11, 15, 2, 0, 10, 7, 5, 14, 16, 3, 13, 4, 9, 12, 6, 1, 8]


def test_the_carved_validation_split():
    chosen = choose_splits(trainnb.preset("tnews"), ["train"])
    carved = [0, 16, 34, 46, 47]
    assert chosen["validation"].rows(50).tolist() == carved
    assert chosen["train"].rows(50).tolist() == [row for row in range(50) if row not in carved]
    assert chosen["validation"].rows(40_000)[-3:].tolist() == [39978, 39988, 39996]


def test_the_validation_split_carved_from_shards():
    chosen = choose_splits(trainnb.preset("bert-tiny"), ["train"])
    spans = select([Span(name, 0, 10, 2) for name in "abcdefghijklmnopqrstuvwxy"], chosen["validation"])
    assert [(span.path, span.start, span.stop) for span in spans] == [("a", 5, 10), ("d", 0, 10), ("w", 0, 10)]


@pytest.fixture
def numpy_seeds(monkeypatch):
    """The seeds of numpy's generators. These are pinned in place of the numbers drawn, which are numpy's affair."""
    seeds, make = [], np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: seeds.append(seed) or make(seed))
    return seeds


def test_the_seeds_of_sentence_pairs_and_masks(numpy_seeds, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINNB_CACHE", str(tmp_path / "cache"))
    task = make_pretrain_task(trainnb.preset("bert-tiny"), tmp_path)
    assert numpy_seeds == [8117395995176255771]
    numpy_seeds.clear()
    task.splits["train"].batch(np.array([5, 0]), BatchSeed(42, 1, 7))
    assert numpy_seeds == [981122546907752148, 1469335022303076133]
    numpy_seeds.clear()
    task.splits["validation"].batch(np.array([5]), None)
    assert numpy_seeds == [894155172517861144]


def test_the_seed_of_a_new_weight(classify_task):
    import torch

    expected = torch.empty(3, 18).normal_(0, 0.2, generator=torch.Generator().manual_seed(2347665406875571747))
    torch.testing.assert_close(classify_task.initial_weight("classifier.weight", (3, 18)), expected)
