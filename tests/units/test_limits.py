"""The memory that a job may use, and input that is refused before it can fail further in."""

import numpy as np
import pytest
import soundfile
import torch
from support import TINY, refusal, write_corpus

from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.errors import UserError
from hubert_lightning.evaluation.abx_features import Compared
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.prepare.prepare import prepare, survey
from hubert_lightning.system import host_memory

NOISE = np.random.default_rng(0).uniform(-0.1, 0.1, 16000).astype(np.float32)


@pytest.fixture
def corpus(tmp_path):
    write_corpus(tmp_path / "corpus", [[NOISE] * 4])
    return tmp_path / "corpus"


@pytest.mark.parametrize(
    ("line", "folder", "name", "unlimited"),
    [("0::", "", "memory.max", "max"), ("4:memory:", "memory", "memory.limit_in_bytes", 2**63 - 4096)],
)
def test_a_jobs_limit_on_memory_counts(tmp_path, corpus, monkeypatch, line, folder, name, unlimited):
    """SLURM sets it on the job's group, and the process is in that of a step."""
    step = tmp_path / folder / "job_7/step_0"
    step.mkdir(parents=True)
    (step / name).write_text(f"{unlimited}\n")
    (tmp_path / "own").write_text(f"3:cpuset:/\n{line}/job_7/step_0\n")
    monkeypatch.setattr(host_memory, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "GROUPS_FOLDER", tmp_path)
    layers, cpu = Compared(InputSpec(), [1, 2, 3], 10, None), torch.device("cpu")
    assert len(layers.passes(100, cpu)) == 1

    (step.parent / name).write_text("20000\n")
    assert host_memory.host_bytes() == 20000
    assert layers.passes(100, cpu) == [slice(0, 2), slice(2, 4)]  # a layer takes 4,000 bytes
    assert "give the job more memory" in refusal("cluster", corpus, tmp_path / "book", "--clusters=2")


def test_negative_workers_are_refused(tmp_path, corpus):
    assert "workers is -1" in refusal("cluster", corpus, tmp_path / "book", "--clusters=2", "--workers=-1")


def test_hidden_states_refuses_whole_numbers():
    with pytest.raises(UserError, match="Give floats"):
        Encoder(EncoderConfig(**TINY)).hidden_states(torch.ones(1, 800, dtype=torch.int16))


def test_fairseq_units_may_have_their_extension_in_capitals(tmp_path):
    soundfile.write(tmp_path / "a.wav", NOISE, 16000)
    (tmp_path / "train.tsv").write_text(f"{tmp_path}\na.wav\t16000\n")
    (tmp_path / "train.KM").write_text("6 " * 49 + "\n")
    prepare(tmp_path / "train.tsv", tmp_path / "out", workers=1)
    assert LabelSet(tmp_path / "out/labels").counts.tolist() == [0] * 6 + [49]


def test_a_fairseq_row_needs_its_audio(tmp_path):
    (tmp_path / "train.tsv").write_text("/\na\ta.mp4\t\t25\t16000\n")
    with pytest.raises(UserError, match="line 2 names no audio"):
        survey(tmp_path / "train.tsv")
