"""The commands that a release and the present code are both given. Only the public interface is used here.

`inputs` is a folder with `headlines`, `bert`, `tones`, `whisper` and `site.yaml`.
"""

import json

import trainnb

TASKS = ("classify", "pretrain", "asr", "whisper", "custom")
STOP, STEPS = 3, 7
"""Every job has dropout, and begins a new epoch after the stop."""

_SHORT = {"max_steps": STEPS, "processes": 1, "dropout": 0.1, "learning_rate": 2e-3, "seed": 11, "eval_every": 2}
_SHORT |= {"global_batch_size": 4, "max_train_examples": 18, "max_eval_examples": 4}
# The epsilon keeps Adam from making whole steps out of gradients that are only rounding.
_OVERRIDES = {"device": "cpu", "optimizer.epsilon": 1e-4}


def _preset(name, overrides=(), **parameters):
    return trainnb.preset(name, **_SHORT, **parameters, overrides=_OVERRIDES | dict(overrides))


def _custom():
    import torch

    class Curve(trainnb.CustomTask):  # Local, so that it is pickled whole, like a class in a notebook.
        name, version = "curve", 1

        def data(self):
            return {"train": [(x / 40, (x / 40) ** 2) for x in range(40)]}

        def model(self):
            return torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))

        def collate(self, examples):
            return dict(zip("xy", torch.tensor(examples).split(1, dim=1), strict=True))

        def loss(self, model, batch):
            return (model(batch["x"]) - batch["y"]).square().sum()

    return Curve.attach(_preset("custom"))


def job_that_holds(runs, inputs):
    """A custom job whose pickle holds what a notebook may have at hand: jobs, an error class and trained models."""
    import torch

    jobs = [trainnb.Run(run).job for run in runs.values()]
    models = {task: trainnb.load_model(run) for task, run in runs.items() if task != "custom"}
    clip, error = str(inputs / "tones" / "1.wav"), trainnb.TrainnbError

    class Distilling(trainnb.CustomTask):
        name, version, lines = "distilling", 1, "rows"

        def data(self):
            """A worker refuses to train unless this gives what it gave in the release."""
            answers = [models["classify"]("球队")["label"], models["pretrain"]("A [MASK].")[0]["token"]]
            answers += [models["asr"](clip), models["whisper"](clip, language="english")]
            answers += [job.task.kind for job in jobs] + [issubclass(error, trainnb.TrainnbError)]
            return {"train": answers}

        def model(self):
            return torch.nn.Linear(1, 1)

        def collate(self, examples):
            # In a method that uses `trainnb`, the names `data` and `lines` make cloudpickle import trainnb.data.lines.
            if not examples:
                raise trainnb.TrainnbError(f"{self.job.data} has no {self.lines}.")
            return {"x": torch.ones(len(examples), 1)}

        def loss(self, model, batch):
            return model(batch["x"]).square().sum()

    return Distilling.attach(_preset("custom"))


def make_job(task, inputs):
    """A tiny job of `task`, with the default run directory."""
    if task == "classify":
        return _preset("tnews", data=inputs / "headlines", model=inputs / "bert")
    if task == "pretrain":
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "num_hidden_layers": 1}
        settings = {"task.max_length": 24, "task.vocab_size": 200}
        return _preset("bert-tiny", settings, architecture={**sizes, "max_position_embeddings": 24})
    if task == "asr":
        sizes = {"hidden_size": 18, "num_attention_heads": 3, "conv_channels": 5, "kernel_size": 5}
        sizes |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 22, "decoder_ffn_dim": 21}
        settings = {"task.vocab_size": 32, "task.spec_augment.from_step": 1, "task.decoding.max_length": 5}
        return _preset("ebranchformer-tiny", {**settings, "task.length_pool_batches": 2}, architecture=sizes)
    if task == "whisper":
        return _preset("whisper-tiny", {"task.max_new_tokens": 5}, data=inputs / "tones", model=inputs / "whisper")
    return _custom()


def submit(inputs):
    """Queue the classification job through its recipe."""
    paths = {"data": inputs / "headlines", "model": inputs / "bert", "cluster": inputs / "site.yaml"}
    return trainnb.submit("tnews", **_SHORT, **paths, overrides=_OVERRIDES)


def model_outputs(task, run, inputs):
    """What a run's model answers, as plain values."""
    model, clips = trainnb.load_model(run), [inputs / "tones" / f"{number}.wav" for number in (1, 3)]
    if task == "custom":
        return {name: value.tolist() for name, value in model.items()}
    question = {"classify": ["球队比赛", "今天的股票"], "pretrain": "The baker bakes [MASK]."}.get(task, clips)
    answer = model(question, language="english") if task == "whisper" else model(question)
    return {"answer": answer, "parameters": sum(parameter.numel() for parameter in model.model.parameters())}


def describe(run):
    """What a `Run` shows, as plain values."""
    shown = {name: getattr(run, name) for name in ("job_id", "status", "summary")}
    shown |= {name: json.loads(getattr(run, name).to_json(double_precision=15)) for name in ("metrics", "predictions")}
    return shown | {"checkpoints": [path.name for path in run.checkpoints], "logs": run.logs()}
