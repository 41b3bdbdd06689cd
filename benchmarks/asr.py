"""The training step of ebranchformer-small beside ESPnet's E-Branchformer of the same size, on a CPU.

    python benchmarks/asr.py LibriSpeech/test-clean --espnet-python espnet-env/bin/python

trainnb is timed in a real run, with decoding, features, augmentation and logging. ESPnet gets the very same batches,
already grouped by length and with their features ready, and is timed for the forward pass, backward pass and update.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from common import isolated, machine, table, updates
from matmuls import matmul_rate

import trainnb
from trainnb.config.changes import change
from trainnb.config.job import Job
from trainnb.tasks.asr.prepare import prepare

WARM_UP = 2
VOCAB_SIZE = 5000


def make_job(arguments: argparse.Namespace, folder: Path) -> Job:
    """The preset on one CPU worker. A few clips cannot fill 5,000 pieces, so spare ones complete the vocabulary."""
    job = trainnb.preset(
        "ebranchformer-small",
        data=arguments.data,
        nodes=1,
        processes=1,
        device="cpu",
        precision=arguments.precision,
        global_batch_size=arguments.batch_size,
        max_steps=WARM_UP + arguments.steps,
        loader_workers=0,
        log_every=1,
        eval_every=0,
        checkpoint_every=0,
        final_evaluation=False,
        overrides={"task.spec_augment.from_step": 0, "checkpoints.monitor": None, "checkpoints.patience": None},
    )
    vocabulary = prepare(job).vocabulary
    vocabulary.tokenizer.add_tokens([f"<spare {number}>" for number in range(VOCAB_SIZE - len(vocabulary))])
    vocabulary.save(folder / "tokenizer")
    return change(job, {"task.tokenizer": str(folder / "tokenizer")})


def save_batches(job: Job, folder: Path) -> list[int]:
    """Write the job's batches as ESPnet takes them, and give the frames of each."""
    import torch
    from torch.nn.utils.rnn import pad_sequence

    from trainnb.config.plan import Layout, make_plan
    from trainnb.tasks.asr.task import make_task
    from trainnb.training.batches import Phase, StepDataset
    from trainnb.training.runtime.distributed import DistContext

    task = make_task(job, folder)
    source = StepDataset(
        Phase(job, task, make_plan(job, Layout(), [len(task.splits["train"])]), after=0), DistContext()
    )
    batches = []
    for step in range(1, source.phase.end + 1):
        (only,) = source[step]
        inputs, frames = only.batch.inputs, only.batch.inputs["clips"].frames
        clips = inputs["features"].split([length + -length % 4 for length in frames])
        texts = [target[:-1] for target in inputs["ctc_labels"].split(inputs["ctc_lengths"])]
        batches.append(
            {
                "speech": pad_sequence(clips, batch_first=True),
                "speech_lengths": torch.tensor(frames),
                "text": pad_sequence(texts, batch_first=True, padding_value=-1),
                "text_lengths": torch.tensor([len(text) for text in texts]),
            }
        )
    work = {"batches": batches, "sizes": task.sizes.model_dump(), "vocab_size": VOCAB_SIZE, "precision": job.precision}
    torch.save({**work, "threads": len(os.sched_getaffinity(0))}, folder / "batches.pt")
    return [int(batch["speech_lengths"].sum()) for batch in batches]


def run_espnet(python: str, batches: Path) -> dict[str, Any]:
    script = Path(__file__).with_name("asr_espnet.py")
    output = subprocess.run([python, "-P", script, batches], stdout=subprocess.PIPE, check=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a LibriSpeech folder, or any other speech corpus")
    parser.add_argument(
        "--espnet-python", help="the Python of an environment with ESPnet; without it, no peer is timed"
    )
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=6, help="timed updates in each round")
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(scratch), []
        job = make_job(arguments, folder)
        frames = isolated(save_batches, job, folder).value[WARM_UP:]
        audio_seconds, bound = sum(frames) / 100, isolated(matmul_rate, job, "tokens").value
        for number in range(1, arguments.rounds + 1):
            run = trainnb.train(change(job, {"run_dir": str(folder / f"run-{number}")}))
            steps = updates(run.path, warmup=WARM_UP)
            assert [step["tokens"] for step in steps] == frames, "the two would not be timed on the same batches"
            ours = sum(step["step_seconds"] for step in steps)
            row = {
                "round": number,
                "trainnb, audio s/s": audio_seconds / ours,
                "share of bare matmuls": f"{sum(frames) / ours / bound:.0%}",
                "wait for data": f"{run.summary['timing']['seconds']['data'] / ours:.1%}",
            }
            if arguments.espnet_python:
                peer = run_espnet(arguments.espnet_python, folder / "batches.pt")
                theirs = sum(peer["seconds"][WARM_UP:])
                name = f"ESPnet {peer['version']}, {peer['parameters'] / 1e6:.1f}M parameters"
                row |= {name: audio_seconds / theirs, "ratio": theirs / ours}
            rows.append(row)
    print(machine())
    print(f"{arguments.precision}, {arguments.steps} updates of {arguments.batch_size} clips, {audio_seconds:.0f} s")
    print(table(rows))


if __name__ == "__main__":
    main()
