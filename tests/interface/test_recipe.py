"""The classification recipes and the command line, as a user runs them."""

import io
import json
import subprocess
from contextlib import redirect_stdout

import pytest
import yaml
from helpers import REPOSITORY, command, read_lines

import trainnb
from trainnb.cli.main import main
from trainnb.config.presets import PARAMETERS
from trainnb.config.registry import preset_files
from trainnb.tasks.classify.prepare import inspect

RECIPE = REPOSITORY / "recipes/tnews.ipynb"


def flags(**parameters):
    return [word for name, value in parameters.items() for word in ("-p", name, value)]


def check(*arguments):
    with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as end:
        main(["check", *map(str, arguments), "--json"])
    return end.value.code, json.loads(printed.getvalue())


@pytest.mark.slow
def test_papermill_on_real_tnews_leaves_the_documented_files(shared, tiny_bert, tmp_path):
    sizes = dict(max_train_examples=40, max_eval_examples=30, epochs=1, global_batch_size=16, learning_rate="1e-3")
    # No output path, as in a batch script: the notebook goes to standard output, and nothing else may.
    arguments = flags(data=shared / "data/tnews", model=tiny_bert, **sizes)
    done = command("papermill", RECIPE, *arguments, cwd=tmp_path, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    outputs = [output for cell in json.loads(done.stdout)["cells"] for output in cell.get("outputs", ())]
    assert sum("image/png" in output.get("data", ()) for output in outputs) >= 2
    assert not any("application/vnd.jupyter.widget-view+json" in output.get("data", ()) for output in outputs)
    assert "finished, update 3 of 3" in done.stderr

    (folder,) = tmp_path.glob("runs/tnews-*")
    assert yaml.safe_load((folder / "config.yaml").read_text())["format_version"] == 1
    assert (
        json.loads((folder / "status.json").read_text()).items()
        >= {"state": "finished", "step": 3, "error": None}.items()
    )
    *steps, evaluation = read_lines(folder / "metrics.jsonl")
    assert [(line["step"], line["samples"]) for line in steps] == [(1, 16), (2, 16), (3, 8)]
    assert all(line.keys() >= {"loss", "learning_rate", "grad_norm", "step_seconds", "tokens"} for line in steps)
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["eval"]["examples"], summary["eval"]["accuracy"]) == (30, evaluation["eval"]["accuracy"])
    assert summary["samples_per_second"] == pytest.approx(8 / steps[2]["step_seconds"])
    predictions = read_lines(folder / "predictions.jsonl")
    assert [line["id"] for line in predictions] == list(range(30))
    assert all("100" <= line["label"] <= "116" for line in predictions)
    assert len(json.loads((folder / "model/config.json").read_text())["id2label"]) == 15


@pytest.mark.parametrize(("problem", "outputs"), [("single_label", 3), ("multi_label", 4), ("regression", 1)])
def test_the_sample_of_reviews_serves_each_problem(problem, outputs, tiny_bert):
    summary = inspect(trainnb.preset("classify", model=tiny_bert, overrides={"task.problem": problem}))
    assert (summary.rows, summary.sizes) == ({"train": 128, "validation": 32}, {"num_labels": outputs})
    assert [finding for finding in summary.findings if finding.level != "note" and finding.field != "model"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (dict(learning_rat=3), "Did you mean learning_rate?"),
        (dict(processes=4, global_batch_size=2), "global_batch_size=2 is less than the 4 workers"),
    ],
)
def test_a_mistake_stops_the_notebook_before_training(parameters, message, tiny_bert, tmp_path):
    done = command("papermill", RECIPE, "out.ipynb", *flags(model=tiny_bert, **parameters), cwd=tmp_path)
    assert done.returncode and message in done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("recipe", [path for path in RECIPE.parent.glob("*.ipynb") if path.stem != "throughput"])
def test_every_training_recipe_takes_the_common_parameters(recipe):
    (cell,) = [
        cell for cell in json.loads(recipe.read_text())["cells"] if "parameters" in cell["metadata"].get("tags", ())
    ]
    values = {}
    exec("".join(cell["source"]), {}, values)
    assert values.keys() == set(PARAMETERS)
    assert [name for name, value in values.items() if value is not None] in (["preset"], [])


@pytest.mark.parametrize("name", preset_files())
def test_a_saved_preset_is_the_same_job(name, tmp_path):
    trainnb.save_job(trainnb.preset(name), tmp_path / "job.yaml")
    assert trainnb.load_job(tmp_path / "job.yaml") == trainnb.preset(name)


@pytest.mark.slow
def test_check_plans_the_full_size_job(shared):
    found = json.loads(command("trainnb", "check", "tnews-3.9b", "--json", check=True).stdout)
    assert "data" in [finding["field"] for finding in found["findings"]]
    expected = dict(nodes=1, processes=4, global_batch_size=64, micro_batch_size=16, accumulation_steps=1)
    assert found["plan"].items() >= dict(expected, zero_stage=3, precision="fp16", total_steps=None).items()
    assert found["deepspeed"]["zero_optimization"]["reduce_bucket_size"] == 2560**2
    assert check("tnews-3.9b", *flags(data=shared / "data/tnews"))[1]["plan"]["total_steps"] == 800 * 7
    with pytest.raises(trainnb.TrainnbError, match="data is not set"):
        trainnb.train(trainnb.preset("tnews-3.9b"))


@pytest.mark.parametrize(
    ("name", "value", "field"),
    [
        ("epochs", "many", "epochs"),
        ("zero_stage", "4", "zero_stage"),
        ("data", "./nowhere", "data"),
        ("sed", "1", "sed"),
    ],
)
def test_check_names_the_field(name, value, field, tiny_bert):
    code, found = check("tnews", *flags(model=tiny_bert, **{name: value}))
    assert (code, found["findings"][0]["level"], found["findings"][0]["field"]) == (1, "error", field)


def test_fp16_is_refused_on_a_cpu(tiny_job, tmp_path):
    with pytest.raises(trainnb.TrainnbError, match="fp16 needs an accelerator"):
        trainnb.train(tiny_job(tmp_path / "run", precision="fp16"))


def test_check_reads_a_deepspeed_json(shared):
    code, found = check(shared / "data/ds_configs/llamafactory_z3_offload.json")
    assert (code, found["plan"]["zero_stage"]) == (0, 3)
    assert '"auto"' not in json.dumps(found["deepspeed"])
    assert check(shared / "data/ds_configs/nvme_param_offload_aio.json")[0] == 1
