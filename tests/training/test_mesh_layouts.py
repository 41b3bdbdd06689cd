"""FSDP2, and tensor, context and pipeline parallelism, against one process: losses, norms, weights and scores."""

import pytest
from helpers import REPOSITORY, assert_same_training, command, losses, make_tiny_bert
from mesh_fixtures import THOROUGH, assert_same_results, mesh_job, on_mesh

import trainnb


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The run of one process."""
    runs = {}

    def reference(name):
        if name not in runs:
            folder = tmp_path_factory.mktemp("mesh")
            runs[name] = trainnb.train(trainnb.change(mesh_job(name, folder), run_dir=folder / "one"))
        return runs[name]

    return reference


def case(name, processes, more=None, marks=THOROUGH, **sizes):
    words = [name, str(processes), *(f"{kind}={size}" for kind, size in sizes.items()), *(more or ())]
    return pytest.param(name, processes, more, sizes, id="-".join(words), marks=marks)


AGAIN, SLOW = {"activation_checkpointing": True}, pytest.mark.slow
CASES = [
    case("llama", 2, fsdp=True, marks=SLOW),
    case("llama", 2, tensor=2, marks=SLOW),
    case("llama", 2, context=2, marks=SLOW),
    case("llama", 2, pipeline=2, marks=SLOW),
    case("llama", 4, fsdp=2),
    case("llama", 4, AGAIN, tensor=2, pipeline=2),
    case("llama+lora", 4, tensor=2, fsdp=True),
    case("llama+lora", 4, AGAIN, pipeline=2, fsdp=True),
    case("qwen3", 4, tensor=2),
    case("mistral", 4, AGAIN, context=2, fsdp=True),
    case("gpt2", 4, pipeline=2, context=2),
    case("bert", 3, fsdp=True),
    case("bert", 4, AGAIN, tensor=2, fsdp=True),
    case("whisper", 2, fsdp=True),
    case("whisper", 2, tensor=2),
    case("whisper", 2, context=2),
    case("whisper+short", 2, tensor=2),
    case("whisper+short", 2, AGAIN, context=2),
    case("whisper+short", 4, AGAIN, pipeline=4),
    case("whisper+frozen", 2, pipeline=2),
]


@pytest.mark.parametrize(("name", "processes", "more", "sizes"), CASES)
def test_a_mesh_equals_one_process(name, processes, more, sizes, reference, tmp_path):
    job = on_mesh(reference(name).job, tmp_path / "run", processes, more, **sizes)
    run = trainnb.train(job)
    assert_same_results(run, reference(name))
    assert run.summary["parallel"] == trainnb.check(job).plan.as_dict()["parallel"]
    assert {kind: run.summary["parallel"][kind] for kind in sizes if sizes[kind] is not True}.items() <= sizes.items()


@THOROUGH
def test_whisper_on_all_three_axes_through_papermill(reference, tmp_path):
    one = reference("whisper+heads")
    trainnb.save_job(on_mesh(one.job, tmp_path / "run", 8, tensor=2, pipeline=2, context=2), tmp_path / "job.yaml")
    ended = command(
        "papermill", REPOSITORY / "recipes/whisper.ipynb", "out.ipynb", "-p", "config", "job.yaml", cwd=tmp_path
    )
    assert ended.returncode == 0, ended.stderr
    assert_same_results(run := trainnb.Run(tmp_path / "run"), one)
    assert run.summary["parallel"] == {"data": 1, "tensor": 2, "pipeline": 2, "context": 2, "fsdp": False}


@THOROUGH
def test_tensor_parallelism_with_onednn(reference, tmp_path, monkeypatch):
    one = reference("llama+wide")
    monkeypatch.setenv("TRAINNB_ONEDNN", "1")
    assert_same_results(trainnb.train(on_mesh(one.job, tmp_path / "run", 2, tensor=2)), one)


@THOROUGH
def test_a_classifier_on_a_tensor_group(tiny_job, tmp_path):
    model = make_tiny_bert(tmp_path / "model", intermediate_size=32)
    job = tiny_job(tmp_path / "one", model=model, max_steps=4)
    assert_same_training(trainnb.train(on_mesh(job, tmp_path / "run", 2, tensor=2)), trainnb.train(job))


@THOROUGH
@pytest.mark.parametrize(
    "sizes", [{"tensor": 2, "fsdp": True}, {"pipeline": 2, "context": 2}, {"tensor": 2, "pipeline": 2}], ids=str
)
def test_bf16_follows_fp32(sizes, reference, tmp_path):
    one = reference("llama")
    run = trainnb.train(on_mesh(one.job, tmp_path / "run", 4, {"precision": "bf16"}, **sizes))
    assert losses(run) != losses(one)
    assert run.metrics[["loss", "grad_norm"]].dropna().to_numpy() == pytest.approx(
        one.metrics[["loss", "grad_norm"]].dropna().to_numpy(), rel=0.02
    )
