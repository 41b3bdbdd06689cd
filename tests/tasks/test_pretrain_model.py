"""The pretraining model computes what transformers' does, from any source of weights."""

import copy
import json
import os

import pytest
import torch
import torch.nn.functional as F
from pretrain_fixtures import SIZES, pretrain_job, shard_columns, write_shard, write_shards
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer, BertConfig, BertForMaskedLM, BertForPreTraining

import trainnb
from trainnb.common.errors import TrainnbError
from trainnb.models.weights import fill, meta_parameters
from trainnb.tasks.pretrain.data.model_config import checked_config
from trainnb.tasks.pretrain.inference import load_model
from trainnb.tasks.pretrain.model.heads import Pretrainer, pretraining_config, stock_model
from trainnb.tasks.pretrain.prepare import inspect, load
from trainnb.tasks.pretrain.task import make_task

COLUMNS = {name: torch.from_numpy(values).long() for name, values in shard_columns(12).items()}
ROWS = {"input_ids": "input_ids", "attention_mask": "input_mask", "token_type_ids": "segment_ids"}
INPUTS = {argument: COLUMNS[name] for argument, name in ROWS.items()}
LABELS = torch.full((12, 16), -100).scatter(1, COLUMNS["masked_lm_positions"], COLUMNS["masked_lm_ids"])
LABELS[:, 0] = -100
PATHS = {
    "packed": {},
    "checkpointed": {"activation_checkpointing": True},
    "stock": {"fast_path": False, "activation_checkpointing": True},
    "fixed": {"fixed_shapes": True},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"))]


@pytest.fixture
def build(tmp_path):
    write_shard(write_shards(tmp_path / "data", sizes=()) / "training.hdf5", shard_columns(12))

    def make(overrides=None, **parameters):
        task = make_task(pretrain_job(tmp_path / "data", overrides, **parameters), tmp_path / "run")
        with meta_parameters():
            model = task.build_model()
        fill(model, task.initial_weight)
        return task, model

    return make


def mean_loss(task, model, device="cpu"):
    batch = task.splits["train"].batch(torch.arange(12).numpy(), None)
    inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.inputs.items()}
    return sum(value / batch.targets[term] for term, value in task.loss(model.to(device), inputs).items()).cpu()


def twin(model, kind=BertForPreTraining):
    stock = kind(copy.deepcopy(model.config))
    stock.load_state_dict(model.state_dict())
    return stock


def assert_same_gradients(loss, model, expected, stock):
    torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
    loss.backward()
    expected.backward()
    ours, theirs = ({name: p.grad.cpu() for name, p in each.named_parameters()} for each in (model, stock))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", PATHS)
def test_losses_and_gradients_equal_bert_for_pretraining(path, device, build):
    task, model = build(**PATHS[path])
    stock = twin(model)
    expected = stock(**INPUTS, labels=LABELS, next_sentence_label=COLUMNS["next_sentence_labels"]).loss
    assert_same_gradients(mean_loss(task, model, device), model, expected, stock)


@pytest.mark.parametrize("path", ["checkpointed", "stock"])
def test_checkpointed_layers_run_again_in_the_backward_pass(path, build):
    task, model = build(**PATHS[path])
    calls = []
    model.bert.encoder.layer[0].attention.self.query.register_forward_hook(lambda *_: calls.append(1))
    mean_loss(task, model).backward()
    assert len(calls) == 2


def test_without_next_sentences_they_equal_bert_for_masked_lm(build):
    task, model = build({"task.next_sentence": False})
    stock = twin(model, BertForMaskedLM)
    assert_same_gradients(mean_loss(task, model), model, stock(**INPUTS, labels=LABELS).loss, stock)


@pytest.mark.parametrize("path", ["packed", "fixed"])
def test_scores_equal_those_of_the_stock_logits(path, build):
    task, model = build(**PATHS[path])
    records = task.predict(model, task.splits["train"].batch(torch.arange(12).numpy(), None).inputs, bool)
    scores, truth = task.score("train", records), COLUMNS["next_sentence_labels"]
    stock = twin(model)(**INPUTS, labels=LABELS, next_sentence_label=truth)
    assert scores["loss"] == pytest.approx(stock.loss.item(), abs=1e-5)
    assert [n for record in records for n in record["predicted"]] == stock[1].argmax(-1)[LABELS >= 0].tolist()
    assert scores["next_sentence_accuracy"] == pytest.approx((stock[2].argmax(-1) == truth).float().mean().item())


def summed_logits(stock):
    """The 1.5B layout, written out on padded rows with transformers' own attention."""
    hidden, total = stock.bert.embeddings(INPUTS["input_ids"], INPUTS["token_type_ids"]), 0
    for layer in stock.bert.encoder.layer:
        context = layer.attention.self(hidden, INPUTS["attention_mask"].bool()[:, None, None, :])[0]
        total = total + layer.attention.output.dense(context)
        total = total + layer.output.dense(layer.intermediate(layer.attention.output.LayerNorm(total)))
        hidden = layer.output.LayerNorm(total)
    return stock.cls(hidden, stock.bert.pooler(hidden))


@pytest.mark.parametrize("path", PATHS)
def test_the_large_layout_equals_its_definition(path, build):
    task, model = build({"architecture.layer_norm_large_model": True}, **PATHS[path])
    logits, following = summed_logits(stock := twin(model))
    expected = F.cross_entropy(logits.mT, LABELS) + F.cross_entropy(following, COLUMNS["next_sentence_labels"])
    assert_same_gradients(mean_loss(task, model), model, expected, stock)


def test_the_large_layout_reloads_with_the_same_logits_and_never_as_post_norm(build, tmp_path):
    task, model = build({"architecture.layer_norm_large_model": True})
    (folder := tmp_path / "model").mkdir()
    task.export(folder)
    save_file(dict(model.named_parameters()), folder / "model.safetensors")
    torch.testing.assert_close(load_model(folder).logits(**INPUTS), summed_logits(twin(model)))
    torch.testing.assert_close(mean_loss(*build(model=folder, seed=5)), mean_loss(task, model))
    with pytest.raises(ValueError, match="bert-residual-sum"):
        AutoConfig.from_pretrained(folder)


@pytest.mark.parametrize("name, millions", [("bert-large-two-phase", 336), ("bert-1.5b-gaudi", 1530)])
def test_full_size_presets_build_on_the_meta_device(name, millions):
    with torch.device("meta"):
        model = Pretrainer(stock_model(pretraining_config(checked_config(trainnb.preset(name)), next_sentence=True)))
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(millions, abs=1)


def test_full_size_presets_are_planned_without_data_or_accelerator():
    def plans(name, overrides=None):
        fields = ("global_batch_size", "micro_batch_size", "accumulation_steps", "learning_rate", "total_steps")
        every = trainnb.check(trainnb.preset(name, overrides=overrides)).plan.each_phase
        return [tuple(getattr(plan, field) for field in fields) for plan in every]

    published = {"micro_batch_size": 16, "later_phases.0.micro_batch_size": 4}
    assert plans("bert-large-two-phase", published) == [(65536, 16, 128, 6e-3, 7038), (32768, 4, 256, 4e-3, 1563)]
    assert plans("bert-1.5b-gaudi") == [(12288, 8, 48, 1.5e-3, 155000)]


def nvidia_checkpoint(folder, extra=None, **options):
    """A padded vocabulary, `dense_act` names, and a pickled DataLoader, as in the real files."""
    folder.mkdir()
    (folder / "bert_config.json").write_text(json.dumps(SIZES))
    stock = BertForPreTraining(BertConfig(**{**SIZES, "vocab_size": 64})).half()
    state = stock.state_dict()
    for part in ("intermediate", "pooler", "transform"):
        state = {name.replace(f"{part}.dense.", f"{part}.dense_act."): value for name, value in state.items()}
    loader = torch.utils.data.DataLoader(list(shard_columns(3).values()), shuffle=True)
    content = {"model": state, "optimizer": {}, "files": [0, "a.hdf5"], "epoch": 0, "data_loader": extra or loader}
    torch.save(content, folder / "ckpt_7038.pt", **options)
    return folder / "ckpt_7038.pt", stock


@pytest.mark.parametrize("zipped", [True, False])
def test_a_job_starts_from_nvidias_checkpoint(zipped, build, tmp_path):
    path, stock = nvidia_checkpoint(tmp_path / "results", _use_new_zipfile_serialization=zipped)
    _, model = build(model=path)
    for name, parameter in model.named_parameters():
        assert parameter.equal(stock.get_parameter(name)[: len(parameter)].float()), name
    with pytest.raises(TrainnbError, match="Name the checkpoint: .*ckpt_7038.pt"):
        inspect(pretrain_job(tmp_path / "data", model=path.parent))
    for change, expected in [({"hidden_size": 20}, "has the shape"), ({"num_hidden_layers": 1}, "has 2 layers")]:
        path.with_name("bert_config.json").write_text(json.dumps({**SIZES, **change}))
        with pytest.raises(TrainnbError, match=f"ckpt_7038.pt {expected}"):
            build(model=path)


def test_a_checkpoint_runs_no_code(build, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path, _ = nvidia_checkpoint(tmp_path / "results", MakesFolder())
    with pytest.raises(TrainnbError, match="without running code"):
        build(model=path)
    assert not (tmp_path / "made").exists()


def test_a_folder_gives_its_weights_or_only_its_configuration(build, tmp_path):
    stock, name = BertForPreTraining(BertConfig(**SIZES)), "bert.encoder.layer.1.output.dense.weight"
    stock.save_pretrained(tmp_path / "bert")
    assert build(model=tmp_path / "bert")[1].get_parameter(name).equal(stock.get_parameter(name))
    new = build()[1].get_parameter(name)
    assert build({"task.new_weights": True}, model=tmp_path / "bert")[1].get_parameter(name).equal(new)
    assert build(model=tmp_path / "bert" / "config.json")[1].get_parameter(name).equal(new)


def test_a_faulty_bert_config_is_named_by_the_check(tmp_path):
    def findings(**changes):
        values = {key: value for key, value in {**SIZES, **changes}.items() if value is not None}
        (file := tmp_path / "bert_config.json").write_text(json.dumps(values))
        job = pretrain_job(write_shards(tmp_path / "data"), model=file)
        return "\n".join(map(str, trainnb.check(job).findings)).replace(f"{tmp_path}/", "")

    assert "error" not in findings() and "bert_config.json" not in findings()
    assert "error: bert_config.json has hidden_act='gleu'" in findings(hidden_act="gleu")
    assert "error: bert_config.json has hidden_dropout_prob=10" in findings(hidden_dropout_prob=10)
    assert "error: bert_config.json has hidden_size='18'" in findings(hidden_size="18")
    assert "warning: bert_config.json has no num_hidden_layers" in findings(num_hidden_layers=None, num_layers=2)


@pytest.mark.parametrize("lowercase", [True, False])
def test_transformers_reads_the_saved_tokenizer_alike(lowercase, tmp_path):
    vocabulary = load(trainnb.preset("bert-tiny", overrides={"task.lowercase": lowercase}), tmp_path).vocabulary
    pair = "The Baker of Ashford bakes [MASK]; café 你好.", "On Monday"
    ours, theirs = vocabulary.tokenizer().encode(*pair), AutoTokenizer.from_pretrained(tmp_path / "tokenizer")(*pair)
    assert (ours.ids, ours.type_ids) == (theirs["input_ids"], theirs["token_type_ids"])
