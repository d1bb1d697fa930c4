"""ABX against its definition, written out triplet by triplet. benchmarks/abx.py compares it with fastabx."""

import math
from collections import defaultdict
from fractions import Fraction
from functools import cache
from itertools import product
from statistics import mean
from unittest import mock

import numpy as np
import pytest
import stand_in_gpu as stand_in
import torch
from corpus_helpers import write_audio
from hypothesis import given
from hypothesis import strategies as st
from inference_helpers import save_recognizer
from support import TONES, hubert, read_audio, refusal, tone_audio

import hubert_lightning
from hubert_lightning.evaluation import abx_features, dtw, triplets
from hubert_lightning.evaluation.abx_items import COLUMNS, TICKS, Item, aligned_items
from hubert_lightning.evaluation.alignments import read_alignments
from hubert_lightning.evaluation.triplets import Tokens, Triplets

HEADER = " ".join(COLUMNS)


def plain_distance(x, y):
    """Between vectors or units, by filling the whole table and then walking back through it."""
    if x.ndim == 1:
        grid = (x[:, None] != y).astype(float)
    else:
        x, y = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (x.astype(float), y.astype(float)))
        grid = np.arccos((x @ y.T).clip(-1, 1)) / math.pi
    cost = defaultdict(lambda: math.inf, {(-1, -1): 0})
    for i, j in np.ndindex(grid.shape):
        cost[i, j] = grid[i, j] + min(cost[i - 1, j - 1], cost[i, j - 1], cost[i - 1, j])
    total, steps = cost[i, j], 0
    while i >= 0:
        i, j = min([(i - 1, j - 1), (i, j - 1), (i - 1, j)], key=cost.__getitem__)
        steps += 1
    return total / steps


def plain_abx(labels, frames):
    """`labels` are each token's context, speaker and phone. The error within speakers, and across them."""
    distance = cache(lambda x, y: plain_distance(frames[x], frames[y]))
    groups = defaultdict(list)
    for number, label in enumerate(labels):
        groups[label].append(number)
    cells = {kind: defaultdict(lambda: defaultdict(list)) for kind in ("within", "across")}
    for own, other, asked in product(groups, repeat=3):
        if own[:2] == other[:2] and own[2] != other[2] and (asked[0], asked[2]) == (own[0], own[2]):
            errors = [
                (1 + np.sign(distance(x, a) - distance(x, b))) / 2
                for a, b, x in product(groups[own], groups[other], groups[asked])
                if x != a
            ]
            if errors:
                cells["within" if asked == own else "across"][own[2], other[2]][own[1]].append(mean(errors))
    return [mean(mean(map(mean, each.values())) for each in kind.values()) if kind else None for kind in cells.values()]


def random_tokens(rng, count, kinds=(2, 3, 3), longest=5):
    lengths = rng.integers(1, longest + 1, count)
    return Tokens(*(rng.integers(each, size=count) for each in kinds), lengths.cumsum() - lengths, lengths)


def random_vectors(rng, tokens):
    return torch.nn.functional.normalize(torch.from_numpy(rng.normal(size=(tokens.length.sum(), 6))).float())


@given(st.integers(0, 10**6), st.integers(2, 30), st.booleans(), st.sampled_from([500, 1 << 20]))
def test_the_rates_equal_the_definition_however_the_work_is_divided(seed, count, are_units, room):
    rng = np.random.default_rng(seed)
    tokens = random_tokens(rng, count)
    features = torch.from_numpy(rng.integers(3, size=tokens.length.sum())) if are_units else random_vectors(rng, tokens)
    expected = plain_abx(list(zip(*tokens[:3], strict=True)), np.split(features.numpy(), tokens.start[1:]))
    task = Triplets(tokens, None, rng)
    assert task.is_empty == (expected == [None, None])
    if not task.is_empty:
        with (
            mock.patch.object(triplets, "CPU_CHUNK_VALUES", room),
            mock.patch.object(dtw, "CPU_BATCH_CELLS", room // 20),
        ):
            assert list(task.error_rates(features[None])[0]) == pytest.approx(expected)


def test_sampling_keeps_to_its_limits_and_does_not_move_the_mean():
    rng = np.random.default_rng(0)
    tokens = random_tokens(rng, 240, kinds=(1, 6, 2), longest=1)
    features = torch.from_numpy(np.where(rng.random(240) < tokens.speaker / 6, rng.integers(2, size=240), tokens.phone))
    (whole,) = Triplets(tokens, None, rng).error_rates(features[None])
    assert np.unique(np.stack(tokens.sample(5, rng)[:3]), axis=1, return_counts=True)[1].tolist() == [5] * 12
    tasks = [Triplets(tokens.sample(5, rng), 2, rng) for _ in range(200)]
    assert len(tasks[0]._x) == 12 * 5 * (1 + 2)
    rates = np.array([task.error_rates(features[None])[0] for task in tasks])
    assert rates.mean(0) == pytest.approx(whole, abs=0.015) and rates.std(0).min() > 0


def test_a_gpu_is_waited_for_once():
    rng = np.random.default_rng(0)
    tokens = random_tokens(rng, 60)
    features, task = random_vectors(rng, tokens)[None], Triplets(tokens, None, rng)
    with stand_in.stand_in_gpu(), stand_in.Watch([features]) as watch:
        found = task.error_rates(features)
    assert found == task.error_rates(features) and watch.waits == ["cpu"]


@given(st.integers(0, 10**7), st.integers(1, 4000), st.sampled_from([25, 50]), st.sampled_from([100, 10_000]))
def test_an_items_frames_are_those_of_exact_decimals(start, length, rate, scale):
    onset, offset = Fraction(start, scale), Fraction(start + length, scale)
    item = Item("u", round(float(onset) * TICKS), round(float(offset) * TICKS), "A", ("", ""), None)
    half = Fraction(1, 2)
    assert item.frames(rate) == range(math.ceil(onset * rate - half), math.floor(offset * rate - half) + 1)


def test_pauses_and_gaps_are_no_items_and_end_a_triphone(tmp_path):
    said = {0: "SIL", 1: "A", 2: "B", 3: "C", 4: "+NSN+", 5: "A", 6: "B", 8: "C", 9: "sp"}
    (tmp_path / "ctm").write_text("".join(f"u 1 {start} 1 {phone}\n" for start, phone in said.items()))
    alignments = read_alignments(tmp_path / "ctm")
    assert list(aligned_items(alignments, {"u": "s"}, "triphone")) == [
        Item("u", TICKS, 4 * TICKS, "B", ("A", "C"), "s")
    ]
    phones = list(aligned_items(alignments, {"u": "s"}, "phone"))
    assert [item.onset // TICKS for item in phones] == [1, 2, 3, 5, 6, 8] and phones[4].neighbours == ("A", "")


@pytest.fixture(scope="module")
def spoken(tmp_path_factory):
    """A folder in which two speakers say tones of 80 ms, with a model, phone times, and their triphones as items."""
    folder, rng = tmp_path_factory.mktemp("abx"), np.random.default_rng(0)
    manifest, phones, items = ["path\tspeaker"], [], [HEADER]
    for number in range(4):
        name, speaker, said = f"u{number}", f"s{number % 2}", rng.integers(TONES - 1, size=20)
        write_audio(folder / f"audio/{name}.wav", tone_audio(said.repeat(4), rng))
        manifest.append(f"audio/{name}.wav\t{speaker}")
        phones += [f"{name} 1 {0.08 * place:.2f} 0.08 p{phone}" for place, phone in enumerate(said)]
        for place in range(len(said) - 2):
            before, phone, after = said[place : place + 3]
            items.append(f"{name} {0.08 * place:.2f} {0.08 * place + 0.24:.2f} p{phone} p{before} p{after} {speaker}")
    for name, lines in {"all.tsv": manifest, "phones.ctm": phones, "all.item": items}.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    save_recognizer(folder / "model.ckpt")
    hubert("prepare", folder / "all.tsv", folder / "corpus", "--workers=1")
    return folder


@pytest.fixture
def abx(spoken, monkeypatch):
    monkeypatch.chdir(spoken)
    return lambda *arguments: hubert("abx", *arguments, "--json").json


def expected_of(folder, frames):
    rows = [line.split() for line in (folder / "all.item").read_text().splitlines()[1:]]
    labels = [((before, after), speaker, phone) for *_, phone, before, after, speaker in rows]
    cut = [frames[name][round(float(onset) * 50) : round(float(offset) * 50)] for name, onset, offset, *_ in rows]
    return pytest.approx([100 * rate for rate in plain_abx(labels, cut)])


def test_a_models_layers_from_any_source_and_either_kind_of_times(abx, spoken):
    rows = abx("model.ckpt", "all.tsv", "--phones=phones.ctm", "--no-subsample")
    encoder = hubert_lightning.load(spoken / "model.ckpt")
    frames = {
        path.stem: encoder.features([torch.from_numpy(read_audio(path))], 2)[0].numpy()
        for path in spoken.glob("audio/*")
    }
    assert [rows[1]["within_speaker"], rows[1]["across_speaker"]] == expected_of(spoken, frames)
    assert [(row["layer"], row["items"]) for row in rows] == [(1, 72), (2, 72)]
    assert abx("model.ckpt", "audio", "--phones=all.item", "--no-subsample") == rows
    with mock.patch.object(abx_features.Compared, "passes", return_value=[slice(0, 1), slice(1, 2)]):
        assert abx("model.ckpt", "corpus", "--phones=phones.ctm", "--no-subsample") == rows


def test_a_codebooks_units(abx, spoken, tmp_path):
    hubert("cluster", "corpus", tmp_path / "book", "--features=mfcc", "--clusters=2")
    lines = hubert("units", tmp_path / "book", *sorted(spoken.glob("audio/*"))).out.splitlines()
    units = {f"u{number}": np.array(line.split("\t")[1].split(), dtype=int) for number, line in enumerate(lines)}
    (row,) = abx(tmp_path / "book", "corpus", "--phones=all.item")
    assert [row["within_speaker"], row["across_speaker"]] == expected_of(spoken, units)


def test_unnamed_speakers_are_not_taken_for_one(abx):
    (row,) = abx("mfcc", "audio", "--phones=phones.ctm", "--context=any")
    assert row["any_speaker"] < 10 and "within_speaker" not in row


def test_an_item_file_from_a_spreadsheet_gives_the_same(abx, spoken, tmp_path):
    lines = [";".join(line.replace(".", ",").split()[::-1]) for line in (spoken / "all.item").read_text().splitlines()]
    (tmp_path / "items.csv").write_bytes("\r\n".join([*lines, ";;;;;;", ""]).encode("utf-8-sig"))
    assert abx("mfcc", "audio", "--phones", tmp_path / "items.csv") == abx("mfcc", "audio", "--phones=all.item")


def test_items_with_no_frame_or_no_audio_are_counted_and_one_may_reach_the_end(abx, spoken, tmp_path):
    extra = "u0 0.012 0.02 p0 p0 p0 s0\ngone 0 1 p0 p0 p0 s0\nu0 1.5 1.65 p0 p1 p1 s0\n"
    (tmp_path / "more.item").write_text((spoken / "all.item").read_text() + extra)
    result = hubert("abx", "mfcc", "audio", "--phones", tmp_path / "more.item", "--json")
    assert result.json[0]["items"] == 73 and "lacks 1 of the 5 files" in result.err and "no frame" in result.err


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["#file onset offset #phone"], "has no column prev-phone"),
        ([HEADER], "gives no item"),
        ([HEADER, "u0 0 1 a b c"], "line 2 does not fill"),
        ([HEADER, "u0 2 1 a b c s"], "line 2 ends at 1"),
        ([HEADER, "other 0 1 a b c s"], "ids such as u0, and the times other"),
        ([HEADER, "u0 0 240 a b c s"], "Give times in seconds"),
        ([HEADER, "u0 0 1 a b c s", "u1 0 1 d b c s"], "make no triplet"),
        ([HEADER, "u0 0 1 a b c s", "u1 0 1 d b c s", "u1 8 9 d b c s"], "u1 run to 9.0 s"),
    ],
)
def test_bad_items_are_refused(spoken, tmp_path, lines, message):
    (tmp_path / "bad.item").write_text("\n".join(lines))
    assert message in refusal("abx", "mfcc", spoken / "audio", "--phones", tmp_path / "bad.item")


def test_a_span_for_ready_items_and_a_diverged_model_are_refused(abx, tmp_path):
    assert "Leave out --span" in refusal("abx", "mfcc", "audio", "--phones=all.item", "--span=phone")
    stored = torch.load("model.ckpt")
    stored["state_dict"]["network.encoder.projection.weight"].fill_(torch.nan)
    torch.save(stored, tmp_path / "nan.ckpt")
    assert "diverged" in refusal("abx", tmp_path / "nan.ckpt", "audio", "--phones=all.item")
