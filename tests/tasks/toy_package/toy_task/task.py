import torch

from toy_task.prepare import ROWS
from trainnb.tasks.base import Batch, Split, Task


class Points(Split):
    def __init__(self, size, slope):
        self.size, self.slope = size, slope

    def __len__(self):
        return self.size

    def batch(self, rows, batch_seed):
        x = torch.from_numpy(rows).float()[:, None] / self.size - 0.5
        return Batch({"x": x, "y": self.slope * x + 1}, {"loss": len(rows)}, tokens=len(rows))


class FitLine(Task):
    def __init__(self, job):
        self.splits = {name: Points(size, job.task.slope) for name, size in ROWS.items()}

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def initial_weight(self, name, shape):
        return torch.zeros(shape)

    def loss(self, model, inputs):
        return {"loss": (model(inputs["x"]) - inputs["y"]).square().sum()}

    def predict(self, model, inputs, any_unfinished):
        return [{"error": error} for error in (model(inputs["x"]) - inputs["y"]).flatten().tolist()]

    def score(self, split, records):
        return {"loss": sum(record["error"] ** 2 for record in records) / len(records)}

    def prediction(self, split, row, record):
        return {"id": row, **record}

    def export(self, folder):
        """The weights are all of the model."""


def make_task(job, folder):
    return FitLine(job)
