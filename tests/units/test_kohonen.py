import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from minisom import MiniSom

from hubert_lightning.errors import UserError
from hubert_lightning.units.kohonen import Kohonen, parse_lattice


def plane(shape, seed=0):
    rng = np.random.default_rng(seed)
    points = rng.random((6000, 2)) if shape == "square" else rng.normal(size=(6000, 2))
    if shape == "ring":
        points *= rng.uniform(0.6, 1, (6000, 1)) / np.linalg.norm(points, axis=1, keepdims=True)
    return np.split(points.astype("f4"), [5000])


def fit(net, frames):
    return net.fit(torch.from_numpy(frames), torch.device("cpu")).numpy()


def as_minisom(net, weights):
    peer = MiniSom(net.rows, net.columns, weights.shape[1])
    peer.get_weights()[:] = weights.reshape(net.rows, net.columns, -1)
    return peer


@pytest.mark.parametrize("shape", ["square", "gaussian", "ring"])
@pytest.mark.parametrize(("rows", "columns"), [(10, 10), (6, 9)])
def test_the_map_is_ordered_by_minisoms_measure(shape, rows, columns):
    fitted, held_out = plane(shape)
    net = Kohonen(rows, columns)
    weights = fit(net, fitted)
    error = net.topographic_error(torch.from_numpy(held_out), torch.from_numpy(weights))
    print(f"Topographic error: {error:.1%}")
    assert error == pytest.approx(as_minisom(net, weights).topographic_error(held_out), abs=0.003)
    assert error < 0.15
    shuffled = np.random.default_rng(0).permutation(weights)
    assert net.topographic_error(torch.from_numpy(held_out), torch.from_numpy(shuffled)) > 0.7


def test_it_quantises_as_well_as_minisom_with_the_same_last_radius():
    fitted, held_out = plane("gaussian")
    peer = MiniSom(8, 8, 2, sigma=1.2, decay_function="linear_decay_to_zero", random_seed=0)  # sigma ends at a third
    peer.train(fitted, 10_000, random_order=True)
    net = Kohonen(8, 8, radius=0.4)
    ours = as_minisom(net, fit(net, fitted))
    assert ours.quantization_error(held_out) < 1.03 * peer.quantization_error(held_out)


def test_a_chain_sorts_a_line():
    points = np.random.default_rng(0).random((2000, 1), dtype="f4")
    steps = np.diff(fit(Kohonen(1, 12), points)[:, 0])
    assert (steps > 0).all() or (steps < 0).all()


@settings(max_examples=15)
@given(st.integers(1, 5), st.integers(2, 5), st.integers(1, 60), st.floats(0.01, 9), st.integers(0, 2**63 - 1))
def test_weights_stay_among_the_frames_and_follow_the_seed(rows, columns, count, radius, seed):
    frames = 1000 + np.random.default_rng(seed).integers(3, size=(count, 3)).astype("f4")  # with many repeats
    first, second = (fit(Kohonen(rows, columns, 2, radius, seed), frames) for _ in range(2))
    assert first.shape == (rows * columns, 3) and (first == second).all()
    assert (first >= frames.min(0) - 0.1).all() and (first <= frames.max(0) + 0.1).all()


def test_a_lattice_is_rows_by_columns():
    assert parse_lattice("4x25") == parse_lattice("4 X 25") == (4, 25)
    for text in ("100", "0x5", "3x3x3", "-2x4"):
        with pytest.raises(UserError, match="as in 10x10"):
            parse_lattice(text)
