"""On fake CUDA tensors, a training forward pass makes no blocking copy and reads no value from the device."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import fake_cuda
import numpy as np
import pytest
import torch
from causal_fixtures import causal_job, make_tiny_lm, write_chats
from fake_cuda import DEVICE
from pretrain_fixtures import SIZES, pretrain_job, write_shards
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb
from trainnb.config.registry import task_module
from trainnb.models import packed_attention
from trainnb.tasks.base import BatchSeed
from trainnb.training.runtime.devices import Device

pytestmark = pytest.mark.slow

FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "megatron-bert"]
PACKED = [*FAMILIES, "pretrain", "pretrain-sums", "whisper-shortened"]
CAUSAL = ["llama", "qwen3", "mistral", "gpt2"]
PACKED += CAUSAL
MODELS = [*PACKED, "whisper-full", "ebranchformer"]
# Of torch's own operators only CTC has to wait: its kernel copies the lengths to the device, and blocks.
UNAVOIDABLE = {"ebranchformer": ["ctc_loss"]}


@pytest.fixture(scope="module")
def on_fake_cuda(tmp_path_factory):
    """Calls a function in the process that has the fake device."""
    context, folder = multiprocessing.get_context("spawn"), tmp_path_factory.mktemp("guard")
    with ProcessPoolExecutor(1, context, fake_cuda.install, (folder,)) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def jobs(tiny_job, tiny_bert, tmp_path_factory):
    from transformers import AutoConfig, AutoModel, AutoTokenizer

    folder, tokenizer = tmp_path_factory.mktemp("jobs"), AutoTokenizer.from_pretrained(tiny_bert)
    sizes = {**SIZES, "hidden_size": 16, "max_position_embeddings": 256}
    jobs = {}
    for family in FAMILIES:
        config = AutoConfig.for_model(family, **sizes | {"vocab_size": len(tokenizer), "pad_token_id": 0})
        AutoModel.from_config(config).save_pretrained(folder / family)
        tokenizer.save_pretrained(folder / family)
        jobs[family] = tiny_job(None, model=folder / family)
    shards, clips = write_shards(folder / "shards"), make_corpus(folder / "clips", tones())
    jobs["pretrain"] = pretrain_job(shards, architecture=sizes)
    jobs["pretrain-sums"] = pretrain_job(shards, architecture={**sizes, "layer_norm_large_model": True})
    whisper = {"task.language": "english", "task.encoder_floor_seconds": 0.2}
    whisper = trainnb.preset("whisper-tiny", overrides=whisper, model=make_checkpoint(folder / "whisper"), data=clips)
    jobs["whisper-full"] = trainnb.change(whisper, {"task.shorten_encoder": False})
    jobs["whisper-shortened"] = trainnb.change(whisper, {"task.shorten_encoder": True})
    speech = {"encoder_layers": 2, "decoder_layers": 2, "hidden_size": 16, "num_attention_heads": 2}
    jobs["ebranchformer"] = trainnb.preset("ebranchformer-tiny", overrides={"task.vocab_size": 24}, architecture=speech)
    for kind in CAUSAL:
        jobs[kind] = causal_job(make_tiny_lm(folder / kind, kind), write_chats(folder / "chats"))
    return {name: trainnb.change(job, processes=1, device="cpu", dropout=0.1) for name, job in jobs.items()}


def watch_loss(job, folder, autocast=None, varlen=False, planted=None):
    """One ragged batch goes to the device as the engine sends it, and through the task's `loss`."""
    packed_attention.has_varlen = lambda device, dtype, head_size: varlen and dtype == torch.bfloat16
    task = task_module(job.task.kind, "task").make_task(job, folder)
    model = fake_cuda.move(task.build_model())
    batch = task.splits["train"].batch(np.arange(5), BatchSeed(job.seed, epoch=0, step=1))
    if planted:
        norm = next(module for module in model.modules() if isinstance(module, torch.nn.LayerNorm))
        norm.register_forward_pre_hook(lambda module, inputs: plant(planted, inputs[0]))

    def forward():
        terms = task.loss(model, Device(DEVICE, "nccl").put(batch.inputs))
        assert terms.keys() == task.loss_weights.keys()
        assert all(term.is_cuda and term.requires_grad and term.dtype == torch.float32 for term in terms.values())

    return fake_cuda.watch(forward, autocast=autocast)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_with_padded_attention(on_fake_cuda, jobs, tmp_path, name, autocast):
    waits, _ = on_fake_cuda(watch_loss, jobs[name], tmp_path, autocast)
    assert waits == UNAVOIDABLE.get(name, [])


@pytest.mark.parametrize(("name", "dropout"), [("bert", 0), ("mistral", 0), *((name, 0.1) for name in PACKED)])
def test_with_variable_length_attention(on_fake_cuda, jobs, tmp_path, name, dropout):
    job = trainnb.change(jobs[name], dropout=dropout)
    waits, operators = on_fake_cuda(watch_loss, job, tmp_path, torch.bfloat16, True)
    assert waits == []
    assert ("aten._flash_attention_forward" if dropout or name in CAUSAL else "torch_attn._varlen_attn") in operators


@pytest.mark.parametrize("name", ["bert", "pretrain-sums", "whisper-shortened", "ebranchformer", "llama"])
def test_with_activation_checkpointing(on_fake_cuda, jobs, tmp_path, name):
    waits, _ = on_fake_cuda(watch_loss, trainnb.change(jobs[name], activation_checkpointing=True), tmp_path)
    assert waits == UNAVOIDABLE.get(name, [])


@pytest.mark.parametrize(
    ("name", "reads"), [("bert", True), ("pretrain", True), ("pretrain-sums", False), ("whisper-full", True)]
)
def test_the_stock_forward_pass_does_read(on_fake_cuda, jobs, tmp_path, name, reads):
    """transformers looks at a mask's values to see whether it can be left out. The layout with sums is all ours."""
    waits, _ = on_fake_cuda(watch_loss, trainnb.change(jobs[name], fast_path=False), tmp_path)
    assert waits == ["read by aten._local_scalar_dense.default"] * reads


PLANTED = {
    "item": (lambda x: x.sum().item(), "read"),
    "if": (lambda x: bool(x.any()), "read"),
    "tolist": (lambda x: x.tolist(), "read"),
    "cpu": (lambda x: x.cpu(), "read"),
    "nonzero": (lambda x: x.nonzero(), "read"),
    "mask": (lambda x: x[x > 0], "read"),
    "to": (lambda x: torch.ones(2).to(x.device), "blocking copy"),
    "pinned": (lambda x: torch.ones(2).pin_memory().to(x.device), "blocking copy"),
    "tensor": (lambda x: torch.tensor([1, 2], device=x.device), "blocking copy"),
    "new_tensor": (lambda x: x.new_tensor([1, 2]), "blocking copy"),
    "copy_": (lambda x: x.new_empty(2).copy_(torch.ones(2)), "blocking copy"),
    "pageable": (lambda x: torch.ones(2).to(x.device, non_blocking=True), "copy from pageable memory"),
    "index": (lambda x: x[torch.tensor([0, 0])], "host tensor"),
}


def plant(name, tensor):
    PLANTED[name][0](tensor)


def watch_planted(name):
    return fake_cuda.watch(lambda: plant(name, torch.ones(3, device=DEVICE)))


@pytest.mark.parametrize("planted", PLANTED)
def test_each_way_to_wait_is_seen(on_fake_cuda, planted):
    (wait,), _ = on_fake_cuda(watch_planted, planted)
    assert wait.startswith(PLANTED[planted][1])


@pytest.mark.parametrize("planted", ["item", "to"])
def test_a_wait_planted_in_a_model_is_caught(on_fake_cuda, jobs, tmp_path, planted):
    (wait,), _ = on_fake_cuda(partial(watch_loss, planted=planted), jobs["bert"], tmp_path)
    assert wait.startswith(PLANTED[planted][1])
