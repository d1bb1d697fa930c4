"""The attention decoder.

python benchmarks/decoder.py search [--utterances N] [--frames N] [--pieces N]
python benchmarks/decoder.py endings MODEL CORPUS
"""

import copy
from dataclasses import replace

import jiwer
import torch
import transformers
from jsonargparse import auto_cli
from timing import timed
from transformers.modeling_outputs import BaseModelOutput

from hubert_lightning.corpus.corpus import Corpus
from hubert_lightning.interop.loading import load_recognizer
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.kernels.precision import Precision, autocast, for_inference
from hubert_lightning.models import decoder_search
from hubert_lightning.models.clip import Clip
from hubert_lightning.models.decoder import Decoder, DecoderConfig
from hubert_lightning.models.pieces import END, UNKNOWN

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
PIECES = 1000
THEIR_NAMES = {
    "embeddings": ["embed_tokens.weight"],
    "self_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_out": ["self_attn.out_proj"],
    "self_norm": ["self_attn_layer_norm"],
    "cross_q": ["encoder_attn.q_proj"],
    "cross_kv": ["encoder_attn.k_proj", "encoder_attn.v_proj"],
    "cross_out": ["encoder_attn.out_proj"],
    "cross_norm": ["encoder_attn_layer_norm"],
    "ffn_in": ["fc1"],
    "ffn_out": ["fc2"],
    "ffn_norm": ["final_layer_norm"],
    "norm": ["layer_norm"],
}


def as_speech2text(decoder: Decoder) -> transformers.PreTrainedModel:
    """transformers' Speech2Text has the same decoder. This one gets our weights."""
    shape = decoder.config
    sizes = {"decoder_layers": shape.layers, "decoder_attention_heads": shape.heads, "decoder_ffn_dim": shape.ffn_width}
    tokens = {"pad_token_id": UNKNOWN, "bos_token_id": END, "eos_token_id": END, "decoder_start_token_id": END}
    config = transformers.Speech2TextConfig(
        vocab_size=PIECES, d_model=shape.width, encoder_layers=0, scale_embedding=False, **sizes, **tokens
    )
    model, weights = transformers.Speech2TextForConditionalGeneration(config), {}
    for name, tensor in decoder.state_dict().items():
        part = next(word for word in name.split(".") if word in THEIR_NAMES)
        theirs = [name.replace(part, each) for each in THEIR_NAMES[part]]
        weights |= dict(zip(theirs, tensor.chunk(len(theirs)), strict=True))
    model.model.decoder.load_state_dict(weights)
    return model.to(DEVICE).eval()


def search(utterances: int = 5, frames: int = 150, pieces: int = 25, beam: int = 50) -> None:
    """Base's decoder beside `generate`, from the same encoded frames. By default, 6 s clips and one CPU pack of them.

    The weights are random and never choose to end, so both sides write exactly so many pieces.
    """
    torch.manual_seed(0)
    decoder = Decoder(DecoderConfig(), DecoderConfig.width, PIECES).eval()
    decoder.norm.bias.data = -30 * (decoder.embeddings[END] + decoder.embeddings[UNKNOWN]).detach()
    encoded, peer = torch.randn(utterances, frames, DecoderConfig.width, device=DEVICE), as_speech2text(decoder)

    def ours(network: Decoder, precision: Precision, count: int, steps: int) -> list[list[int]]:
        config = decoder_search.SearchConfig(beam, length_limit=(steps - 0.5) / frames)
        with autocast(DEVICE, precision):
            own = Frames.of_lengths([frames] * count).to(DEVICE)
            return [each.pieces for each in decoder_search.search(network, encoded[:count].flatten(0, 1), own, config)]

    def theirs(at_once: int, count: int, steps: int) -> list[list[int]]:
        written = []
        for batch in encoded[:count].to(peer.dtype).split(at_once):
            found = peer.generate(encoder_outputs=BaseModelOutput(batch), num_beams=beam, max_new_tokens=steps)
            written += found[:, 1:].tolist()
        return written

    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        network = for_inference(copy.deepcopy(decoder), DEVICE, precision)
        peer.to(dtype)
        ours(network, precision, utterances, 2), theirs(1, 1, 2)
        found, seconds = timed(ours, network, precision, utterances, pieces)
        print(f"{precision}: ours {seconds:.2f} s", flush=True)
        for at_once in dict.fromkeys([1, utterances]):
            expected, their_seconds = timed(theirs, at_once, utterances, pieces)
            same = sum(a == b for a, b in zip(found, expected, strict=True))
            print(
                f"  generate, {at_once} at once: {their_seconds:.2f} s, {their_seconds / seconds:.2f}x; "
                f"{same} of {utterances} texts are the same",
                flush=True,
            )


def endings(model: str, corpus: str, joined: int = 10) -> None:
    """What a decoder writes for silence, and for a corpus's clips joined by tens, with each way of searching."""
    network, stored = load_recognizer(model), Corpus(corpus)
    utterances = list(stored.read(range(len(stored) // joined * joined), video=stored.has_video))
    clips = [Clip.of(each.audio, each.video) for each in utterances]
    if stored.has_video:  # whole frames, so that sound and picture stay in step
        clips = [Clip(torch.cat([clip.audio, torch.zeros(640)])[: 640 * len(clip.video)], clip.video) for clip in clips]
    long = [clips[first : first + joined] for first in range(0, len(clips), joined)]
    said = [
        " ".join(each.metadata["text"] for each in utterances[first : first + joined])
        for first in range(0, len(clips), joined)
    ]
    still = None if clips[0].video is None else clips[0].video[:1].expand_as(clips[0].video)
    silence = Clip(torch.zeros_like(clips[0].audio), still)
    usual, whole_seconds = network.search, network.whole_seconds
    for weight in dict.fromkeys([network.ctc_weight, 0]):
        for beam in (usual.beam, 1):
            network.search, network.whole_seconds = replace(usual, beam=beam, ctc_weight=weight), whole_seconds
            print(
                f"beam {beam}, CTC weight {weight}: silence {list(network.transcribe([[silence], [silence] * joined]))}"
            )
            for name, network.whole_seconds in (("cut at pauses", whole_seconds), ("taken whole", 120)):
                written = list(network.transcribe(long))
                print(
                    f"  {name}: WER {jiwer.wer(said, [each.text for each in written]):.1%}, "
                    f"{sum(each.ended for each in written)} of {len(written)} ended, "
                    f"at most {max(len(each.text.split()) for each in written)} words for {len(said[0].split())}"
                )


if __name__ == "__main__":
    auto_cli([search, endings])
