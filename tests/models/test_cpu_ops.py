"""The CPU kernels agree with torch's own, and give way where they cannot be used."""

import pytest
import torch
import torch.nn.functional as F

from trainnb.models import cpu_ops


@pytest.fixture
def choose(monkeypatch):
    def choose(value):
        monkeypatch.setenv("TRAINNB_ONEDNN", value)
        cpu_ops.uses_onednn.cache_clear()
        return cpu_ops.uses_onednn()

    yield choose
    cpu_ops.uses_onednn.cache_clear()


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("shape", "width", "function"),
    [
        *((shape, 1030, "OneDnn") for shape in [(1, 2048), (301, 128), (3, 70, 128)]),
        *((shape, 128, "Blocked") for shape in [(512, 512), (1100, 128)]),
    ],
)
def test_onednn_products_and_gradients(choose, shape, width, function, bias):
    if not choose("1"):
        pytest.skip("this build of torch has no oneDNN")
    torch.manual_seed(0)
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    inputs = [x, torch.randn(width, shape[-1]) / 30, torch.randn(width)][: 2 + bias]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    ours, exact = cpu_ops.linear(*inputs), F.linear(*(tensor.double() for tensor in inputs)).float()
    assert function in ours.grad_fn.name()
    for weights in (torch.randn_like(ours), torch.ones(()).expand_as(ours)):
        found, expected = (torch.autograd.grad(y, inputs, weights, retain_graph=True) for y in (ours, exact))
        torch.testing.assert_close((ours, found), (exact, expected), atol=2e-4, rtol=1e-4)
    assert cpu_ops.linear(*inputs).equal(ours)


@pytest.mark.parametrize("shape", [(3, 70, 256), (1100, 128)])
def test_a_gradient_penalty_is_differentiated(choose, shape):
    choose("1")
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (128, shape[-1]), (128,))]

    def gradients(linear):
        [slope] = torch.autograd.grad((linear(*inputs) / 30).tanh().sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    torch.testing.assert_close(gradients(cpu_ops.linear), gradients(F.linear), atol=1e-3, rtol=1e-4)


def test_a_missing_or_wrong_operator_is_not_used(choose, monkeypatch):
    assert not choose("0")
    for broken in (lambda *args: torch.ops.mkldnn.no_such_operator(*args), lambda x, *rest: x):
        monkeypatch.setattr(cpu_ops, "_onednn", broken)
        assert not choose("1")
        x = torch.randn(200, 200)
        assert cpu_ops.linear(x, x).equal(F.linear(x, x))


def test_autocast_is_obeyed(choose):
    choose("1")
    with torch.autocast("cpu", torch.bfloat16):
        assert cpu_ops.linear(torch.randn(200, 200), torch.randn(200, 200)).dtype == torch.bfloat16


@pytest.mark.parametrize("p", [0.0, 1e-5, 0.1, 0.5, 0.9, 1.0])
def test_dropout_has_its_rate_in_every_part_of_a_draw(p):
    torch.manual_seed(0)
    x = torch.ones(100_000, 4, requires_grad=True)
    y = cpu_ops.dropout(x, p)
    torch.testing.assert_close((y == 0).float().mean(0), torch.full((4,), p), atol=0.006, rtol=0)
    assert y.mean().item() == pytest.approx(float(p < 1), abs=0.02)
    assert torch.autograd.grad(y.sum(), x)[0].equal(y)
    torch.manual_seed(0)
    assert cpu_ops.dropout(x, p).equal(y)
    assert cpu_ops.dropout(x, p, training=False).equal(x)
