"""twins.py: each equals its literal form, and steps aside when that is edited."""

import functools
from dataclasses import replace

import pytest
import torch

import mnmt
from support import devices, twins
from support.tests.fixtures import ON_CPU

SMALL = replace(mnmt.PAPER, layers=1, width=16, feed_forward=24, heads=2)


def assert_same_with_gradients(twin, literal, inputs):
    results = []
    for function in (twin, literal):
        torch.manual_seed(1)
        value = function()
        gradients = torch.autograd.grad((3 * value).square().sum(), inputs, materialize_grads=True)
        results.append([value, *gradients])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_twins_were_tested_against_todays_code():
    """If you changed that code and the two tests below still pass, renew these digests."""
    model = mnmt.Model
    helpers = (model.__init__, model.project_image, model.selective_attention)
    digests = {
        "output_loss": twins.code_digest(mnmt.output_loss.__wrapped__),
        "attend": twins.code_digest(model.attend.__wrapped__, *helpers),
    }
    assert digests == twins.TESTED_AGAINST


def test_the_chunked_loss_equals_the_literal_one(float32):
    hidden = torch.randn(70, 10, 8, requires_grad=True)
    embedding = torch.randn(11, 8, requires_grad=True)
    arguments = (hidden, embedding, torch.randint(11, (70, 10)), 0.1)
    twin = functools.partial(twins.output_loss, *arguments)
    literal = functools.partial(mnmt.output_loss.__wrapped__, *arguments)
    assert_same_with_gradients(twin, literal, [hidden, embedding])


def test_the_chunked_loss_stays_near_the_literal_one_in_bfloat16(monkeypatch):
    monkeypatch.setattr(devices, "fast_dtype", lambda: torch.bfloat16)
    hidden = torch.randn(70, 10, 8, requires_grad=True)
    embedding = torch.randn(11, 8, requires_grad=True)
    target = torch.randint(11, (70, 10))
    results = []
    for function in (twins.output_loss, mnmt.output_loss.__wrapped__):
        loss = function(hidden, embedding, target, 0.1)
        results.append([loss, *torch.autograd.grad(loss, [hidden, embedding])])
    for ours, literal in zip(*results):
        assert (ours - literal).norm() < 0.02 * literal.norm()


def test_rebracketed_attention_equals_the_literal_one_dropout_included():
    model = mnmt.Model(SMALL, 10, patch_width=6)
    H_text = torch.randn(2, 5, 16, requires_grad=True)
    arguments = (model, H_text, torch.randn(2, 7, 6))
    assert_same_with_gradients(
        lambda: twins.attend(*arguments)[0],
        lambda: mnmt.Model.attend.__wrapped__(*arguments)[0],
        [H_text, *model.parameters()],
    )


def test_an_edited_equation_runs_in_place_of_its_twin(capsys):
    class Blind(mnmt.Model):
        def project_image(self, patches):
            return 0 * self.W(patches)

    _, weights = Blind(SMALL, 10, 6).attend(torch.randn(1, 5, 16), torch.randn(1, 4, 6))
    assert torch.allclose(weights, torch.tensor(1 / 4))

    @twins.faster(twins.output_loss)
    def output_loss(hidden, embedding, target, smoothing):
        return "mine"

    assert output_loss(None, None, None, 0) == "mine"
    assert capsys.readouterr().err.count("was edited") == 2


@pytest.mark.parametrize("kernel", [1, 3, 5])
@pytest.mark.parametrize(
    "mode, padding_mode", [("nearest", "zeros"), ("bilinear", "zeros"), ("nearest", "reflect")]
)
def test_fused_upsampling_equals_its_layers_however_they_are_set(kernel, mode, padding_mode):
    convolution = torch.nn.Conv2d(3, 4, kernel, padding=kernel // 2, padding_mode=padding_mode)
    block = torch.nn.Sequential(convolution, torch.nn.Tanh())
    layers = [torch.nn.Upsample(scale_factor=2, mode=mode), block]
    x = torch.randn(2, 3, 5, 6, requires_grad=True)
    twin = functools.partial(twins.Upsampling(*layers), x)
    literal = functools.partial(torch.nn.Sequential(*layers), x)
    assert_same_with_gradients(twin, literal, [x, *convolution.parameters()])


def test_softmax_with_its_axis_moved_equals_torchs():
    scores = torch.randn(3, 2, 5, 7, requires_grad=True)
    mask = torch.tensor([0.0] * 5 + [-torch.inf] * 2)
    assert_same_with_gradients(
        lambda: twins.softmax(scores + mask), lambda: (scores + mask).softmax(-1), [scores]
    )


def test_window_dropout_keeps_the_mean_and_is_not_the_papers():
    dropout = mnmt.make_dropout(mnmt.QUICK, 0.3)
    first = dropout(torch.ones(100_000))
    second = dropout(torch.ones(100_000))
    shares = [first.mean(), (first == 0).float().mean(), (first + second == 0).float().mean()]
    assert shares == pytest.approx([1, 0.3, 0.09], abs=0.01)
    assert type(mnmt.make_dropout(mnmt.PAPER, 0.3)) is torch.nn.Dropout


@pytest.mark.parametrize("r_drop", [0, 1])
def test_padding_a_batch_to_a_common_shape_keeps_its_gradients(float32, r_drop):
    model = mnmt.Model(replace(SMALL, dropout=0, r_drop=r_drop), 10).to(devices.DEVICE)
    batch = (mnmt.pad([[4, 5, 2], [6, 2]]), mnmt.pad([[7, 2], [8, 9, 4, 5, 2]]))
    padded = twins.in_a_common_shape(*batch)
    assert [x.shape for x in padded] == [(32, 8), (32, 8)]
    results = []
    for inputs in (batch, padded):
        loss = mnmt.backward(model, *inputs)
        results.append(torch.cat([loss[None], *(x.grad.flatten() for x in model.parameters())]))
    assert torch.allclose(*results, atol=1e-5)


@pytest.mark.skipif(ON_CPU, reason="on a CPU nothing is replayed")
def test_replayed_steps_give_the_same_gradients():
    model = mnmt.Model(replace(SMALL, dropout=0), 10).to(devices.DEVICE)
    mnmt.make_optimisers(model)
    plain = functools.partial(mnmt.backward, model)
    replayed = twins.replayed(plain)
    for length in (4, 5, 4):
        source, target = torch.randint(1, 10, (2, 3, length), device=devices.DEVICE)
        results = []
        for step in (replayed, plain):
            step(source, target)
            results.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        assert results[0].any()
        assert torch.allclose(*results, atol=1e-3)
