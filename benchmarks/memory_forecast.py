"""The memory forecast beside the measured peak of real workers on the CPU.

    python benchmarks/memory_forecast.py TNEWS_FOLDER [--cases NAME...] [--draw SEED]

The peak is a worker's greatest resident memory, less that of a worker with a minute model under the same engine.
Speech is noise of a fixed length, and every model has random weights: neither changes what memory is needed.
`--draw` takes ten cases of random sizes, in place of those on which the forecast was fitted.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from common import machine, table

import trainnb
from trainnb.data.hub import model_folder


def bert(layers: int, width: int) -> dict:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 4 * width}
    return {"model_type": "bert", "vocab_size": 21128, "num_attention_heads": max(1, width // 64), **sizes}


def write_speech(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    noise, lines = np.random.default_rng(0), []
    for index in range(24):
        soundfile.write(folder / f"{index}.wav", 0.1 * noise.standard_normal(16_000 * 6), 16_000)
        lines.append(json.dumps({"audio": f"{index}.wav", "text": f"this is the sound of clip number {index} of many"}))
    (folder / "train.jsonl").write_text("\n".join(lines))
    return folder / "train.jsonl"


def other(family: str, layers: int, width: int) -> dict:
    """Sizes by their usual names, which each configuration maps to its own."""
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 2, "head_dim": 64}
    own = {"mixtral": {"num_local_experts": 4, "intermediate_size": 2 * width}, "distilbert": {"hidden_dim": 4 * width}}
    return bert(layers, width) | {"model_type": family, "pad_token_id": 0} | heads | own.get(family, {})


def make_cases(scratch: Path, tnews: Path, seed: int | None) -> dict[str, trainnb.Job]:
    vocabulary = model_folder("google-bert/bert-base-chinese", weights=False) / "vocab.txt"
    speech = write_speech(scratch / "speech")

    def classify(
        layers: int, width: int, batch: int, overrides: dict | None = None, family: str = "bert", **parameters: object
    ) -> trainnb.Job:
        folder = scratch / f"{family}-{layers}-{width}"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(
            json.dumps(bert(layers, width) if family == "bert" else other(family, layers, width))
        )
        (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer"}))
        (folder / "vocab.txt").write_bytes(vocabulary.read_bytes())
        job = trainnb.preset("tnews", data=tnews, model=folder / "config.json", max_train_examples=2000)
        return trainnb.change(job, overrides, global_batch_size=batch, **parameters)

    def pretrain(
        layers: int, width: int, batch: int, overrides: dict | None = None, **parameters: object
    ) -> trainnb.Job:
        changes = {"architecture": bert(layers, width), "task.max_length": 128, "task.vocab_size": None}
        return trainnb.change(
            trainnb.preset("bert-tiny"), changes | (overrides or {}), global_batch_size=batch, **parameters
        )

    def causal(family: str, layers: int, width: int, batch: int, overrides: dict | None = None) -> trainnb.Job:
        changes = {"architecture": other(family, layers, width), "task.max_length": 128, "global_batch_size": batch}
        return trainnb.preset("gpt-tiny", overrides=changes | (overrides or {}))

    recompute = {"activation_checkpointing": True}
    if seed is not None:
        draw = random.Random(seed)

        def sizes(*batches: int) -> tuple[int, int, int]:
            return draw.randint(4, 8), draw.choice([512, 640, 768]), draw.choice(batches)

        return {
            "baseline": classify(1, 8, 2),
            **{
                f"classify-{name}": classify(*sizes(16, 32, 48), family=name)
                for name in ("distilbert", "deberta-v2", "llama")
            },
            "classify-bert": classify(*sizes(32, 64, 96)),
            "pretrain": pretrain(*sizes(8, 12, 16)),
            **{f"causal-{name}": causal(name, *sizes(4, 8, 12)) for name in ("llama", "gpt2", "mixtral")},
            "causal-qwen3-recompute": causal("qwen3", *sizes(8, 12, 16), recompute),
            "whisper": trainnb.preset(
                "whisper-tiny",
                data=speech,
                global_batch_size=draw.randint(3, 6),
                overrides={"task.shorten_encoder": False},
            ),
        }
    return {
        "baseline": classify(1, 8, 2),
        "baseline-deepspeed": classify(1, 8, 2, zero_stage=1),
        "classify-base": classify(12, 768, 16),
        "classify-batch": classify(4, 384, 384),
        "classify-bf16": classify(8, 512, 128, precision="bf16"),
        "classify-zero1": classify(6, 768, 16, zero_stage=1, precision="bf16"),
        "classify-zero3": classify(6, 768, 16, zero_stage=3, processes=2),
        "pretrain": pretrain(6, 256, 48),
        "pretrain-recompute": pretrain(6, 256, 64, recompute),
        "pretrain-zero2": pretrain(6, 512, 16, zero_stage=2, micro_batch_size=8),
        "whisper": trainnb.preset(
            "whisper-tiny", data=speech, global_batch_size=2, overrides={"task.shorten_encoder": False}
        ),
        "asr": trainnb.preset("ebranchformer-small", data=speech, global_batch_size=6, processes=1, precision="fp32"),
    }


def peak_bytes(job: trainnb.Job) -> int:
    summary = Path(job.run_dir, "summary.json")
    if not summary.exists():
        trainnb.train(job)
    return json.loads(summary.read_text())["timing"]["peak_host_bytes"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tnews", type=Path)
    parser.add_argument("--cases", nargs="*")
    parser.add_argument("--draw", type=int)
    parser.add_argument(
        "--keep", type=Path, help="Keep the runs in this folder; those that are there are not repeated."
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = arguments.keep or Path(temporary)
        scratch.mkdir(exist_ok=True)
        short = {
            "max_steps": 3,
            "device": "cpu",
            "eval_every": 0,
            "final_evaluation": False,
            "nodes": 1,
            "loader_workers": 0,
        }
        jobs = {
            name: trainnb.change(job, {**short, "run_dir": scratch / f"run-{name}"})
            for name, job in make_cases(scratch, arguments.tnews, arguments.draw).items()
            if name.startswith("baseline") or name in (arguments.cases or [name])
        }
        peaks = {name: peak_bytes(job) for name, job in jobs.items()}
        rows = []
        for name, job in jobs.items():
            if not name.startswith("baseline"):
                check = trainnb.check(job)
                plan, need = check.plan, check.memory.need
                measured = peaks[name] - peaks["baseline" if plan.zero_stage is None else "baseline-deepspeed"]
                row = {"case": name, "parameters": f"{need.parameters / 1e6:.0f}M"}
                row["batch"] = f"{plan.workers} x {plan.accumulation_steps} x {plan.micro_batch_size}"
                row |= {"stage": job.zero_stage, "precision": job.precision, "forecast, MiB": need.host.total / 2**20}
                rows.append(
                    row | {"measured, MiB": measured / 2**20, "error": f"{need.host.total / measured - 1:+.0%}"}
                )
    print(machine(), table(rows), sep="\n\n")
    print(*(f"\n{name}: {peak >> 20} MiB" for name, peak in peaks.items() if name.startswith("baseline")))


if __name__ == "__main__":
    main()
