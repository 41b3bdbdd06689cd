"""Runs the manual's commands and examples in this process, on stand-ins for the files that they name.

Parsing, recipes, checks, workers and reports are the real ones. What is left out costs seconds each time, and has tests
of its own: a notebook needs no kernel, and a submitted job runs at once. Every run ends after two updates, and a job
for more than two workers stops at its batch script.
"""

import ast
import json
import re
import shlex
import shutil
import subprocess
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import soundfile
import torch
import transformers
from causal_fixtures import make_chats, make_tiny_lm, write_rows
from encoder_fixtures import make_encoder
from helpers import REPOSITORY, make_tiny_bert, read_lines, write_headlines
from papermill.cli import papermill
from papermill.engines import Engine, papermill_engines
from pretrain_fixtures import write_shards
from whisper_fixtures import make_checkpoint, make_corpus, tones

import trainnb
from trainnb.api import submission, training
from trainnb.cli.main import main

PACKAGE = REPOSITORY / "trainnb"
LAUNCH_SCRIPT = """#!/bin/bash
#SBATCH --partition=gpu --gres=gpu:2
torchrun --nnodes ${NNODES:-1} --nproc_per_node 2 run_glue.py --model_name_or_path google-bert/bert-base-uncased \\
  --train_file launched/train.json --per_device_train_batch_size 4 --learning_rate ${1:-2e-5} --max_steps 3
"""


def write_models(folder):
    """A folder with a hub model's name is taken in its place."""
    berts = [f"google-bert/bert-base-{kind}" for kind in ("chinese", "uncased", "cased")]
    for name in (*berts, trainnb.preset("classify").model):
        make_tiny_bert(folder / name)
    make_encoder(folder / "FacebookAI/roberta-base", "roberta", "ForMaskedLM")
    make_checkpoint(folder / "openai/whisper-tiny")
    make_tiny_lm(folder / "HuggingFaceTB/SmolLM2-135M-Instruct", max_position_embeddings=1024)
    large = trainnb.preset("tnews-3.9b")
    shutil.copytree(folder / "google-bert/bert-base-chinese", folder / large.model)
    (folder / large.model / "config.json").write_text(json.dumps(dict(large.architecture)))
    return folder


def write_data(path, context):
    """Data for the task that `context` speaks of."""
    folder = path.parent if path.suffix else path
    folder.mkdir(parents=True, exist_ok=True)
    if "chats" in path.name:
        write_rows(path, [{"messages": chat} for chat in make_chats(20)])
    elif path.name == "books.txt":
        shutil.copy(PACKAGE / "samples/village/trades.txt", path)
    elif "conll" in path.name:
        shutil.copytree(PACKAGE / "samples/entities", path, dirs_exist_ok=True)
    elif re.search("whisper|ebranchformer|speech", context):
        manifest = make_corpus(folder, tones()) / "manifest.csv"
        manifest.rename(path if path.suffix else manifest)
    elif re.search(r"bert[_-](pretrain|tiny|large|1)", context) and re.search("hdf5|shards", str(path)):
        for length in (128, 512):
            write_shards(folder / f"seq_len_{length}", width=length)
    elif re.search(r"bert[_-](pretrain|tiny|large|1)", context):
        shutil.copy(PACKAGE / "samples/village/trades.txt", path)
    elif path.suffix == ".csv":
        rows = read_lines(write_headlines(folder) / "train.json")
        lines = "".join("{sentence},{label},{sentence},{label}\n".format(**row) for row in rows)
        path.write_text(f"text,label,body,stars\n{lines}", encoding="utf-8")
    else:
        write_headlines(folder)


def write_launch_script(path):
    path.write_text(LAUNCH_SCRIPT)
    write_data(Path("launched"), "")


FILES = {
    r"\.(wav|flac|mp3)": lambda path: soundfile.write(path, np.sin(np.arange(8000) / 5) / 2, 16_000),
    r"\.(log|out)": lambda path: shutil.copy(PACKAGE / "samples/throughput/megatron.txt", path),
    r"\.sh": write_launch_script,
    r"ds_config\.json": lambda path: path.write_text('{"zero_optimization": {"stage": 2}, "train_batch_size": 32}'),
    r"(?<!\.)site\.yaml": lambda path: shutil.copy(PACKAGE / "profiles/slurm.yaml", path),
}


def show(value):
    """What a notebook would, but an error is not swallowed."""
    for method in ("__repr__", "_repr_html_", "_repr_mimebundle_"):
        if hasattr(type(value), method):
            getattr(value, method)()


def run_python(source, namespace):
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Expr):
            show(eval(compile(ast.Expression(statement.value), "example", "eval"), namespace))
        else:
            exec(compile(ast.Module([statement], []), "example", "exec"), namespace)


class NoKernel(Engine):
    @classmethod
    def execute_managed_notebook(cls, nb_man, kernel_name, **options):
        sources = [cell.source for cell in nb_man.nb.cells if cell.cell_type == "code"]
        namespace = {"__name__": "__main__", "In": sources}
        for source in sources:
            run_python(source, namespace)


papermill_engines.register("no-kernel", NoKernel)


class Reader:
    """Someone who follows one page in the working directory. `run`, `job` and RUN_DIR are those of the latest run."""

    def __init__(self, page, patch):
        self.page, self.real_train, self.latest = page, training.train, None
        ids = torch.tensor([[2, 7, 4, 3]])
        self.namespace = {"__name__": "__main__", "trainnb": trainnb, "transformers": transformers}
        self.namespace |= {"samples": np.zeros(8000, np.float32), "input_ids": ids}
        self.namespace |= {"token_type_ids": torch.zeros_like(ids), "attention_mask": torch.ones_like(ids)}
        patch.setattr(training, "train", self.train)
        patch.setattr(submission, "dispatch", self.dispatch)

    def train(self, job):
        assert (job.nodes or 1) * (job.processes or 1) <= 2, "A full-size job cannot be trained here"
        brief = {"max_steps": 0 if job.max_steps == 0 else 2, "max_eval_examples": 4, "cluster": None}
        processes = job.processes if job.parallel.used else 1
        self.latest = self.real_train(trainnb.change(job, nodes=1, processes=processes, device="cpu", **brief))
        self.namespace["run"] = self.latest
        return self.latest

    def dispatch(self, orders, **options):
        for order in orders:
            subprocess.run(["bash", "-n"], input=order.script, text=True, check=True)
            if order.trains and order.layout.workers <= 2:
                self.train(trainnb.change(order.job, run_dir=order.run.path))
            else:
                order.run.logs.mkdir(parents=True, exist_ok=True)
                order.run.update_status(state="stopped")

    def a_run(self):
        """A page that has trained nothing yet speaks of a classifier."""
        return self.latest or self.train(trainnb.preset("tnews"))

    def with_stand_ins(self, text):
        """`text`, once the files that it names exist."""
        text = re.sub(r"""(?<=[ "'])/(?=\w+/)""", "", text)  # Nothing is made outside the working directory.
        for found in re.finditer(r"""(?:-[pr] data |\bdata=["']|[."]data": ")([\w./-]+)""", text):
            if not Path(found[1]).exists():
                write_data(Path(found[1]), text if re.search(r"ipynb|preset|trainnb \w", text) else self.page)
        for found in re.finditer(r"""predict(?: RUN_DIR |\(run, ")([\w./-]+)""", text):
            if not Path(found[1]).exists():
                write_data(Path(found[1]), self.page)
        for ending, write in FILES.items():
            for found in re.finditer(rf"[\w./-]*{ending}(?![\w(])", text):
                if not (path := Path(found[0])).exists():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write(path)
        text = re.sub(r"RUN_DIR|runs/[\w-]+-1a2b3c4d", lambda _: str(self.a_run().path), text)
        return re.sub(r"[\w-]+-1a2b3c4d", lambda _: self.a_run().path.name, text)

    def python(self, source):
        source = self.with_stand_ins(source)
        names = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)]
        free = {name.id for name in names} - {name.id for name in names if isinstance(name.ctx, ast.Store)}
        if "run" in free:
            self.a_run()
        if "job" in free and "job" not in self.namespace:
            self.namespace["job"] = self.a_run().job
        run_python(source, self.namespace)

    def command(self, line):
        program, *arguments = shlex.split(self.with_stand_ins(line), comments=True)
        if ">" not in arguments:
            return PROGRAMS[program](arguments)
        with open(arguments[-1], "w") as file, redirect_stdout(file):
            PROGRAMS[program](arguments[: arguments.index(">")])


def run_trainnb(arguments):
    try:
        main(arguments)
    except SystemExit as end:
        assert not end.code, f"trainnb {shlex.join(arguments)} exited with {end.code}"


def run_papermill(arguments):
    papermill.main([*arguments, "--engine", "no-kernel", "--no-progress-bar"], standalone_mode=False)


PROGRAMS = {"trainnb": run_trainnb, "papermill": run_papermill}
