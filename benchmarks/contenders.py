"""One HuBERT training step in each implementation: forward, backward, clipping and AdamW, with the paper's dropout.

Run as a script, it is the worker that `step.py` drives: one contender, in a process of its own.
"""

import json
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

UNITS = 500

# From audio (rows, samples), a mask (rows, frames) and units (rows, frames), all on the host, to the loss.
Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


def ours(device: str, compiled: bool) -> tuple[nn.Module, Loss]:
    from hubert_lightning.models.config import EncoderConfig
    from hubert_lightning.models.encoder import Encoder
    from hubert_lightning.models.pack import Pack
    from hubert_lightning.models.predictor import ObjectiveConfig, Predictor

    model = Predictor(Encoder(EncoderConfig(layer_drop=0)), ObjectiveConfig(), [UNITS]).to(device)
    if compiled:
        model.encoder.compile_layers()

    def loss(audio: Tensor, mask: Tensor, units: Tensor) -> Tensor:
        sums = model(Pack.of(list(audio), mask.flatten().numpy()).to(device), units.view(1, -1).to(device))
        return sums["loss"] / sums["count"]

    return model, loss


def transformers(device: str, compiled: bool, attention: str) -> tuple[nn.Module, Loss]:
    """transformers has no pre-training head for HuBERT, so it gets the fastest one, and no feature penalty."""
    from transformers import HubertConfig, HubertModel

    config = HubertConfig(layerdrop=0, activation_dropout=0, feat_proj_dropout=0.1, attn_implementation=attention)
    encoder, projection, embeddings = HubertModel(config), nn.Linear(768, 256), nn.Embedding(UNITS, 256)
    encoder.feature_extractor._requires_grad = False  # spares it a gradient for the waveform
    model = nn.ModuleList([encoder, projection, embeddings]).to(device)
    if compiled:
        for part in (encoder.feature_extractor, *encoder.encoder.layers):
            part.compile()

    def loss(audio: Tensor, mask: Tensor, units: Tensor) -> Tensor:
        audio, mask, units = audio.to(device), mask.to(device), units.to(device)
        x = projection(encoder(audio, mask_time_indices=mask).last_hidden_state[mask])
        logits = functional.normalize(x, dim=1) @ functional.normalize(embeddings.weight, dim=1).T / 0.1
        return functional.cross_entropy(logits.float(), units[mask])

    return model, loss


def torchaudio(device: str, compiled: bool) -> tuple[nn.Module, Loss]:
    """It draws its own masks, with the same settings."""
    from torchaudio.models import hubert_pretrain_base

    model = hubert_pretrain_base(encoder_layer_drop=0, num_classes=UNITS).to(device)
    model.logit_generator.skip_nomask = True
    if compiled:
        for part in (model.wav2vec2.feature_extractor, *model.wav2vec2.encoder.transformer.layers):
            part.compile()

    def loss(audio: Tensor, mask: Tensor, units: Tensor) -> Tensor:
        logits, _, penalty = model(audio.to(device), units.to(device))
        return functional.cross_entropy(logits.float(), logits.new_zeros(len(logits), dtype=torch.long)) + 10 * penalty

    return model, loss


def minimal_hubert(device: str, compiled: bool) -> tuple[nn.Module, Loss]:
    from minimal_hubert.model import HuBERTPretrain

    model = HuBERTPretrain(UNITS).to(device)
    model.encoder.layer_drop = 0.0
    if compiled:
        model.compile()

    def loss(audio: Tensor, mask: Tensor, units: Tensor) -> Tensor:
        return model(audio.to(device), units.to(device), mask=mask.to(device), attention_mask=None)[0].mean()

    return model, loss


CONTENDERS: dict[str, Callable[[str, bool], tuple[nn.Module, Loss]]] = {
    "ours": ours,
    "transformers-eager-attention": lambda device, compiled: transformers(device, compiled, "eager"),
    "transformers-sdpa": lambda device, compiled: transformers(device, compiled, "sdpa"),
    "torchaudio": torchaudio,
    "minimal-hubert": minimal_hubert,
}


def serve(name: str, device: str, batches: Path) -> None:
    """Each line of input names a batch and a repeat count. The answer is the seconds per step and the peak bytes."""
    name, *options = name.split("+")
    if "allocator" in options:
        from hubert_lightning.allocator import keep_freed_memory

        keep_freed_memory()
    torch.manual_seed(0)
    data = torch.load(batches)
    model, loss = CONTENDERS[name](device, "compiled" in options)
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
        host_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps([seconds, host_peak if device == "cpu" else torch.cuda.max_memory_allocated()]), flush=True)


if __name__ == "__main__":
    serve(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
