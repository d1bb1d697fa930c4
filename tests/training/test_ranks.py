"""Real processes, talking over gloo."""

import numpy as np
import pytest
import torch
from spies import packs
from support import NO_DROPOUT, TWO_RANKS, assert_same_weights, fit_arguments, hubert, hubert_process, spy

from hubert_lightning.data.units import UnitData
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.pack import Pack
from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
from hubert_lightning.training.logged import read_metrics

TORCHRUN = [*TWO_RANKS, "-m", "hubert_lightning"]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_two_ranks_give_the_gradient_of_one_process_on_the_joined_batch(tones, tmp_path, accumulation):
    settings = {
        "model": {"encoder": NO_DROPOUT, "clip_norm": None, "learning_rate": 0},
        "data": {"batch_seconds": 8 * accumulation},
        "trainer": {"devices": 2, "max_steps": 1, "callbacks": [spy("Record")]},
    }
    hubert_process(*fit_arguments(tones, tmp_path, settings), **({"launcher": TORCHRUN} if accumulation == 1 else {}))
    checkpoint = torch.load(tmp_path / "model.ckpt", weights_only=True)
    read = UnitData(**tones, **checkpoint["hubert"]["batches"]).training_packs()
    batches = [read(number) for number in range(2 * accumulation)]
    assert [row["masked"] for row in packs(tmp_path)] == [batch.pack.masked.index.tolist() for batch in batches]
    assert len({len(batch.pack.masked.index) for batch in batches}) > 1

    predictor = Predictor(Encoder(EncoderConfig(**checkpoint["hubert"]["encoder"])), ObjectiveConfig(), [4])
    predictor.load_state_dict(
        {name.removeprefix("network."): value for name, value in checkpoint["state_dict"].items()}
    )
    mask = np.concatenate([np.isin(batch.pack.frames.index, batch.pack.masked.index) for batch in batches])
    joined = Pack.of([waveform for batch in batches for waveform in batch.pack.waveforms], mask)
    sums = predictor(joined, torch.cat([batch.targets for batch in batches], 1))
    (sums["loss"] / sums["count"]).backward()
    expected = {f"network.{name}": parameter.grad for name, parameter in predictor.named_parameters()}
    torch.testing.assert_close(torch.load(tmp_path / "gradient.pt"), expected, rtol=1e-3, atol=1e-5)


@pytest.fixture(scope="module")
def two_ranks(tones, tmp_path_factory):
    """One shard, four workers each, layer drop 0.5, accumulation 2, and a NaN on rank 1 in the third update."""
    folder = tmp_path_factory.mktemp("two-ranks")
    settings = {
        "model": {"encoder": {"layer_drop": 0.5}},
        "data": {"workers": 4, "crop_seconds": 2},  # a longer utterance would come more often
        "trainer": {"devices": 2, "max_steps": 6, "callbacks": [spy("Record"), spy("Poison", steps=[2])]},
    }
    hubert_process(*fit_arguments(tones, folder, settings))
    return folder


def test_ranks_end_with_equal_weights_despite_layer_drop(two_ranks):
    assert_same_weights(two_ranks / "rank-0.pt", two_ranks / "rank-1.pt")


def test_one_shard_feeds_every_rank_and_worker_with_no_utterance_twice_in_a_pass(two_ranks):
    ids = [name for row in packs(two_ranks) for name in row["ids"]]
    first, second = ids[:24], ids[24:48]
    assert sorted(first) == sorted(second) == sorted(f"u{number}" for number in range(24))
    assert first != second


def test_a_nan_on_one_rank_is_skipped_by_all_and_counted(two_ranks):
    assert [row["train/skipped_updates"] for row in read_metrics(two_ranks) if "train/loss" in row] == [
        0,
        0,
        1,
        1,
        1,
        1,
    ]
    checkpoint = torch.load(two_ranks / "checkpoints" / "step-0000006.ckpt", weights_only=True)
    assert {int(state["step"]) for state in checkpoint["optimizer_states"][0]["state"].values()} == {5}
    assert all(tensor.isfinite().all() for tensor in checkpoint["state_dict"].values())


def test_uneven_shards_validate_once_each_and_as_on_one_rank(two_ranks, tones, tmp_path):
    data = [f"--data.{name}={tones[name]}" for name in ("valid", "valid_labels")]
    shown = hubert(
        "validate",
        "--ckpt_path",
        two_ranks,
        *data,
        "--trainer.precision=32-true",
        f"--trainer.default_root_dir={tmp_path}",
    )
    on_two, on_one = read_metrics(two_ranks)[-1], read_metrics(tmp_path)[-1]
    assert on_two["valid/utterances"] == 11 and "valid/masked_accuracy" in shown.out
    del on_two["trainer/global_step"], on_one["trainer/global_step"]
    assert on_two == pytest.approx(on_one, rel=1e-5)


def test_predict_lists_each_utterance_once_on_two_ranks(two_ranks, tones, tmp_path):
    arguments = [
        "predict",
        "--ckpt_path",
        two_ranks,
        f"--data.test={tones['valid']}",
        f"--trainer.default_root_dir={tmp_path}",
    ]
    lines = hubert_process(*arguments, "--trainer.devices=2").out.splitlines()
    assert lines == hubert(*arguments).out.splitlines()
    assert [line.split("\t")[0] for line in lines] == [f"u{number}" for number in range(11)]


COUNT_CORES = """
import os
from torch import distributed
from hubert_lightning.training.launch import cores_of_rank
distributed.init_process_group("gloo")
rank = distributed.get_rank()
bound, shared = cores_of_rank(set(range(8 * rank, 8 * rank + 8)), 2), cores_of_rank(set(range(16)), 2)
os.environ["SLURM_CPUS_PER_TASK"] = "5"
os.write(1, f"{bound} {shared} {cores_of_rank(set(range(128)), 2)}\\n".encode())
"""


def test_a_rank_counts_its_cores_whether_or_not_it_is_bound_to_them(tmp_path):
    (tmp_path / "count.py").write_text(COUNT_CORES)
    assert hubert_process(tmp_path / "count.py", launcher=TORCHRUN[:-2]).out.splitlines() == ["8 8 5"] * 2
