"""A search of 12 trials that is killed once, beside the same 12 trials unpruned.

    python benchmarks/search.py TNEWS [--cluster SITE] [--max-parallel 2] [--seed 42] [--folder DIR]

TNEWS is a folder with train.json and dev.json. The model is a BERT of 2 layers and width 64, with random weights and
bert-base-chinese's tokenizer. The command gets SIGKILL once its sixth trial is training, and is run again.
Then each trial that did not finish is run anew to its end; one that did is its own unpruned run. Updates are counted
in the runs' metrics, so those made before a request to stop arrived count too. Nothing is timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import table

import trainnb

TRIALS, UPDATES = 12, 600
SPACE = {
    "learning_rate": {"low": 1e-4, "high": 3e-2, "log": True},
    "dropout": {"low": 0, "high": 0.4},
    "optimizer.weight_decay": [0, 0.01, 0.1],
    "schedule.warmup_fraction": {"low": 0, "high": 0.2},
}


def make_model(folder: Path) -> Path:
    import torch
    from transformers import AutoTokenizer, BertConfig, BertModel

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-chinese")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tokenizer), **sizes)).save_pretrained(folder)
    return folder


def search_with_a_kill(job_file: Path, folder: Path, max_parallel: int) -> dict:
    command = [sys.executable, "-c", "from trainnb.cli.main import main; main()", "search", "tnews", json.dumps(SPACE)]
    command += ["--trials", str(TRIALS), "--max-parallel", str(max_parallel), "--json"]
    command += ["-p", "config", str(job_file), "-p", "run_dir", str(folder)]
    with subprocess.Popen(command, stdout=sys.stderr) as first:
        while not (folder / f"trial-{TRIALS // 2:03d}" / "metrics.jsonl").exists():
            if first.poll() is not None:
                sys.exit("The search ended before it could be killed.")
            time.sleep(0.2)
        first.kill()
    print("Killed the search.", file=sys.stderr)
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def to_the_end(run: trainnb.Run, folder: Path, cluster: str | None) -> trainnb.Run:
    if run.summary:
        return run
    again = trainnb.submit(trainnb.change(run.job, run_dir=folder / run.path.name, cluster=cluster))
    if again.wait()["state"] != "finished":
        sys.exit(f"An unpruned trial did not finish:\n{again!r}")
    return again


def updates_made(run: trainnb.Run) -> int:
    if (events := run.path / "logs" / "events.log").exists() and "Resuming" in events.read_text(encoding="utf-8"):
        sys.exit(f"{run.path} was restarted, so it has made more updates than its metrics show.")
    return int(run.metrics["loss"].notna().sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cluster", help="A site profile. Default: detached runs on this machine.")
    parser.add_argument("--max-parallel", type=int, default=2)
    parser.add_argument("--seed", type=int, default=42, help="Of the sampling and of every trial.")
    parser.add_argument(
        "--folder", type=Path, help="A new folder for the runs, which is kept. Default: a temporary one."
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary, "runs")).absolute()
        folder.mkdir(parents=True)
        if not (cluster := options.cluster):
            Path(cluster := str(folder / "site.yaml")).write_text("scheduler: none\n")
        job = trainnb.preset("tnews", data=options.data, model=make_model(folder / "model"), cluster=cluster)
        job = trainnb.change(job, global_batch_size=64, max_steps=UPDATES, eval_every=UPDATES // 5, seed=options.seed)
        trainnb.save_job(trainnb.change(job, max_eval_examples=5000, processes=1), folder / "job.yaml")
        found = search_with_a_kill(folder / "job.yaml", folder / "search", options.max_parallel)
        searched = [trainnb.Run(row["run_dir"]) for row in found["runs"]]
        with ThreadPoolExecutor(options.max_parallel) as pool:
            unpruned = list(pool.map(lambda run: to_the_end(run, folder / "unpruned", cluster), searched))
        scores = [100 * run.summary["eval"]["accuracy"] for run in unpruned]
        made, whole = list(map(updates_made, searched)), sum(map(updates_made, unpruned))
        best = 100 * trainnb.Run(found["best"]).summary["eval"]["accuracy"]
    rows = [
        {"Trial": row["run"], **{path: f"{row[path]:g}" for path in SPACE}, "State": row["state"], "Updates": count}
        | {"Accuracy unpruned": score}
        for row, count, score in zip(found["runs"], made, scores, strict=True)
    ]
    print(table(rows), end="\n\n")
    print(f"Best accuracy: {best:.2f} by the search, {max(scores):.2f} unpruned")
    print(f"Updates: {sum(made):,} of {whole:,} ({sum(made) / whole:.1%})")
    print("What mattered:", ", ".join(f"{path} {share:.0%}" for path, share in found["importances"].items()))
    sys.exit(len(rows) != TRIALS or max(scores) - best > 1 or sum(made) > 0.6 * whole)


if __name__ == "__main__":
    main()
