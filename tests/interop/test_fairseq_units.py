"""k-means files in, and label files out."""

import joblib
import numpy as np
import pytest
import soundfile
import torch
from interop_helpers import AUDIO, fairseq_settings, fairseq_tensors, save_fairseq, small_corpus, torchaudio_model
from sklearn.cluster import MiniBatchKMeans
from support import mfcc_of, write_labels

from hubert_lightning.checkpoint.format import read_checkpoint
from hubert_lightning.cli.import_model import import_model
from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.errors import UserError
from hubert_lightning.interop.fairseq_labels import export_labels
from hubert_lightning.interop.pickles import read_cluster_centers
from hubert_lightning.models.clip import Clip
from hubert_lightning.prepare.prepare import prepare
from hubert_lightning.units.codebook import Codebook
from hubert_lightning.units.label import label


def save_kmeans(path, frames, clusters=5, **options):
    model = MiniBatchKMeans(clusters, n_init=1, max_iter=2, random_state=np.random.RandomState(0)).fit(frames)
    joblib.dump(model, path, **options)
    return model


def units_of(codebook):
    return next(Codebook.load(codebook).labeller(torch.device("cpu"), "fp32")([Clip(AUDIO)])).tolist()


def labelled(folder, corpus, clusters=5):
    folder.mkdir()
    save_kmeans(folder / "km.bin", mfcc_of(AUDIO).numpy(), clusters)
    import_model(str(folder / "km.bin"), folder / "codebook", features="mfcc")
    return label(corpus.location, folder / "codebook", folder / "labels", device="cpu", workers=1)


@pytest.mark.parametrize(("protocol", "dtype", "order"), [(3, "<f4", "C"), (4, "<f8", "F"), (5, ">f4", "C")])
def test_centres_are_read_as_stored(tmp_path, protocol, dtype, order):
    model = save_kmeans(tmp_path / "km.bin", mfcc_of(AUDIO).numpy())
    model.cluster_centers_ = model.cluster_centers_.astype(dtype, order=order)
    joblib.dump(model, tmp_path / "km.bin", protocol=protocol)
    assert np.array_equal(read_cluster_centers(tmp_path / "km.bin"), model.cluster_centers_)


def test_mfcc_codebook_gives_scikit_learns_units(tmp_path):
    frames, source = mfcc_of(AUDIO).numpy(), str(tmp_path / "km.bin")
    kmeans = save_kmeans(source, frames)
    with pytest.raises(UserError, match="--features"):
        import_model(source, tmp_path / "codebook")
    import_model(source, tmp_path / "codebook", features="mfcc")
    assert units_of(tmp_path / "codebook") == kmeans.predict(frames[::2]).tolist()
    save_kmeans(source, frames, compress=3)
    with pytest.raises(UserError, match="without compression"):
        import_model(source, tmp_path / "other", features="mfcc")


def test_layer_codebook_gives_scikit_learns_units_and_names_a_heads_labels(tmp_path):
    model, source = torchaudio_model(), str(tmp_path / "km.bin")
    head = torch.nn.Linear(32, 8).state_dict(prefix="final_proj.") | {"label_embs_concat": torch.randn(9, 8)}
    path = save_fairseq(tmp_path / "m.pt", model=fairseq_tensors(model) | head, cfg=fairseq_settings())
    frames = model.extract_features(AUDIO[None])[0][0][0].detach().numpy()
    kmeans = save_kmeans(source, frames)
    with pytest.raises(UserError, match="39 values"):
        import_model(source, tmp_path / "codebook", features="mfcc")
    import_model(source, tmp_path / "codebook", features=path, layer=1)
    assert units_of(tmp_path / "codebook") == kmeans.predict(frames).tolist()
    import_model(path, tmp_path / "out.ckpt", codebook=[tmp_path / "codebook"])
    target = {"codebook": Codebook.load(tmp_path / "codebook").header["fingerprint"], "units": 5}
    assert read_checkpoint(tmp_path / "out.ckpt")["hubert"]["targets"] == [target]


def by_length(corpus, labels):
    numbers = range(len(corpus))
    return {
        len(each.audio): (each.audio.tobytes(), each.metadata.get("text"), sequence.units.tolist())
        for each, sequence in zip(corpus.read(numbers), labels.read(numbers), strict=True)
    }


@pytest.mark.parametrize("texts", [("A BC", None, "я"), (None, None, None)])
def test_exported_labels_are_read_back_the_same(tmp_path, texts):
    corpus, out = small_corpus(tmp_path, texts), tmp_path / "out"
    labels = labelled(tmp_path / "units", corpus)
    export_labels(corpus.location, labels.location, out)
    root, *rows = (out / "train.tsv").read_text().splitlines()
    for name, samples in (row.split("\t") for row in rows):
        assert soundfile.info(f"{root}/{name}").frames == int(samples) and ".." not in name
    assert (out / "dict.km.txt").read_text() == "0 1\n1 1\n2 1\n3 1\n4 1\n"
    if texts[0]:
        assert sorted((out / "train.ltr").read_text().splitlines()) == ["", "A | B C |", "я |"]
    else:
        assert not (out / "train.wrd").exists()
    back = prepare(out / "train.tsv", tmp_path / "back", workers=1)
    assert by_length(back, LabelSet(tmp_path / "back" / "labels")) == by_length(corpus, labels)
    assert {"a.1", "два"} < {entry["id"] for entry in back.metadata()}
    with pytest.raises(UserError, match="another corpus"):
        export_labels(back.location, labels.location, tmp_path / "elsewhere")


def test_splits_share_a_folder_but_overwrite_nothing(tmp_path):
    corpus, out = small_corpus(tmp_path), tmp_path / "out"
    five, three = labelled(tmp_path / "five", corpus), labelled(tmp_path / "three", corpus, 3)
    for split in ("train", "valid"):
        assert export_labels(corpus.location, five.location, out, split)["utterances"] == 3
    for labels, split, fault in [(five, "train", "already exists"), (three, "test", "3 units"), (five, "../x", "name")]:
        with pytest.raises(UserError, match=fault):
            export_labels(corpus.location, labels.location, out, split)
    other = write_labels(tmp_path / "other", corpus.location, [np.arange(5)] * 3, 5)
    with pytest.raises(UserError, match="another codebook"):
        export_labels(corpus.location, other, out, "test")
