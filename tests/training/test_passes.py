"""Several packs in one pass, and the GPU's whole code path through `hubert fit` on a stand-in."""

import itertools
import json

import numpy as np
import pytest
import torch
from spies import notes
from stand_in_gpu import stand_in_gpu
from support import (
    NO_DROPOUT,
    TINY,
    TINY_LIPS,
    TWO_RANKS,
    assert_same_weights,
    fit_arguments,
    hubert,
    hubert_process,
    refusal,
    spy,
    tone_audio,
    weights,
    write_corpus,
    write_labels,
)

from hubert_lightning.data.transcripts import TranscriptData
from hubert_lightning.frames import count_frames
from hubert_lightning.kernels.graphs import ReplayedLayers
from hubert_lightning.models.pack import Pack
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.settings.reading import merged
from hubert_lightning.training.logged import read_metrics
from hubert_lightning.training.passes import pass_size

EXACT = {"data": {"batch_seconds": 32}, "trainer": {"precision": "64-true", "max_steps": 3}}
SEVERAL_FITS = """
import json, sys
from hubert_lightning.cli import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    main()
"""
ONLY_LAYER_DROP = NO_DROPOUT | {"layer_drop": 0.4, "layers": 3}


@pytest.fixture(scope="module")
def tasks(tones, talking, tmp_path_factory):
    """By name, the settings of `hubert fit` with layer drop but no dropout."""
    folder, rng = tmp_path_factory.mktemp("tasks"), np.random.default_rng(0)
    letters = [rng.integers(4, size=rng.integers(2, 6)) for _ in range(20)]
    waveforms, texts = [tone_audio(each.repeat(15), rng) for each in letters], [" ".join(map(str, n)) for n in letters]
    spoken = write_corpus(folder / "spoken", [waveforms], texts)
    seen = prepare(talking / "train.tsv", folder / "seen", video=True, workers=1)
    units = [rng.integers(4, size=count) for count in count_frames(seen.num_samples)]
    seen_labels = write_labels(folder / "seen-labels", seen.location, units, 4)
    cropped = {"crop_seconds": 1.6, "min_seconds": 0, "mask_span": 4}
    return {
        "pretrain": {"model": {"encoder": TINY | ONLY_LAYER_DROP}, "data": tones | cropped},
        "warped": {
            "model": {"encoder": TINY | ONLY_LAYER_DROP | {"frontend": "filterbank", "frequency_warp": 0.2}},
            "data": tones | cropped,
        },
        "ctc": {
            "task": "ctc",
            "model": {
                "encoder": TINY | {"layers": 3},
                "regularisation": {"ffn_dropout": 0, "layer_drop": 0.4},
                "channel_mask_span": 4,
                "freeze_steps": 1,
            },
            "data": {"train": spoken, "valid": spoken},
        },
        "decoder": {
            "task": "decoder",
            "model": {
                "encoder": TINY,
                "decoder": {"layers": 1, "width": 32, "heads": 2, "ffn_width": 32, "dropout": 0, "ffn_dropout": 0},
                "regularisation": {"ffn_dropout": 0, "layer_drop": 0.4},
                "search": {"length_limit": 0.1},
                "freeze_steps": 1,
            },
            "data": {"train": spoken, "valid": spoken},
        },
        "audio-visual": {
            "model": {"encoder": TINY_LIPS | ONLY_LAYER_DROP | {"subtract_still": True}},
            "data": {"train": seen.location, "train_labels": seen_labels, "masking": "inputs"}
            | {"valid": seen.location, "valid_labels": seen_labels}
            | cropped,
        },
    }


def fit(task, folder, *changes):
    common = {
        "model": {"learning_rate": 3e-3},
        "data": {"batch_seconds": 16, "pack_seconds": 4},
        "trainer": {"default_root_dir": str(folder), "max_steps": 4, "log_every_n_steps": 1},
    }
    return "fit", f"--config={json.dumps(merged(common, task, *changes))}"


def scores(folder):
    return {name: value for row in read_metrics(folder) for name, value in row.items() if "speed/" not in name}


@pytest.fixture(scope="module")
def one_at_a_time(tasks, tmp_path_factory):
    """By name, a task's settings in float64, and the folder of its fit with one pack in each pass."""
    fitted = {}
    for name, settings in tasks.items():
        task = merged(settings, EXACT, {"trainer": {"callbacks": [spy("FixStatistics")]}})
        fitted[name] = task, tmp_path_factory.mktemp(name)
        hubert(*fit(*fitted[name]))
    return fitted


def assert_same_fit(folder, expected):
    assert_same_weights(folder / "model.ckpt", expected / "model.ckpt", 1e-9)
    assert scores(folder) == pytest.approx(scores(expected), rel=1e-6)


@pytest.mark.parametrize("name", ["pretrain", "warped", "ctc", "audio-visual"])
def test_packs_at_once_changes_no_weight_and_no_score(one_at_a_time, tmp_path, name):
    task, expected = one_at_a_time[name]
    for count in (2, 3, 4):  # eight packs, three at once, make unequal passes
        hubert(*fit(task, tmp_path / str(count)), f"--data.packs_at_once={count}")
        assert_same_fit(tmp_path / str(count), expected)


def test_packs_at_once_changes_nothing_on_two_ranks(one_at_a_time, tmp_path):
    """All in one pair of processes, since starting them takes longer than a fit."""
    fits, expected = [], {}
    for name, count in itertools.product(("pretrain", "ctc", "decoder", "audio-visual"), (1, 2, 4)):
        folder = tmp_path / f"{name}, {count} at once"
        task, expected[folder] = one_at_a_time[name]
        fits.append([*fit(task, folder), f"--data.packs_at_once={count}", "--trainer.devices=2"])
    (tmp_path / "fits.py").write_text(SEVERAL_FITS)
    hubert_process(tmp_path / "fits.py", json.dumps(fits), launcher=TWO_RANKS)
    for folder in expected:
        assert_same_fit(folder, expected[folder])


def test_with_dropout_on_each_pack_still_drops_its_own_layers(tones, tmp_path, monkeypatch):
    drawn, draw = {1: [], 4: []}, Pack.draw_by_pack
    for count, rows in drawn.items():
        monkeypatch.setattr(Pack, "draw_by_pack", lambda *given, rows=rows: rows.append(draw(*given)) or rows[-1])
        hubert(*fit_arguments(tones, tmp_path / str(count)), f"--data.packs_at_once={count}")
    assert len(drawn[1]) == 4 * len(drawn[4]) and torch.equal(torch.cat(drawn[1], 1), torch.cat(drawn[4], 1))


def test_it_may_change_between_restarts(tasks, tmp_path):
    settings = EXACT, {"trainer": {"max_steps": 4, "val_check_interval": 3}}
    hubert(*fit(tasks["pretrain"], tmp_path / "straight", *settings))
    stop = {"trainer": {"callbacks": [spy("Interrupt", step=1, name="SIGTERM")]}}
    hubert(*fit(tasks["pretrain"], tmp_path / "run", *settings, stop), "--data.packs_at_once=3", fails=True)
    hubert(*fit(tasks["pretrain"], tmp_path / "run", *settings), "--data.packs_at_once=8")
    assert_same_weights(tmp_path / "run/model.ckpt", tmp_path / "straight/model.ckpt", 1e-9)
    assert [row["trainer/global_step"] for row in read_metrics(tmp_path / "run") if "valid/loss" in row] == [3, 4]


def test_the_autoencoder_takes_several_packs_too(tones, tmp_path):
    task = {
        "task": "autoencoder",
        "model": {"encoder": {"width": 8, "bottleneck": 4}, "pretraining": {"epochs": 0}},
        "data": {"train": tones["train"], "valid": tones["valid"], "pool_seconds": 4, "epoch_steps": 2},
    }
    small = {"data": {"batch_seconds": 2, "pack_seconds": 0.5}}
    hubert(*fit(task, tmp_path / "cpu", EXACT, small))
    hubert(*fit(task, tmp_path / "gpu", EXACT, small, on_stand_in()))
    assert_same_weights(tmp_path / "gpu/model.ckpt", tmp_path / "cpu/model.ckpt", 1e-9)
    assert set(notes(tmp_path / "gpu")["packs"]) == {4} and max(notes(tmp_path / "gpu")["valid"]) > 1


def test_a_limit_on_validation_counts_packs(tones, tmp_path):
    for count in (1, 4):
        limited = f"--data.packs_at_once={count}", "--trainer.limit_val_batches=2"
        hubert(*fit_arguments(tones, tmp_path / str(count)), *limited)
    assert scores(tmp_path / "1")["valid/utterances"] == scores(tmp_path / "4")["valid/utterances"] < 11
    assert "packs_at_once must be at least 1" in refusal(*fit_arguments(tones, tmp_path), "--data.packs_at_once=0")


@pytest.mark.parametrize(("share", "most", "size"), [(32, 13, 8), (32, 32, 32), (4, 13, 4), (7, 4, 4), (128, 13, 13)])
def test_passes_are_few_and_if_possible_equal(share, most, size):
    assert pass_size(share, most) == size


def on_stand_in(*others, **memory):
    return {"data": {"workers": 0}, "trainer": {"callbacks": [spy("OnStandInGpu", **memory), *others]}}


BF16 = {"trainer": {"precision": "bf16-mixed"}}


def moved(folder, start):
    return torch.cat([(tensor - start[name]).flatten() for name, tensor in weights(folder / "model.ckpt").items()])


@pytest.mark.parametrize("name", ["pretrain", "warped", "ctc", "decoder", "audio-visual"])
def test_replayed_layers_train_to_the_weights_of_plain_ones(tasks, tmp_path, name):
    """Two passes to an update, and for CTC a frozen encoder at first."""
    two = {"data": {"packs_at_once": 2}}
    hubert(*fit(tasks[name], tmp_path / "replayed", BF16, two, on_stand_in()))
    hubert(*fit(tasks[name], tmp_path / "plain", BF16, two, on_stand_in()), "--model.compile=false")
    assert notes(tmp_path / "replayed")["replayed"] == [True] * 8 and not notes(tmp_path / "replayed")["faults"]
    assert notes(tmp_path / "plain")["replayed"] == [False] * 8
    assert scores(tmp_path / "replayed") == pytest.approx(scores(tmp_path / "plain"), rel=0.02)
    hubert(*fit(tasks[name], tmp_path / "start", BF16, {"model": {"learning_rate": 0}, "trainer": {"max_steps": 1}}))
    replayed, plain = (moved(tmp_path / each, weights(tmp_path / "start/model.ckpt")) for each in ("replayed", "plain"))
    assert (replayed - plain).norm() < 0.05 * plain.norm()


@pytest.mark.parametrize("name", ["pretrain", "ctc"])
def test_as_many_packs_as_fit_are_taken_and_none_runs_out_of_memory(tasks, tmp_path, name):
    """The stand-in's graphs would keep every intermediate value, so they are off."""
    sizes = []
    for megabytes in (50, 1000):
        folder, settings = tmp_path / str(megabytes), (EXACT, {"model": {"compile": False}})
        log = hubert(*fit(tasks[name], folder, *settings, on_stand_in(megabytes=[megabytes]))).err
        sizes.append(max(notes(folder)["packs"]))
        assert f"takes its 8 packs of an update {sizes[-1]} at a time" in log
    assert 1 < sizes[0] < sizes[1] == 8 and max(notes(folder)["valid"]) > 1
    assert_same_weights(tmp_path / "50/model.ckpt", tmp_path / "1000/model.ckpt", 1e-9)


def test_graphs_that_do_not_fit_are_recorded_again_for_fewer_packs(tasks, tmp_path, monkeypatch):
    rooms, record = [], ReplayedLayers.record

    def short_of_memory(layers, *given):
        record(layers, *given)
        rooms.append(layers.rows)
        if layers.rows > 500:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(ReplayedLayers, "record", short_of_memory)
    hubert(*fit(tasks["pretrain"], tmp_path, BF16, {"data": {"batch_seconds": 32}}, on_stand_in()))
    assert rooms == sorted(rooms, reverse=True) and len(rooms) > 1 and set(notes(tmp_path)["packs"]) == {2}
    assert all(notes(tmp_path)["replayed"]) and not notes(tmp_path)["faults"]


def test_validate_test_and_predict_give_the_cpus_results(tasks, tmp_path):
    hubert(*fit(tasks["ctc"], tmp_path, BF16))
    corpus = tasks["ctc"]["data"]["valid"]
    given = [f"--ckpt_path={tmp_path}", f"--data.valid={corpus}", f"--data.test={corpus}", "--data.workers=0", "--json"]
    given += ["--trainer.precision=bf16-mixed"]
    expected = hubert("validate", *given).json
    with stand_in_gpu():
        assert hubert("validate", *given).json == pytest.approx(expected, rel=0.05)
        assert list(hubert("test", *given).json.values()) == pytest.approx(list(expected.values()), rel=0.05)
        assert len(hubert("predict", *given).out.splitlines()) == 20


def test_trials_cover_an_utterance_that_is_longer_than_a_pack(tasks):
    data = TranscriptData(valid=tasks["ctc"]["data"]["valid"], batch_seconds=1, pack_seconds=1)
    assert (
        data.sizes.largest_room("valid", 2).frames == 2 * count_frames(data.corpora["valid"][0].num_samples.max()) > 100
    )


def test_measuring_leaves_batch_statistics_alone(tasks, tmp_path):
    hubert(*fit(tasks["audio-visual"], tmp_path / "gpu", EXACT, on_stand_in()))
    hubert(*fit(tasks["audio-visual"], tmp_path / "cpu", EXACT), "--data.packs_at_once=8")
    assert_same_weights(tmp_path / "gpu/model.ckpt", tmp_path / "cpu/model.ckpt", 1e-9)


def test_ranks_with_unequal_memory_agree_and_a_signal_stops_them_an_update_later(tasks, tmp_path):
    settings = EXACT, {"model": {"compile": False}, "trainer": {"devices": 2, "max_steps": 5}}
    stop = spy("Interrupt", step=1, name="SIGTERM")
    stopped = hubert_process(
        *fit(tasks["pretrain"], tmp_path, *settings, on_stand_in(stop, megabytes=[1000, 25])), fails=True
    )
    assert stopped.code == 143 and "saved step 3" in stopped.err
    assert max(notes(tmp_path, rank=0)["packs"]) < 4  # alone, rank 0 would take all four


def test_two_ranks_replay_and_neither_waits_nor_broadcasts(tasks, tmp_path):
    quiet = {"data": {"batch_seconds": 32, "packs_at_once": 2}, "trainer": {"log_every_n_steps": 50}}
    watched = on_stand_in(spy("CountWork", step=2), spy("SaveWeights"))
    hubert_process(*fit(tasks["audio-visual"], tmp_path, BF16, quiet, watched), "--trainer.devices=2")
    for rank in (0, 1):
        work = notes(tmp_path, "work", rank)
        assert all(notes(tmp_path, rank=rank)["replayed"]) and not work["waits"]
        assert "allreduce_" in work["operators"] and not {"barrier", "broadcast_"} & set(work["operators"])
    assert_same_weights(tmp_path / "rank-0.pt", tmp_path / "rank-1.pt")


@pytest.mark.parametrize("encoder", [{}, {"frontend": "filterbank", "frequency_warp": 0.2}], ids=["waveform", "warped"])
def test_an_updates_operators_are_few_and_do_not_follow_the_utterances(tmp_path, encoder):
    """Base's twelve layers, dropout and position kernel, with narrow tensors."""
    work, shape = {}, TINY | {"layers": 12, "position_kernel": 128} | encoder
    for utterances in (6, 48):
        rng, folder = np.random.default_rng(0), tmp_path / str(utterances)
        units = [rng.integers(4, size=576 // utterances) for _ in range(utterances)]
        corpus = write_corpus(folder / "corpus", [[tone_audio(each, rng) for each in units]])
        data = {"train": corpus, "train_labels": write_labels(folder / "labels", corpus, units, 4), "min_seconds": 0}
        data |= {"batch_seconds": 11.52, "pack_seconds": 5.76, "mask_span": 3}
        task = {"model": {"encoder": shape | {"layer_drop": 0.2}}, "data": data, "trainer": {"log_every_n_steps": 50}}
        counted = on_stand_in(spy("CountWork", step=1)), {"data": {"workers": 1}, "trainer": {"max_steps": 3}}
        hubert(*fit(task, folder, BF16, *counted))
        work[utterances] = notes(folder, "work")
        for name in ("empty", "set_"):  # a worker's next buffer may happen to arrive in this update
            del work[utterances]["operators"][name]
        assert work[utterances]["utterances"] == utterances and all(notes(folder)["replayed"])
    launches = work[6]["launches"]
    print(f"{sum(work[6]['operators'].values())} operators, of which {sum(launches.values())} launch: {launches}")
    assert work[6]["operators"] == work[48]["operators"] and not work[6]["waits"]
    assert launches["replay"] == 22 and sum(launches.values()) - 22 < 500


@pytest.mark.parametrize(("name", "waits"), [("ctc", ["_ctc_loss"]), ("decoder", [])])
def test_only_the_ctc_loss_waits_in_fine_tuning(tasks, tmp_path, name, waits):
    quiet = {"trainer": {"log_every_n_steps": 50}}
    hubert(*fit(tasks[name], tmp_path, BF16, quiet, on_stand_in(spy("CountWork", step=2))))
    assert notes(tmp_path, "work")["waits"] == waits


def test_a_frozen_resnet_keeps_its_statistics(tasks, tmp_path):
    hubert(*fit(tasks["audio-visual"], tmp_path), "--model.encoder.frontend_grad_scale=0")
    assert not weights(tmp_path / "model.ckpt")["network.encoder.frontend.lips.stem_norm.running_mean"].any()
