"""Between the padded batches of other people's models and our packs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from hubert_lightning.errors import UserError
from hubert_lightning.frames import WINDOW
from hubert_lightning.kernels.frames import Frames
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.pack import TAIL, Levels, Pack


class HiddenStates(NamedTuple):
    """Each state is (utterances, the most frames, width), with zeros after an utterance's end."""

    last: Tensor
    """What a head reads. It is the last layer's output, after the final norm if the norms come first."""
    layers: list[Tensor]
    """The first layer's input, and then each layer's output. So `layers[n]` is layer n."""
    lengths: Tensor
    """(utterances,) in frames."""


def pack_padded(waveforms: Tensor, lengths: Tensor | Sequence[int] | None, input_spec: InputSpec) -> Pack:
    """The audio stays on its device, and in autograd's graph. Lengths on a GPU are read, which waits for it."""
    if not input_spec.hears:
        raise UserError("This model reads only lips. Use `features`, which takes videos.")
    if waveforms.ndim != 2:
        raise UserError(f"The waveforms have shape {tuple(waveforms.shape)}. Give (utterances, samples) at 16 kHz.")
    utterances, most = waveforms.shape
    sizes = torch.tensor([most] * utterances) if lengths is None else torch.as_tensor(lengths).cpu()
    if sizes.shape != (utterances,) or sizes.is_floating_point() or not WINDOW <= sizes.min() <= sizes.max() <= most:
        raise UserError(f"Give a length for each of the {utterances} waveforms, in samples from {WINDOW} to {most}.")

    # A pack's indices depend on the lengths alone, so they are worked out on the host for audio of no size.
    tables = [kind for kind in input_spec.tables if not kind.reads_audio]  # type: ignore[attr-defined]
    blanks = [torch.zeros(()).expand(size) for size in sizes.tolist()]
    pack = Pack.of(blanks, rate=input_spec.frame_rate, tables=tables)
    pack.samples = torch.zeros(0)
    pack = pack.to(waveforms.device)
    counts = pack.sample_bounds.diff()
    owner = torch.repeat_interleave(counts, output_size=sum(pack.num_samples))
    places = torch.arange(len(owner), device=owner.device) - pack.sample_bounds[owner]
    pack.samples = functional.pad(waveforms[owner, places], (0, TAIL))
    if Levels in input_spec.tables:
        real = torch.arange(most, device=counts.device) < counts[:, None]
        means = waveforms.double().where(real, 0).sum(1) / counts
        variances = (waveforms - means[:, None]).where(real, 0).square().sum(1) / counts
        pack.tables[Levels] = Levels(torch.stack([means, variances], 1))
    return pack


def pad_frames(x: Tensor, frames: Frames) -> Tensor:
    """(..., frames, width) to (..., utterances, the most frames, width)."""
    shape = len(frames.lengths), frames.longest
    padded = x.new_zeros(*x.shape[:-2], shape[0] * shape[1], x.shape[-1])
    return padded.index_copy(-2, frames.places().add(frames.owner, alpha=frames.longest), x).unflatten(-2, shape)
