"""The real kernels, interpreted and compiled with no card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.triton_attention import attend_plainly


def printed(part, **environment):
    command = [sys.executable, Path(__file__).with_name("triton_checks.py"), part]
    return list(map(float, subprocess.check_output(command, env=os.environ | environment).split()))


def test_outputs_and_gradients_are_the_plain_ones_with_and_without_dropout():
    errors = printed("interpret", TRITON_INTERPRET="1")
    assert len(errors) == 3 and max(errors) < 2e-6


def test_they_build_for_an_a100_and_an_h100_and_fit_a_smaller_cards_shared_memory(tmp_path):
    shared_bytes = printed("build", TRITON_CACHE_DIR=str(tmp_path))
    assert len(shared_bytes) == 9 and max(shared_bytes) <= 99 << 10


def test_dropout_is_unbiased_and_uncorrelated():
    frames, q = Frames.of_lengths([1000]), torch.zeros(1000, 2, 1000)
    values = torch.eye(1000)[:, None].expand(-1, 2, -1)  # so that the output is the weights
    first, second = (attend_plainly(q, q, values, frames, frames, 0.1, torch.tensor([n, 8, 9 + n])) for n in (1, 77))
    assert first.sum(2).mean().item() == pytest.approx(1, abs=0.002)
    dropped, other_head, other_seed = ((x == 0).float() for x in (first[:, 0], first[:, 1], second[:, 0]))
    for lines in (dropped, dropped.T):  # as for independent draws
        assert lines.sum(1).var().item() == pytest.approx(90, rel=0.15)
        assert torch.corrcoef(lines[:300]).triu(1).square().sum().item() / (300 * 299 / 2) < 1.2e-3
    assert [(dropped * x).mean().item() for x in (other_head, other_seed)] == pytest.approx([0.01] * 2, abs=0.0005)
