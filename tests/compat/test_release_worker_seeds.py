"""The released seeds that only a worker sets."""

import os

from helpers import read_lines

import trainnb


def test_the_seeds_of_a_custom_model_and_of_dropout(tmp_path):
    import torch

    def note_seed():
        with open(tmp_path / f"seeds-{os.environ['RANK']}", "a") as file:
            print(torch.initial_seed(), file=file)

    class Seeds(trainnb.CustomTask):
        name, version = "seeds", 1

        def data(self):
            return {"train": [[float(row)] for row in range(10)]}

        def model(self):
            note_seed()
            return torch.nn.Linear(1, 1)

        def collate(self, examples):
            return {"x": torch.tensor(examples)}

        def loss(self, model, batch):
            note_seed()
            return model(batch["x"]).sum()

    job = trainnb.preset(
        "custom", processes=2, global_batch_size=4, max_steps=2, eval_every=0, run_dir=tmp_path / "run"
    )
    trainnb.train(Seeds.attach(trainnb.change(job, device="cpu", final_evaluation=False)))
    by_update = {0: [4869603136104940861, 6775725057674885461], 1: [3026630213126773790, 2691252054418784673]}
    for rank, seeds in by_update.items():
        assert read_lines(tmp_path / f"seeds-{rank}") == [42, *seeds]
