import gc
import os
import random
from collections import Counter, defaultdict
from pathlib import Path

os.environ.update(
    WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", GLOO_SOCKET_IFNAME="lo", HF_HUB_DISABLE_TELEMETRY="1"
)
os.environ["OMP_NUM_THREADS"] = "1"  # each test process, and each rank, takes one core
TESTS = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(TESTS), str(TESTS.parent / "src")])  # for the ranks: spies, this tree

import hypothesis
import numpy as np
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")

LONGEST_FILES = ("test_slurm.py", "test_settings.py", "test_passes.py", "test_interruption.py", "test_failures.py")


def pytest_configure(config):
    """`pytest -m gpu` runs the tests that need a GPU. All others run on the CPU, whatever the machine has."""
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """A worker takes a whole file, so the longest go first, or one worker would end long after the others."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("They need a GPU. Run `make test-gpu` on a machine that has one.")
    for seed in (random.seed, np.random.seed, torch.manual_seed):  # so that no draw depends on the tests before
        seed(0)


def pytest_terminal_summary(terminalreporter):
    """What was skipped, by reason. So let each reason say what to set or install."""
    files_by_reason = defaultdict(Counter)
    for report in terminalreporter.stats.get("skipped", []):
        _, _, reason = report.longrepr
        files_by_reason[reason.removeprefix("Skipped: ")][Path(report.fspath).name] += 1
    if files_by_reason:
        terminalreporter.section("what was skipped")
    for reason, files in sorted(files_by_reason.items()):
        terminalreporter.line(f"{files.total()} skipped. {reason}")
        terminalreporter.line("    " + ", ".join(f"{name} ({count})" for name, count in sorted(files.items())))


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """A run collects garbage after each stage. Walking the libraries' objects would take half of a tiny run's time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def offline_wandb(tmp_path_factory):
    """Real wandb, as a user with no login has it. Other tests disable it, to spare its start."""
    import wandb

    folder = tmp_path_factory.mktemp("wandb")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WANDB_MODE", "offline")
        for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE", "WANDB_BASE_URL", "WANDB_PROJECT"):
            patch.delenv(name, raising=False)
        for name in ("NETRC", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
            patch.setenv(name, str(folder / name))
        wandb.teardown()  # it reads its settings once
        yield
        wandb.teardown()


@pytest.fixture(scope="session")
def real_data():
    """Only for tests whose point is a real recording. The others take `speech` or `speech_corpus`."""
    if not os.environ.get("HUBERT_TEST_DATA"):
        pytest.skip(
            "They need real recordings. Set HUBERT_TEST_DATA to a folder with librispeech/, grid/ and formats/."
        )
    return Path(os.environ["HUBERT_TEST_DATA"])


@pytest.fixture(scope="session")
def real_corpus(real_data, tmp_path_factory):
    from hubert_lightning.prepare.prepare import prepare

    return prepare(real_data / "librispeech" / "valid", tmp_path_factory.mktemp("real") / "corpus", workers=1)


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """Corpora whose units can be heard, with their labels, as `hubert fit` arguments."""
    from support import tone_corpus

    folder = tmp_path_factory.mktemp("tones")
    train, valid = tone_corpus(folder / "train", [24]), tone_corpus(folder / "valid", [7, 3, 1], seed=1)
    return {"train": train[0], "train_labels": train[1], "valid": valid[0], "valid_labels": valid[1]}


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    """A folder with three minutes of synthetic speech in train/, a little in valid/, and valid.phones.ctm."""
    from hubert_lightning.prepare.synthetic.speech import synthesize

    folder = tmp_path_factory.mktemp("speech") / "speech"
    synthesize(folder, minutes=3)
    return folder


@pytest.fixture(scope="session")
def speech_corpus(speech):
    """The synthetic training speech as a corpus: transcribed utterances of 2 to 8 s."""
    from hubert_lightning.prepare.prepare import prepare

    return prepare(speech / "train", speech.with_name("corpus"), workers=1)


@pytest.fixture(scope="session")
def corpora(speech_corpus, request):
    """For parity checks: the synthetic corpus, and the real one too where there is one."""
    found = {"synthetic": speech_corpus}
    if os.environ.get("HUBERT_TEST_DATA"):
        found["real"] = request.getfixturevalue("real_corpus")
    return found


@pytest.fixture(scope="session")
def talking(tmp_path_factory):
    """Manifests train.tsv and valid.tsv of ready crops, with phones.ctm. Each letter is a tone and a bright bar."""
    from support import TONES, tone_audio
    from video_helpers import write_video

    folder, rng, phones = tmp_path_factory.mktemp("talking"), np.random.default_rng(0), []
    for split, count in (("train", 16), ("valid", 4)):
        rows = ["path\ttext"]
        for name in (f"{split}{number}" for number in range(count)):
            letters = rng.permutation(TONES)[:3]
            bars = 60 + 130 * (np.arange(96) // 24 == np.repeat(letters, 8)[:, None])
            pictures = (bars[:, :, None] + rng.integers(9, size=(24, 96, 96))).astype(np.uint8)
            write_video(
                folder / f"{name}.mkv",
                pictures,
                audio=tone_audio(np.repeat(letters, 16), rng),
                codecs=("libx264", "pcm_s16le"),
            )
            rows.append(f"{name}.mkv\t{' '.join('abcd'[letter] for letter in letters)}")
            phones += [f"{name} 1 {0.32 * place} 0.32 {'abcd'[letter]}" for place, letter in enumerate(letters)]
        (folder / f"{split}.tsv").write_text("\n".join(rows))
    (folder / "phones.ctm").write_text("\n".join(phones))
    return folder
