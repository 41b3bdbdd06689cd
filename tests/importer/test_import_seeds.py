"""The five original scripts: their plans, their faults, and how their jobs differ from the full-size presets."""

import json
import shutil

import pytest

import trainnb
from trainnb.config.changes import phases
from trainnb.config.fields import walk
from trainnb.config.files import load_preset

PLAN = ["nodes", "processes", "global_batch_size", "micro_batch_size", "accumulation_steps", "zero_stage", "precision"]


@pytest.fixture
def original(shared, tmp_path, monkeypatch):
    """Imports the script with this number, from a folder that also holds `files`."""
    monkeypatch.chdir(tmp_path)

    def original(number, files=None, **options):
        shutil.copy(next((shared / "seeds").glob(f"{number:03d}_*")), "train.sh")
        for name, content in (files or {}).items():
            (tmp_path / name).write_text(json.dumps(content))
        return trainnb.import_script("train.sh", **options)

    return original


def sizes(plan):
    return [plan[key] for key in [*PLAN, "learning_rate", "total_steps"]]


def faults(imported):
    """The errors and warnings, by line."""
    messages = [item.message.split(": ", 1) for item in imported.findings if item.level != "note"]
    return {int(line.removeprefix("line ")): message for line, message in messages}


def assert_differs_only_by(job, preset, reasons):
    """`reasons` maps each reason to the fields that it explains. Every difference needs one, and none is left over."""
    different, reasons = set(), {"Every preset is set up for speed on a GPU": "tf32 loader_workers", **reasons}
    for ours, theirs in zip(phases(job), phases(load_preset(preset)), strict=True):
        different |= {
            path for (path, _, one), (_, _, other) in zip(walk(ours), walk(theirs), strict=True) if one != other
        }
    assert different - {"preset"} == {path for paths in reasons.values() for path in paths.split()}


def test_tnews_under_lightning(original):
    imported = original(0)
    assert sizes(imported.plan) == [1, 4, 64, 16, 1, 3, "fp16", 1e-5, None]
    found = faults(imported)
    assert sorted(found) == [23, 123, 141] and found[23].startswith("ZERO_STAGE=2 is set but never used")
    assert (
        found[141] == "--gradient_clip_val 0.1 conflicts with DeepSpeed's gradient_clipping=1.0 (line 46), which wins."
    )
    assert any(item.message.startswith("line 65") and "old name" in item.message for item in imported.findings)
    assert any("the image needs Python 3.11" in item.message for item in imported.findings)
    site = imported.profile
    assert (site.container.runtime, site.accelerators, site.cpus_per_node, imported.unread) == (
        "singularity",
        4,
        64,
        (),
    )
    reasons = {
        "The script has its site's paths, and the preset a hub model with its sizes": "data model architecture run_dir",
        "The preset finds the columns by their usual names": "task.text_column task.label_column task.id_column",
        "The script logs at Lightning's default interval": "log_every",
        "The preset lets bucket sizes follow from the model's width": "deepspeed.extra",
        "The preset fits its micro-batch to the GPU": "micro_batch_size",
    }
    assert_differs_only_by(imported.job, "tnews-3.9b", reasons)


def test_bert_on_gaudi(original):
    alone = original(1)
    assert sizes(alone.plan) == [None] * 7 + [1.5e-3, 155_000]
    found = faults(alone)
    assert "timestamped" in found[55] and "1,000,000" in found[68] and "pipefail" in found[78]
    assert {9, 13, 14, 24, 26, 35} <= {item.line for item in alone.unread}

    config = {"train_batch_size": 12288, "train_micro_batch_size_per_gpu": 8, "gradient_clipping": 1.0}
    config |= {"bf16": {"enabled": True}, "zero_optimization": {"stage": 1}}
    files = {
        "deepspeed_config_bert_1.5b.json": config,
        "bert_1.5b_config.json": load_preset("bert-1.5b-gaudi").architecture,
    }
    imported = original(1, files, variables={"OMPI_MCA_orte_set_default_slots": 8}, nodes=4)
    assert sizes(imported.plan) == [4, 8, 12288, 8, 48, 1, "bf16", 1.5e-3, 155_000]
    reasons = {
        "The script has its site's paths": "data",
        "The preset fixes the interval that is longer than the run": "checkpoint_every",
        "The script never evaluates": "eval_every max_eval_examples splits.validation_fraction",
    }
    assert_differs_only_by(imported.job, "bert-1.5b-gaudi", reasons)


def test_speech_recognition_on_four_nodes(original):
    imported = original(2)
    assert sizes(imported.plan) == [4, 8, 2048, 64, 1, None, "bf16", 1e-3, None]
    found = faults(imported)
    assert sorted(found) == [10, 25] and "no resume" in found[10] and "128 cores" in found[25]
    site = imported.profile
    assert (site.partition, site.time, site.setup[-1]) == ("qgpu", "2-00:00:00", "source activate loco_asr")

    steps = [{"name": "transforms.SpeedPerturbation", "params": {"factors": [0.9, 1.1]}}]
    steps += [{"name": "augmentations.SpecAug", "steps_before_activation": 10000, "params": {"num_time_mask": 5}}]
    reasons = {
        "The script has its own data, splits and folder": "data run_dir splits.test task.duration_column",
        "The preset trains a tokenizer of its own": "task.tokenizer task.vocab_size",
        "The preset may have to carve a validation split": "splits.validation_fraction",
        "The preset takes the micro-batch that fits": "micro_batch_size",
        "The preset needs no account with a tracker": "tracking.wandb",
    }
    assert_differs_only_by(
        original(2, {"data_preprocessing.json": {"train": steps}}).job, "ebranchformer-small", reasons
    )


def test_bert_in_two_phases(original):
    alone = original(3)
    assert [sizes(phase) for phase in alone.plan["phases"]] == [
        [None, None, None, 8, 2, None, "fp16", 6e-3, 7038],
        [None, None, None, 2048, 2, None, "fp16", 4e-3, 1563],
    ]
    assert "before the #!" in faults(alone)[1] and alone.profile.container.runtime == "pyxis"
    assert ["seq_128" in phases(alone.job)[0].data, "seq_512" in phases(alone.job)[1].data] == [True, True]
    assert original(3, variables={"PHASE": 2}).plan["total_steps"] == 1563

    variables = {"SLURM_JOB_NUM_NODES": 4, "SLURM_NTASKS_PER_NODE": 8, "BATCHSIZE": 2048, "GRADIENT_STEPS": 128}
    imported = original(3, {"bert_config.json": load_preset("bert-large-two-phase").architecture}, variables=variables)
    assert sizes(imported.plan) == [4, 8, 65536, 16, 128, None, "fp16", 6e-3, 7038]
    reasons = {
        "The script has its site's paths": "data run_dir task.tokenizer_data",
        "BATCHSIZE and GRADIENT_STEPS apply to both phases; the preset has smaller ones in the second": (
            "global_batch_size micro_batch_size"
        ),
        "The script never evaluates": "eval_every max_eval_examples splits.validation_fraction",
    }
    assert_differs_only_by(imported.job, "bert-large-two-phase", reasons)


def test_whisper_on_ascend(original):
    alone = original(4)
    assert sizes(alone.plan) == [1, 8, 64, 8, 1, 1, "bf16", 1e-5, 300]
    found = faults(alone)
    assert sorted(found) == [82, 94] and "never comes" in found[82] and "pipefail" in found[94]
    assert (alone.profile.env["HCCL_CONNECT_TIMEOUT"], len(alone.profile.setup)) == ("1200", 1)

    data = {"dataset_type": "audio", "basic_parameters": {"dataset_name_or_path": "some/speech"}}
    data["preprocess_parameters"] = {"processor_name_or_path": "openai/whisper-large-v3", "language": "hindi"}
    model = {"ckpt_path": "converted.pt", **load_preset("whisper-large-v3-ascend").architecture}
    reasons = {
        "The script has its own data and folder": "data run_dir",
        "The preset drops the intervals that are longer than the run": "checkpoint_every eval_every",
        "The script has no validation loader, so the import has the default": "eval_batch_size",
    }
    imported = original(4, {"data.json": {"dataset_param": data}, "model.json": model})
    assert_differs_only_by(imported.job, "whisper-large-v3-ascend", reasons)


@pytest.mark.parametrize("number", range(5))
def test_the_files_that_are_written_load_again(original, number):
    from trainnb.cluster.site.files import load_profile

    imported = original(number)
    written = imported.save("job.yaml")
    assert trainnb.load_job(written["job"]) == imported.job
    assert load_profile(written["profile"]).slurm_settings == imported.profile.slurm_settings


@pytest.mark.slow
def test_the_tnews_job_trains_with_other_paths_and_sizes(original, headlines, tiny_bert, tmp_path):
    job = trainnb.change(original(0).job, data=headlines, model=tiny_bert, run_dir=tmp_path / "run", device="cpu")
    run = trainnb.train(trainnb.change(job, processes=1, precision="fp32", global_batch_size=8, max_steps=3))
    assert (run.summary["steps"], run.summary["zero_stage"], run.summary["eval"]["examples"]) == (3, 3, 13)
