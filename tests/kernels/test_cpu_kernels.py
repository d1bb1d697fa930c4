"""Each fast way of computing something, against the plain way."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from test_encoder import masked_pack
from torch.nn import functional

from hubert_lightning.kernels import Linear, attend, dropout
from hubert_lightning.kernels.cpu import onednn
from hubert_lightning.kernels.cpu.masks import Mask
from hubert_lightning.models.position import PositionTerm

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
FAST_TYPES = [dtype for dtype, is_fast in onednn.FAST_TYPES.items() if is_fast]
needs_avx512 = pytest.mark.skipif(not FAST_TYPES, reason="They need a CPU with AVX-512.")


def with_gradients(function, inputs, dtype):
    inputs = [each.to(dtype).requires_grad_() for each in map(torch.clone, inputs)]
    output = function(*inputs)
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    return [each.double() for each in (output, *torch.autograd.grad(output, inputs, weights))]


def assert_near(found, exact, tolerance):
    for ours, theirs in zip(found, exact, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= tolerance * theirs.norm()


@needs_avx512
@given(
    st.integers(1, 70),
    *[st.sampled_from([5, 48, onednn.WIDE, onednn.WIDE + 9])] * 2,
    st.sampled_from([(1, 1, 0), (3, 2, 0), (3, 2, 1)]),
    st.sampled_from(FAST_TYPES or [None]),
)
def test_products_as_convolutions(rows, inputs, outputs, shape, dtype):
    torch.manual_seed(0)
    taps, stride, unread = shape
    given = [
        torch.randn((rows - 1) * stride + taps + unread, inputs),
        torch.randn(outputs, taps, inputs),
        torch.randn(outputs),
    ]
    exact = with_gradients(lambda x, w, b: functional.conv1d(x.T, w.mT, b, stride).T, given, torch.float64)
    assert_near(with_gradients(lambda *each: onednn.convolve(*each, stride), given, dtype), exact, TOLERANCES[dtype])


@pytest.mark.parametrize("shape", [(16,), (0, 16), (5, 16), (2, 5, 16)])
def test_a_linear_layer_takes_what_torchs_does(shape, monkeypatch):
    layer, x = Linear(16, 8), torch.randn(shape)
    expected = functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(layer(x).relu_(), expected.relu())
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.testing.assert_close(torch.func.vmap(layer)(x[None])[0], expected)


def test_bf16_works_where_onednn_is_held_to_older_instructions():
    code = "from hubert_lightning.kernels import *; x = torch.ones(4, 4).bfloat16(); print(linear(x, x).sum())"
    assert b"64" in subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    )


def test_in_evaluation_a_nan_stays_in_its_utterance():
    x = torch.randn(60, 12).index_fill(0, torch.tensor(29), torch.nan)
    assert PositionTerm(12, 128, 3).eval()(x, masked_pack([30, 30]).frames)[30:].isfinite().all()


@given(st.lists(st.integers(1, 150), min_size=1, max_size=3), st.sampled_from([1, 3, 16, 31, 128]), st.booleans())
def test_the_position_term_is_torchs_convolution_on_each_utterance(lengths, taps, training):
    torch.manual_seed(0)
    term, x = PositionTerm(12, taps, 3).double(), torch.randn(sum(lengths), 12, dtype=torch.float64, requires_grad=True)
    term.gain.data.uniform_(0.5, 2)
    weight = term.direction * term.gain / term.direction.norm(dim=(0, 1))
    plain = [functional.conv1d(each.T, weight, term.bias, padding=taps // 2, groups=3) for each in x.split(lengths)]
    plain = functional.gelu(torch.cat([each.T[:length] for each, length in zip(plain, lengths, strict=True)]))
    ours = term.train(training)(x, masked_pack(lengths).frames)
    assert_near([ours], [plain], 1e-12)
    assert_near(*(torch.autograd.grad(y.square().sum(), [x, *term.parameters()]) for y in (ours, plain)), 1e-10)


def test_spectra_in_bf16_are_as_close_as_a_few_roundings():
    torch.manual_seed(0)
    term, x, frames = PositionTerm(96, 128, 2), torch.randn(500, 96), masked_pack([200, 300]).frames
    exact = with_gradients(lambda x: term(x, frames), [x], torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert_near(with_gradients(lambda x: term(x, frames), [x], torch.bfloat16), exact, 8e-3)


@pytest.mark.parametrize("lengths", [[40, 1100], [2100]])
def test_long_utterances_attend_a_few_heads_at_a_time(lengths):
    frames, (q, k, v) = masked_pack(lengths).frames, torch.randn(3, sum(lengths), 5, 8)
    utterances = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v)), strict=True)
    expected = torch.cat([functional.scaled_dot_product_attention(*qkv) for qkv in utterances], 1)
    torch.testing.assert_close(attend(q, k, v, frames, frames, 0), expected.transpose(0, 1))


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_attention_with_dropout_is_the_same_in_every_type(dtype):
    pack = masked_pack([45, 70])

    def attention(q, k, v):
        torch.manual_seed(1)
        return attend(q, k, v, pack.frames, pack.frames, 0.1)

    given = list(torch.randn(3, 115, 2, 24, generator=torch.Generator().manual_seed(0)))
    assert_near(*(with_gradients(attention, given, each) for each in (dtype, torch.float64)), TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_dropout_onto_a_sum_follows_its_formula(dtype):
    torch.manual_seed(1)
    mask = Mask.draw((50, 40), 0.3)
    kept = (mask.odd * mask.column + mask.shift) > mask.last_dropped
    given = list(torch.randn(2, 50, 40))
    torch.manual_seed(1)
    found = with_gradients(lambda x, onto: dropout(x, 0.3, True, onto), given, dtype)
    assert_near(found, with_gradients(lambda x, onto: onto + x * kept / 0.7, given, torch.float64), TOLERANCES[dtype])
