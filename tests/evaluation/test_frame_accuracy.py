import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.dummy import DummyClassifier
from sklearn.naive_bayes import CategoricalNB
from support import hubert, refusal

from hubert_lightning.corpus.labels import LabelSet
from hubert_lightning.evaluation.accuracy import frame_accuracy, mapping_part
from hubert_lightning.report.lattice import lattice_plot


@given(st.integers(0, 1000))
def test_it_equals_scikit_learns_classifiers(seed):
    rng = np.random.default_rng(seed)
    phones = rng.choice(4, 600, p=[0.1, 0.5, 0.25, 0.15])
    units = (3 * phones + rng.integers(5, size=600))[:, None]
    units[-20:] = 14  # never seen in the first part
    weights, counts = rng.random(600), np.zeros((2, 4, 15))  # the weights leave no ties
    np.add.at(counts, ((np.arange(600) >= 150).astype(int), phones, units[:, 0]), weights)
    first, rest = ((units[part], phones[part], weights[part]) for part in (slice(150), slice(150, None)))
    commonest = DummyClassifier().fit(*first)
    guesses = CategoricalNB(alpha=1e-9, min_categories=15).fit(*first).predict(rest[0])
    guesses = np.where(np.isin(rest[0][:, 0], first[0]), guesses, commonest.predict(rest[0]))
    assert frame_accuracy(*counts) == pytest.approx(
        {
            "frame_accuracy": np.average(guesses == rest[1], weights=rest[2]),
            "commonest_phone_accuracy": commonest.score(*rest),
        }
    )


@given(st.lists(st.text(), min_size=2, max_size=30, unique=True), st.floats(0.01, 0.99))
def test_the_split_ignores_the_order_and_leaves_something_on_each_side(ids, share):
    part = mapping_part(ids, share)
    assert 0 < part.sum() < len(ids) and abs(part.sum() - share * len(ids)) <= 1
    assert (mapping_part(ids[::-1], share) == part[::-1]).all()


def test_only_utterances_held_out_are_scored(tones, tmp_path):
    """Each unit is one phone in the first part and another in the rest, so only a leak could score."""
    labels = LabelSet(tones["train_labels"])
    sequences, phones = list(labels.read(range(len(labels)))), tmp_path / "phones.ctm"
    part = mapping_part([each.id for each in sequences], 0.25)

    def evaluate(shift, count=None):
        lines = [
            f"{each.id} 1 {frame / 50} 0.02 p{(unit + shift * (not maps)) % 4}\n"
            for each, maps in list(zip(sequences, part, strict=True))[:count]
            for frame, unit in enumerate(each.units)
        ]
        phones.write_text("".join(lines))
        return hubert("evaluate", labels.location, "--phones", phones, "--mapping-share=0.25", "--json").json

    same, shifted = evaluate(0), evaluate(1)
    assert (same["frame_accuracy"], same["mapping_utterances"], shifted["frame_accuracy"]) == (1, 6, 0)
    assert same["commonest_phone_accuracy"] < 0.4 and shifted["phone_purity"] > 0.6
    assert evaluate(0, count=1)["frame_accuracy"] is None
    assert "between 0 and 1" in refusal("evaluate", labels.location, "--phones", phones, "--mapping-share=20")


def test_the_lattice_names_each_neuron_that_won_and_escapes_the_names():
    svg = lattice_plot(np.array([[5, 4, 0, 0, 9, 0], [1, 0, 3, 0, 0, 0]]), ["<a>", "ŋ"], 2, 3)
    assert (svg.count(">&lt;a&gt;<"), svg.count(">ŋ<")) == (4, 2)  # each once more in the legend
