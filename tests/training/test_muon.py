import copy

import pytest
import torch
from support import TINY, assert_same_weights, fit_arguments, hubert, spy

from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.training.optimizers import make_optimizer


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return Encoder(EncoderConfig(**TINY))


def muon(encoder):
    return make_optimizer("muon", [{"params": encoder.parameters()}], encoder.parameters(), 1e-3, 0.1, eps=1e-6)


def test_it_follows_torchs_muon_on_matrices_and_adamw_on_the_rest(encoder):
    start, reference = copy.deepcopy(encoder), copy.deepcopy(encoder)
    ours, matrices = muon(encoder), [each for each in reference.parameters() if each.ndim == 2]
    vectors = [each for each in reference.parameters() if each.squeeze().ndim == 1]
    theirs = [
        torch.optim.Muon(matrices, 1e-3, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(vectors, 1e-3, (0.9, 0.98), 1e-6, 0.1),
    ]
    for _ in range(5):
        for mine, other in zip(encoder.parameters(), reference.parameters(), strict=True):
            other.grad = torch.randn_like(other)
            mine.grad = 7 * other.grad
        ours.grad_scale, ours.found_inf = torch.tensor(7.0), torch.tensor(0.0)
        for optimizer in (ours, *theirs):
            optimizer.step()
    for before, mine, other in zip(*(each.parameters() for each in (start, encoder, reference)), strict=True):
        if other.ndim == 2 or other.squeeze().ndim == 1:
            assert (mine - other).norm() < 0.05 * (other - before).norm()  # both orthogonalise in bf16
        assert not torch.equal(mine, before)


def test_a_skipped_update_leaves_no_trace(encoder):
    before, optimizer = copy.deepcopy(encoder.state_dict()), muon(encoder)
    for parameter in encoder.parameters():
        parameter.grad = torch.full_like(parameter, torch.nan)
    optimizer.grad_scale, optimizer.found_inf = torch.tensor(torch.nan), torch.tensor(1.0)
    optimizer.step()
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)
    assert not any(value.any() for state in optimizer.state.values() for value in state.values())


def test_it_resumes_exactly_even_if_recomputing_is_switched_on(tones, tmp_path):
    settings = {"model": {"optimizer": "muon"}, "data": {"batch_seconds": 4}}
    hubert(*fit_arguments(tones, tmp_path / "whole", settings))
    interrupt = {"trainer": {"callbacks": [spy("Interrupt", step=1, name="SIGINT")]}}
    hubert(*fit_arguments(tones, tmp_path / "parts", settings, interrupt), fails=True)
    assert "step 2" in hubert(*fit_arguments(tones, tmp_path / "parts", settings), "--model.recompute=true").err
    assert_same_weights(tmp_path / "whole/model.ckpt", tmp_path / "parts/model.ckpt")
