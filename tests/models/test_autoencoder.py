import numpy as np
import pytest
import torch
from sklearn.neural_network import BernoulliRBM
from torch import nn
from torch.nn import functional

from hubert_lightning.models.autoencoder import Autoencoder, AutoencoderConfig
from hubert_lightning.models.boltzmann import contrastive_divergence


def test_the_default_shape_is_the_papers():
    with torch.device("meta"):
        layers = [each for each in Autoencoder(AutoencoderConfig()).modules() if isinstance(each, nn.Linear)]
    assert [layers[0].in_features, *(each.out_features for each in layers)] == [440, 1024, 1024, 80, 1024, 1024, 120]
    assert AutoencoderConfig().outputs == slice(160, 280)  # the middle three of eleven frames


def machine():
    torch.manual_seed(0)
    return nn.Linear(6, 4).double(), torch.randn(6, dtype=torch.float64, requires_grad=True)


def test_the_bernoulli_gradient_is_that_of_scikit_learns_free_energy():
    (layer, bias), visible = machine(), torch.rand(9, 6, dtype=torch.float64)
    objective, reconstruction = contrastive_divergence(visible, layer, bias, gaussian=False)
    objective.backward()
    peer = BernoulliRBM(4)
    parameters = {"components_": layer.weight, "intercept_hidden_": layer.bias, "intercept_visible_": bias}
    vars(peer).update({name: value.detach().numpy().copy() for name, value in parameters.items()})

    def gap():
        return (peer._free_energy(visible.numpy()) - peer._free_energy(reconstruction.numpy())).sum()

    for name, parameter in parameters.items():
        for place in np.ndindex(parameter.shape):
            before = gap()
            getattr(peer, name)[place] += 1e-7
            assert parameter.grad[place] == pytest.approx((gap() - before) / 1e-7, abs=1e-5)


@pytest.mark.parametrize("gaussian", [True, False])
def test_reconstructions_come_from_sampled_hidden_units(gaussian):
    (layer, bias), visible = machine(), torch.rand(1, 6, dtype=torch.float64).expand(20_000, 6)
    _, reconstruction = contrastive_divergence(visible, layer, bias, gaussian)
    drive = reconstruction if gaussian else reconstruction.logit()
    hidden = torch.linalg.lstsq(layer.weight.T, (drive - bias).T).solution.T
    torch.testing.assert_close(hidden, hidden.round().clamp(0, 1))
    torch.testing.assert_close(hidden.mean(0), layer(visible[0]).sigmoid(), atol=0.015, rtol=0)


def test_the_unrolled_network_runs_the_machines_up_and_down():
    torch.manual_seed(0)
    network, inputs = Autoencoder(AutoencoderConfig(2, 1, width=7, bottleneck=3)), torch.randn(5, 200)
    for bias in network.visible_biases:
        nn.init.normal_(bias)
    network.unroll()
    values = network.encoder(inputs)
    for number in (2, 1, 0):
        values = functional.linear(values, network.encoder.layers[number].weight.T, network.visible_biases[number])
        values = values.sigmoid() if number else values
    torch.testing.assert_close(network(inputs), (values - inputs)[:, 40:160].square().mean(1))
