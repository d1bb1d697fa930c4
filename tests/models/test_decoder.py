"""The decoder against torch's own, and its search against slow and plain ones."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stand_in_gpu import Watch, stand_in_gpu
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from hubert_lightning.errors import UserError
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models import decoder_search
from hubert_lightning.models.clip import Clip, InputSpec
from hubert_lightning.models.decoder import Decoder, DecoderConfig
from hubert_lightning.models.decoder_search import SearchConfig, search
from hubert_lightning.models.hypotheses import Hypotheses
from hubert_lightning.models.orthography import tidy
from hubert_lightning.models.pauses import cut_at_pauses, is_lifeless
from hubert_lightning.models.pieces import END, UNKNOWN, Pieces

WIDTH = 16
THEIR_NAMES = {
    "self_qkv.": "self_attn.in_proj_",
    "self_out.": "self_attn.out_proj.",
    "cross_out.": "multihead_attn.out_proj.",
    "ffn_in.": "linear1.",
    "ffn_out.": "linear2.",
    "self_norm.": "norm1.",
    "cross_norm.": "norm2.",
    "ffn_norm.": "norm3.",
}


def random_decoder(pieces, seed, spread=0.3):
    torch.manual_seed(seed)
    decoder = Decoder(DecoderConfig(2, WIDTH, 2, 24, 0, 0, 0), WIDTH, pieces).double().eval()
    for parameter in decoder.parameters():
        parameter.data += spread * torch.randn_like(parameter)
    return decoder


def heard(lengths):
    return torch.randn(sum(lengths), WIDTH, dtype=torch.float64), Frames.of_lengths(lengths)


def as_torch_names(ours):
    theirs = {}
    for name, tensor in ours.items():
        if "cross_q." in name:
            tensor = torch.cat([tensor, ours[name.replace("cross_q", "cross_kv")]])
            name = name.replace("cross_q.", "multihead_attn.in_proj_")
        for old, new in THEIR_NAMES.items():
            name = name.replace(old, new)
        if "cross_kv" not in name and name != "embeddings":
            theirs[name] = tensor
    return theirs


def test_logits_and_gradients_equal_those_of_torchs_decoder():
    ours, lengths = random_decoder(11, 0).train(), [7, 1, 40, 3]
    encoded, frames = heard([33, 70, 1, 9])
    previous, weights = torch.randint(11, (sum(lengths),)), torch.randn(sum(lengths), 11, dtype=torch.float64)
    logits = ours(previous, Frames.of_lengths(lengths), encoded.requires_grad_(), frames)
    (logits * weights).sum().backward()

    layer = nn.TransformerDecoderLayer(WIDTH, 2, 24, 0.0, batch_first=True, norm_first=True)
    theirs = nn.TransformerDecoder(layer, 2, nn.LayerNorm(WIDTH)).double()
    theirs.load_state_dict(as_torch_names(ours.state_dict()))
    embeddings, memory = (x.detach().clone().requires_grad_() for x in (ours.embeddings, encoded))
    angles = np.arange(2, 42)[:, None] / 10_000 ** np.linspace(0, 1, WIDTH // 2)
    x = embeddings[pad_sequence(previous.split(lengths), True)] + torch.tensor(np.c_[np.sin(angles), np.cos(angles)])
    x = theirs(
        x,
        pad_sequence(memory.split(frames.lengths), True),
        tgt_mask=torch.ones(40, 40, dtype=torch.bool).triu(1),
        memory_key_padding_mask=torch.arange(70) >= torch.tensor(frames.lengths)[:, None],
    )
    expected = x[torch.arange(40) < torch.tensor(lengths)[:, None]] @ embeddings.T
    (expected * weights).sum().backward()

    gradients = as_torch_names({name: each.grad for name, each in ours.named_parameters()})
    torch.testing.assert_close(
        [logits, encoded.grad, ours.embeddings.grad, gradients],
        [expected, memory.grad, embeddings.grad, {name: each.grad for name, each in theirs.named_parameters()}],
        rtol=0,
        atol=1e-9,
    )


def test_the_base_decoder_has_the_papers_size():
    with torch.device("meta"):
        assert round(sum(each.numel() for each in Decoder(DecoderConfig(), 768, 1000).parameters()) / 1e6) == 57


@torch.no_grad()
def without_cache(decoder, encoded, sequences):
    """The (steps, pieces) log probabilities after END and after each piece of each sequence."""
    rows = Frames.of_lengths([len(each) + 1 for each in sequences])
    previous = torch.tensor([piece for each in sequences for piece in (END, *each)])
    frames = Frames.of_lengths([len(encoded)] * len(sequences))
    return decoder(previous, rows, encoded.repeat(len(sequences), 1), frames).log_softmax(1).split(rows.lengths)


@torch.no_grad()
def test_the_cache_changes_nothing_however_hypotheses_branch_and_utterances_leave():
    decoder, (encoded, frames) = random_decoder(9, 1), heard([5, 40, 12])
    hypotheses, written = Hypotheses(decoder, encoded, frames, 49), {number: [[]] for number in range(3)}
    hypotheses.extend(torch.zeros(3, 1, dtype=torch.long), torch.full((3, 1), END))
    for step in range(12):  # the cache outgrows its room
        if step == 3:
            del written[1]
            hypotheses.keep(np.array([0, 2]))
        parents, pieces = torch.randint(len(written[0]), (len(written), 4)), torch.randint(2, 9, (len(written), 4))
        for number, own_parents, own_pieces in zip(written, parents.tolist(), pieces.tolist(), strict=True):
            written[number] = [[*written[number][a], b] for a, b in zip(own_parents, own_pieces, strict=True)]
        expected = [without_cache(decoder, encoded.split(frames.lengths)[n], own) for n, own in written.items()]
        expected = torch.stack([torch.stack(each)[:, -1] for each in expected])
        torch.testing.assert_close(hypotheses.extend(parents, pieces).log_softmax(2), expected, rtol=0, atol=1e-10)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.lists(st.integers(1, 12), min_size=1, max_size=4), st.sampled_from([0.0, 1.0, 3.0]))
def test_a_beam_of_one_is_greedy(seed, lengths, penalty):
    decoder, (encoded, frames) = random_decoder(5, seed), heard(lengths)
    found = search(decoder, encoded, frames, SearchConfig(1, penalty))
    for own, result in zip(encoded.split(lengths), found, strict=True):
        pieces = []
        while True:
            scores = without_cache(decoder, own, [pieces])[0][-1]
            scores[UNKNOWN] = -math.inf
            if (best := int(scores.argmax())) == END or len(pieces) == len(own):
                break
            pieces.append(best)
        assert (result.pieces, result.ended) == (pieces, best == END)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([0.0, 1.0, 2.0]), st.sampled_from([0.0, 0.4, 1.0]))
def test_a_wide_beam_is_an_exhaustive_search(seed, penalty, weight):
    decoder, (encoded, frames) = random_decoder(5, seed), heard([4, 1, 3])
    ctc = (2 * torch.randn(8, 5, dtype=torch.float64)).log_softmax(1)
    found = search(decoder, encoded, frames, SearchConfig(400, penalty, 1.0, weight), ctc)
    for own, own_ctc, result in zip(encoded.split(frames.lengths), ctc.split(frames.lengths), found, strict=True):
        every = [each for size in range(len(own) + 1) for each in itertools.product((2, 3, 4), repeat=size)]
        scores = []
        for pieces, steps in zip(every, without_cache(decoder, own, every), strict=True):
            score = steps[range(len(steps)), [*pieces, END]].sum()
            if weight:
                loss = functional.ctc_loss(own_ctc, torch.tensor(pieces).long(), [len(own)], [len(pieces)], END, "sum")
                score = (1 - weight) * score - weight * loss
            scores.append(float(score) / len(steps) ** penalty)
        assert result.pieces == list(every[np.argmax(scores)]) and result.score == pytest.approx(max(scores), abs=1e-9)


@pytest.mark.parametrize("weight", [0, 0.3])
def test_an_utterance_is_searched_alike_alone_among_others_and_on_a_gpu(weight, monkeypatch):
    decoder, (encoded, frames) = random_decoder(12, 3), heard([9, 30, 2, 17, 17])
    ctc, config = torch.randn(75, 12, dtype=torch.float64).log_softmax(1), SearchConfig(4, ctc_weight=weight)
    together = search(decoder, encoded, frames, config, ctc)
    with stand_in_gpu(), Watch([encoded, ctc]) as watch:
        on_gpu = search(decoder, encoded, frames, config, ctc)
    monkeypatch.setattr(decoder_search, "MOST_BYTES", 1)
    for other in (on_gpu, search(decoder, encoded, frames, config, ctc)):
        assert [each.pieces for each in other] == [each.pieces for each in together]
        assert [each.score for each in other] == pytest.approx([each.score for each in together], abs=1e-9)
    assert len({len(each.pieces) for each in together}) > 1 and set(watch.waits) == {"cpu"}


def test_a_decoder_that_never_ends_is_stopped_at_the_limit_and_says_so():
    decoder, (encoded, frames) = random_decoder(40, 0), heard([20, 7])
    decoder.norm.weight.data.zero_()
    decoder.norm.bias.data.copy_(-10 * decoder.embeddings[END])
    found = search(decoder, encoded, frames, SearchConfig(3, length_limit=0.5))
    assert [(len(each.pieces), each.ended) for each in found] == [(10, False), (4, False)]


TEXTS = ["the cat sat", "ﬁne ½ Ｗide", "a <unk> and </s>", "中文 да", "l'été, c’est [noise]"] * 3


@given(st.lists(st.sampled_from(sorted(set("".join(TEXTS)))), max_size=30).map("".join))
def test_pieces_spell_any_text_of_the_training_characters_unchanged(text):
    pieces = Pieces.learn(TEXTS, 1000)
    assert pieces.decode(pieces.encode(text)) == tidy(text) and END not in pieces.encode(text)


def test_pieces_keep_to_their_number_and_are_the_same_in_every_process():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdef"), rng.integers(2, 7))) for _ in range(200)]
    texts = [" ".join(rng.choice(words, 5)) for _ in range(300)]
    pieces = Pieces.learn(texts, 100)
    assert len(pieces) == 100 and len(Pieces.learn(texts, 9)) == 9 and pieces.decode(pieces.encode("abz c")) == "ab c"
    program = (
        "import sys; from hubert_lightning.models.pieces import Pieces as P; print(P.learn(sys.argv[1:], 100).model)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, *texts], text=True).strip() == pieces.model
    with pytest.raises(UserError, match=r"6 characters, so data\.pieces must be 9"):
        Pieces.learn(texts, 8)
    with pytest.raises(UserError, match="for itself"):
        Pieces.learn(["a\u2581b"], 100)


@given(st.integers(0, 99), st.integers(1, 12), st.integers(5, 400), st.booleans())
def test_a_long_recording_is_cut_in_its_pauses_whatever_its_blocks(seed, sentences, block, by_sight):
    rng = np.random.default_rng(seed)
    speaks = np.concatenate([np.repeat([1, 0], [rng.integers(20, 30), 13]) for _ in range(sentences)])
    audio = torch.tensor(np.repeat(speaks, 640) * rng.normal(size=640 * len(speaks)))
    video = torch.tensor(speaks[:, None, None] * rng.integers(255, size=(len(speaks), 4, 4)), dtype=torch.uint8)
    clip = Clip(audio.flip(0), video) if by_sight else Clip(audio, video.flip(0))
    input_spec = InputSpec(25, hears=not by_sight, sees=True)
    blocks = [Clip(*each) for each in zip(clip.audio.split(640 * block), clip.video.split(block), strict=True)]
    parts, whole = (list(cut_at_pauses(each, 5, input_spec)) for each in (blocks, [clip]))
    lengths = [len(part.video) for part, _ in parts]
    assert (
        lengths == [len(part.video) for part, _ in whole] and [last for _, last in parts].index(True) == len(parts) - 1
    )
    assert torch.equal(torch.cat([part.video for part, _ in parts]), clip.video) and max(lengths) <= 125
    assert (len(parts) == 1) == (len(speaks) <= 125)
    assert not speaks[np.cumsum(lengths)[:-2]].any()  # the last cut has less room, as it must leave enough


def test_a_clip_is_lifeless_only_if_no_stream_that_the_model_reads_changes():
    torch.manual_seed(0)
    hum, still, moving = 0.01 * torch.randn(48_000), torch.full((75, 8, 8), 90), torch.randint(255, (75, 8, 8))
    word = hum * torch.where((torch.arange(48_000) - 40_000).abs() < 1600, 10, 1)
    both, lips, audio = InputSpec(25, True, True), InputSpec(25, False, True), InputSpec()
    for sound, picture, lifeless_for in [
        (hum, still, [both, lips, audio]),
        (0 * hum, moving, [audio]),
        (word, still, [lips]),
        (1e-2 * word, moving, []),
    ]:
        assert [each for each in (both, lips, audio) if is_lifeless(Clip(sound, picture), each)] == lifeless_for
