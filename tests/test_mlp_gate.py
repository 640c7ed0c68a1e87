"""The MLP's gate, which the script applies to the MLP's input, is a gate on its output."""

import dataclasses

import pytest
import torch
from support import random_model, settings_for

import train_gpt as tg


def mlp_of(layer, x):
    return layer.mlp(layer.mlp_input(x), layer.matrices(x.dtype), tg.NOTHING_ATTACHED)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return random_model(settings_for(VOCAB_SIZE=64, NUM_LAYERS=2, NUM_LOOPS=0)).layers[1]


def test_it_multiplies_the_output_by_a_sigmoid_of_the_residuals_first_channels(layer):
    layer.mlp_gate_bias.fill_(0.5)
    x = 4 * torch.randn(2, 50, layer.config.model_dim)
    gate = torch.sigmoid(x[..., :12] @ layer.mlp_gate + 0.5)[..., None]
    assert gate.min() < 0.2 and gate.max() > 0.8
    gated = mlp_of(layer, x)
    layer.config = dataclasses.replace(layer.config, mlp_gate_enabled=False)
    torch.testing.assert_close(gated, gate * mlp_of(layer, x))


def test_a_closed_gate_has_a_gradient(layer):
    layer.mlp_gate_bias.fill_(-500)
    x = torch.randn(1, 5, layer.config.model_dim, requires_grad=True)
    output = mlp_of(layer.requires_grad_(), x)
    grads = torch.autograd.grad(output.sum(), [x, layer.mlp_gate, layer.mlp_gate_bias])
    assert not output.any() and all(grad.isfinite().all() for grad in grads)


def test_it_starts_nearly_open():
    layer = tg.GPT(settings_for(VOCAB_SIZE=64).model, torch.float32, tg.Kernels()).randomize(0).layers[0]
    assert not layer.mlp_gate.any() and layer.mlp_gate_bias.tolist() == [5]
