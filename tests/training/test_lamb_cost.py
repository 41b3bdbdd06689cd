"""What LAMB's step for BERT-large launches and holds, counted on tensors that have shapes but no values."""

import weakref
from itertools import accumulate

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainnb.training.optim import lamb
from trainnb.training.optim.lamb import Lamb, Partition, Piece

WIDTH, WORDS = 1024, 30528
MATRICES = [
    WORDS * WIDTH,
    512 * WIDTH,
    2 * WIDTH,
    *([WIDTH**2] * 4 + [4 * WIDTH**2] * 2) * 24,
    *[WIDTH**2] * 2,
    2 * WIDTH,
]
VECTORS = [*([WIDTH] * 9 + [4 * WIDTH]) * 24, *[WIDTH] * 6, WORDS, 2]


class Cost(TorchDispatchMode):
    """Counts operations, and the most elements that their new tensors have at one time."""

    operations = held = peak = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert "_local_scalar_dense" not in str(function), "reading a value waits for the device"
        result = function(*arguments, **(options or {}))
        self.operations += 1
        if not any(returned.alias_info for returned in function._schema.returns):
            for tensor in filter(torch.is_tensor, tree_leaves(result)):
                self.hold(tensor.numel())
                weakref.finalize(tensor, self.hold, -tensor.numel())
        return result

    def hold(self, elements):
        self.held += elements
        self.peak = max(self.peak, self.held)


def optimizer_of(decayed, undecayed, **options):
    groups = [
        {"params": [torch.empty(size, device="meta") for size in sizes], "weight_decay": decay}
        for sizes, decay in ((decayed, 0.01), (undecayed, 0))
    ]
    optimizer = Lamb(groups, lr=0.1, **options)
    for weight in groups[0]["params"] + groups[1]["params"]:
        weight.grad = torch.empty_like(weight)
        optimizer.state[weight] = {"step": torch.zeros(()), "exp_avg": weight, "exp_avg_sq": weight}
    return optimizer


@pytest.mark.slow
@pytest.mark.parametrize("use_nvlamb", [False, True])
def test_whole_tensors(use_nvlamb):
    assert (len(MATRICES + VECTORS), round(sum(MATRICES + VECTORS), -6)) == (398, 336_000_000)
    optimizer = optimizer_of(MATRICES, VECTORS, use_nvlamb=use_nvlamb)
    with Cost() as cost:
        optimizer.step()
    assert cost.operations < 500
    assert max(MATRICES) <= cost.peak < 1.1 * max(MATRICES)


@pytest.mark.slow
def test_the_pieces_of_zero_3(monkeypatch):
    """One of 32 workers, which has a slice of every tensor."""
    monkeypatch.setattr(lamb.dist, "all_reduce", lambda tensor: None)
    shares = [[-(-size // 32) for size in sizes] for sizes in (MATRICES, VECTORS)]
    optimizer, numbers = optimizer_of(*([sum(sizes)] for sizes in shares), use_nvlamb=True), iter(range(398))
    pieces = {
        group["params"][0]: [
            Piece(next(numbers), end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)
        ]
        for group, sizes in zip(optimizer.param_groups, shares, strict=True)
    }
    optimizer.partition = Partition(pieces, 398, torch.device("meta"))
    with Cost() as cost:
        optimizer.step()
    assert cost.operations < 100
    assert cost.peak < 1.1 * sum(shares[0])


def test_chunks_do_not_change_the_update(monkeypatch):
    """The second tensor has no gradient at first, so its bias correction lags behind."""

    def trained(limit):
        monkeypatch.setattr(lamb, "CHUNK_ELEMENTS", limit)
        torch.manual_seed(0)
        weights = [torch.randn(size) for size in (7, 3, 2, 5)]
        optimizer = Lamb(weights, lr=0.1)
        for step in range(3):
            for number, weight in enumerate(weights):
                weight.grad = None if (step, number) == (0, 1) else torch.randn_like(weight)
            optimizer.step()
        return torch.cat(weights).tolist()

    assert trained(1) == trained(6) == trained(100)
