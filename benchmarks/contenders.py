"""One HuBERT training step in each implementation: forward, backward, clipping and AdamW, with the paper's dropout.

Run as a script, it is the worker that `step.py` drives: one contender, in a process of its own.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

UNITS = 500
LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
LARGE |= {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "hidden_dropout": 0, "attention_dropout": 0}

# From audio (rows, samples), a mask (rows, frames) and units (rows, frames) to the loss.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def ours(device: str, compiled: bool, size: str) -> tuple[nn.Module, Loss]:
    from hubert_lightning.kernels.frames import Room
    from hubert_lightning.kernels.runner import LayerRunner
    from hubert_lightning.models.clip import Clip
    from hubert_lightning.models.config import EncoderConfig
    from hubert_lightning.models.encoder import Encoder
    from hubert_lightning.models.pack import Pack
    from hubert_lightning.models.predictor import ObjectiveConfig, Predictor
    from hubert_lightning.settings.reading import find_settings, read_settings

    settings = read_settings(find_settings(size, ["models"]))["model"]
    config = EncoderConfig(**settings["encoder"] | {"layer_drop": 0})
    model = Predictor(Encoder(config), ObjectiveConfig(**settings.get("objective", {})), [UNITS]).to(device)
    prepared: dict[int, tuple[Pack, Tensor, LayerRunner]] = {}

    def prepare(audio: Tensor, mask: Tensor, units: Tensor) -> tuple[Pack, Tensor, LayerRunner]:
        clips, hidden, input_spec = list(map(Clip, audio.cpu())), mask.flatten().cpu().numpy(), model.encoder.input_spec
        pack = Pack.of(clips, hidden, input_spec.frame_rate, tables=input_spec.tables)
        room = Room(mask.numel(), len(mask), mask.shape[1])
        return pack.to(device), units.view(1, -1).to(device), LayerRunner(compile=compiled, room=room)

    def loss(*batch: Tensor) -> Tensor:
        """On a GPU, as in `hubert fit`, the pack was built elsewhere and the layers are replayed."""
        if device == "cpu" or id(batch[0]) not in prepared:
            prepared.clear()
            prepared[id(batch[0])] = prepare(*batch)
        pack, units, runner = prepared[id(batch[0])]
        if device != "cpu" or model.encoder.runner.compile != compiled:
            model.encoder.runner = runner
        sums = model(pack, units)
        return sums["loss"] / sums["count"]

    return model, loss


def with_cosine_head(
    encoder: nn.Module, width: int, embedding_width: int, device: str
) -> tuple[nn.Module, Callable[[Tensor, Tensor], Tensor]]:
    """A peer with no pre-training head gets the fastest one, and no feature penalty."""
    projection, embeddings = nn.Linear(width, embedding_width), nn.Embedding(UNITS, embedding_width)

    def loss(x: Tensor, units: Tensor) -> Tensor:
        logits = functional.normalize(projection(x), dim=1) @ functional.normalize(embeddings.weight, dim=1).T / 0.1
        return functional.cross_entropy(logits.float(), units)

    return nn.ModuleList([encoder, projection, embeddings]).to(device), loss


def transformers(device: str, compiled: bool, size: str, attention: str) -> tuple[nn.Module, Loss]:
    from transformers import HubertConfig, HubertModel

    settings = {"base": {"feat_proj_dropout": 0.1}, "large": LARGE}[size]
    config = HubertConfig(layerdrop=0, activation_dropout=0, attn_implementation=attention, **settings)
    encoder = HubertModel(config)
    encoder.feature_extractor._requires_grad = False  # spares it a gradient for the waveform
    model, head = with_cosine_head(encoder, config.hidden_size, {"base": 256, "large": 768}[size], device)
    if compiled:
        for part in (encoder.feature_extractor, *encoder.encoder.layers):
            part.compile()

    def loss(audio: Tensor, mask: Tensor, units: Tensor) -> Tensor:
        audio, mask, units = audio.to(device), mask.to(device), units.to(device)
        return head(encoder(audio, mask_time_indices=mask).last_hidden_state[mask], units[mask])

    return model, loss


def torchaudio(device: str, compiled: bool, size: str) -> tuple[nn.Module, Loss]:
    """It draws its own masks, with the same settings."""
    from torchaudio import models

    model = getattr(models, f"hubert_pretrain_{size}")(encoder_layer_drop=0, num_classes=UNITS).to(device)
    model.logit_generator.skip_nomask = True
    if compiled:
        for part in (model.wav2vec2.feature_extractor, *model.wav2vec2.encoder.transformer.layers):
            part.compile()

    def loss(audio: Tensor, mask: Tensor, units: Tensor) -> Tensor:
        logits, _, penalty = model(audio.to(device), units.to(device))
        return functional.cross_entropy(logits.float(), logits.new_zeros(len(logits), dtype=torch.long)) + 10 * penalty

    return model, loss


def minimal_hubert(device: str, compiled: bool, size: str) -> tuple[nn.Module, Loss]:
    from minimal_hubert.model import HuBERTPretrain

    model = HuBERTPretrain(UNITS, size).to(device)
    model.encoder.layer_drop = 0.0
    if compiled:
        model.compile()

    def loss(audio: Tensor, mask: Tensor, units: Tensor) -> Tensor:
        return model(audio.to(device), units.to(device), mask=mask.to(device), attention_mask=None)[0].mean()

    return model, loss


CONTENDERS: dict[str, Callable[[str, bool, str], tuple[nn.Module, Loss]]] = {
    "ours": ours,
    "transformers-eager-attention": partial(transformers, attention="eager"),
    "transformers-sdpa": partial(transformers, attention="sdpa"),
    "torchaudio": torchaudio,
    "minimal-hubert": minimal_hubert,
}


def serve(name: str, size: str, device: str, batches: Path) -> None:
    """Each line of input names a batch and a repeat count. The answer is the seconds per step and the peak bytes."""
    name, *options = name.split("+")
    if "allocator" in options:
        from hubert_lightning.system.allocator import keep_freed_memory, use_huge_pages

        use_huge_pages()
        keep_freed_memory()
    torch.manual_seed(0)
    data = torch.load(batches, map_location=device)
    model, loss = CONTENDERS[name](device, "compiled" in options, size)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.98), eps=1e-6, fused=True)
    for line in sys.stdin:
        number, repeats = json.loads(line)
        start = time.perf_counter()
        for _ in range(repeats):
            with torch.autocast(device, torch.bfloat16):
                value = loss(*data[number])
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 10, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        if not value.isfinite():  # also waits for the GPU
            raise SystemExit("the loss is not finite")
        seconds = (time.perf_counter() - start) / repeats
        if device != "cpu":
            torch.cuda.empty_cache()  # other contenders share the card
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps([seconds, host_peak if device == "cpu" else torch.cuda.max_memory_allocated()]), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:4], Path(sys.argv[4]))
