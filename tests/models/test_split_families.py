"""Every family of causal models, split over two real workers, against itself in one piece."""

import copy
import tempfile

import pytest
import torch
import torch.distributed as dist
from test_causal_lm import FAST, make_documents, make_model

from trainnb.models.blocks import repeated_layers
from trainnb.models.parallel.collectives import Group
from trainnb.models.parallel.pipeline import Stage
from trainnb.models.parallel.tensor import TensorSplit
from trainnb.tasks.causal_lm.families import WITHOUT_TENSOR_PLAN
from trainnb.tasks.causal_lm.model.forward import losses, tensor_plan, with_fast_path
from trainnb.tasks.causal_lm.model.generation import generate
from trainnb.tasks.causal_lm.model.inputs import context_share, packed_inputs

PROMPTS = [ids.tolist() for ids, _ in make_documents()[:3]]


def answers(model):
    return generate(model.eval(), PROMPTS, stop_ids=[2], max_new_tokens=4, batch_size=3)


def gradients(model):
    return {name: weight.grad for name, weight in model.named_parameters()}


def by_tensor(model, whole, inputs, group):
    split = TensorSplit(model, tensor_plan(model), group)
    for weight, dim in split.dims.items():
        weight.data = group.part(weight.data, dim)
    losses(model, inputs).backward()
    for name, weight in model.named_parameters():
        expected, found = whole.get_parameter(name).grad, weight.grad
        expected = group.part(expected, split.dims[weight]) if weight in split.dims else expected
        yield name, group.total(found) if weight in split.summed else found, expected
    assert answers(model) == answers(whole)


def by_context(model, whole, inputs, group):
    losses(model, context_share(inputs, group)).backward()
    yield from ((name, group.total(found), whole.get_parameter(name).grad) for name, found in gradients(model).items())


def by_pipeline(model, whole, inputs, group):
    blocks = repeated_layers(model)
    stage = Stage([model.get_input_embeddings(), *blocks, model.get_output_embeddings()], blocks, group, torch.float32)
    if group.rank == 0:
        dist.send((sent := stage.train(losses, torch.empty(0), model, inputs)).detach(), 1)
        dist.recv(gradient := torch.empty_like(sent), 1)
        sent.backward(gradient)
    else:
        dist.recv(received := torch.empty(inputs["input_ids"].numel() * model.config.hidden_size), 0)
        stage.train(losses, received.requires_grad_(), model, inputs).backward()
        dist.send(received.grad, 0)
    for name, found in gradients(model).items():
        expected = whole.get_parameter(name).grad
        yield name, group.total(torch.zeros_like(expected) if found is None else found), expected
    assert answers(model) == answers(whole)


def worker(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for family, values in FAST.items():
        start, inputs = make_model(family, values), packed_inputs(make_documents())
        losses(whole := with_fast_path(copy.deepcopy(start)), inputs).backward()
        for way in (by_context, by_pipeline, *[by_tensor] * (family not in WITHOUT_TENSOR_PLAN)):
            print(family, way.__name__, flush=True)
            for name, found, expected in way(
                with_fast_path(copy.deepcopy(start)), whole, inputs, Group(dist.group.WORLD)
            ):
                torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, msg=f"{family}: {name}: {{}}".format)


@pytest.mark.system(reason="sixteen families, each in three ways")
def test_gradients_and_answers_do_not_change():
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(worker, (f"{folder}/store",), nprocs=2)
