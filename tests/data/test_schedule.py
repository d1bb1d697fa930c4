import math
from collections import Counter
from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hubert_lightning.data.dealing import TrainingPasses, evaluation_passes, packs_per_rank
from hubert_lightning.data.schedule import Mixture, Stream, fit_to_budget, packs_in_order
from hubert_lightning.errors import UserError

lengths = st.lists(st.integers(1, 100), min_size=1, max_size=80).map(np.array)


def one_pass(stream, number):
    return [stream.pack(number * stream.packs_per_pass + place).tolist() for place in range(stream.packs_per_pass)]


@given(lengths, st.integers(100, 400), st.integers(0, 10**6))
def test_a_pass_holds_every_utterance_once_in_runs(frames, budget, number):
    packs = one_pass(Stream(np.arange(len(frames)), frames, budget, [0]), number)
    assert all(packs)
    assert sorted(utterance for pack in packs for utterance in pack) == list(range(len(frames)))
    assert all((np.diff(pack) % len(frames) == 1).all() for pack in packs)


def test_passes_differ_and_a_seed_repeats_them():
    def two_passes(seed):
        stream = Stream(np.arange(200), np.random.default_rng(0).integers(20, 100, 200), 300, [seed])
        return one_pass(stream, 0), one_pass(stream, 1)

    first, second = two_passes(0)
    assert sorted(first) != sorted(second) and first != sorted(first)
    assert (first, second) == two_passes(0) != two_passes(1)


@given(lengths, st.integers(100, 2000))
def test_cropping_fits_the_budget_and_takes_no_more_than_it_must(frames, budget):
    cropped = fit_to_budget(frames, budget)
    assert cropped.sum() <= budget and (cropped >= 1).all() and (cropped <= frames).all()
    assert (cropped == frames).all() or np.minimum(frames, cropped.max() + 1).sum() > budget


@given(lengths, st.integers(100, 400))
def test_evaluation_packs_keep_the_order_and_the_budget(frames, budget):
    packs = packs_in_order(frames, budget)
    assert [utterance for pack in packs for utterance in pack] == list(range(len(frames)))
    assert all(frames[pack.start : pack.stop].sum() <= budget for pack in packs)


@given(st.lists(st.floats(0.05, 1), min_size=1, max_size=5), st.integers(0, 10**7))
def test_any_stretch_of_a_mixture_keeps_the_weights_and_each_streams_order(weights, first):
    mixture = Mixture(weights)
    places = [mixture.locate(pack) for pack in range(first, first + 500)]
    for stream, count in Counter(stream for stream, _ in places).items():
        assert count == pytest.approx(500 * weights[stream] / sum(weights), abs=3)
        assert (np.diff([position for each, position in places if each == stream]) == 1).all()


def test_a_device_count_that_does_not_divide_the_update_is_refused_with_ones_that_do():
    assert packs_per_rank(32, 8, 87.5) == 4
    with pytest.raises(UserError, match=r"4 or 8 devices \(trainer.devices\), or set data.batch_seconds=2625"):
        packs_per_rank(32, 6, 87.5)


@given(st.integers(1, 9), st.integers(1, 4), st.integers(1, 12), st.integers(0, 5))
def test_passes_hold_a_ranks_own_packs_once_in_equal_shares(share, world_size, at_once, first):
    for rank in range(world_size):
        passes = TrainingPasses(first, share * world_size, rank, world_size, at_once)
        update = list(islice(passes, math.ceil(share / at_once)))
        assert list(chain(*update)) == [(first * share + place) * world_size + rank for place in range(share)]
        assert max(map(len, update)) <= min(at_once, min(map(len, update)) + 1)


@given(st.integers(1, 40), st.integers(1, 5), st.integers(1, 12))
def test_evaluation_takes_every_pack_once_in_as_many_passes_on_each_rank(packs, world_size, at_once):
    ranks = [evaluation_passes(packs, rank, world_size, at_once) for rank in range(world_size)]
    in_turn = list(chain(*zip(*ranks, strict=True)))
    assert list(chain(*in_turn)) == list(range(packs)) and max(map(len, in_turn)) <= at_once


@given(st.lists(st.integers(1, 50), min_size=1, max_size=60), st.integers(50, 200))
def test_no_pack_passes_its_streams_bound(frames, pack_frames):
    frames = np.array(frames)
    stream = Stream(np.arange(len(frames)), frames, pack_frames, [0])
    assert max(frames[stream.pack(position)].sum() for position in range(100)) <= stream.largest_pack
