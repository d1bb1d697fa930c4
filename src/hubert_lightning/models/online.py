"""Online clustering: a teacher's layers are clustered as training goes, and the student predicts the clusters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning import kernels
from hubert_lightning.kernels.gradients import with_zero_gradients
from hubert_lightning.kernels.precision import at_least_fp32, no_autocast
from hubert_lightning.models.encoder import Encoder
from hubert_lightning.models.frontends.filterbank import standardize
from hubert_lightning.models.pack import Pack

IDLE_SHARE = 0.1  # of an even share of the frames. A codeword that has lately won less may be restarted.
SPLIT_SHARE = 0.01  # a restarted codeword lies this far from the one that it splits, towards where it was


class OnlineCodebooks(nn.Module):
    """Each codeword is the mean of the frames that it has won lately."""

    sums: Tensor
    """(codebooks, codewords, width)."""
    counts: Tensor
    """(codebooks, codewords)."""
    usage: Tensor
    """Likewise, the frames won in an update lately. Unlike `counts`, it falls while a codeword wins none."""

    def __init__(self, codebooks: int, codewords: int, width: int) -> None:
        super().__init__()
        drawn = torch.randn(codebooks, codewords, width)
        self.register_buffer("sums", (drawn - drawn.mean(1, keepdim=True)) / drawn.std(1, correction=0, keepdim=True))
        self.register_buffer("counts", torch.ones(codebooks, codewords))
        self.register_buffer("usage", torch.zeros(codebooks, codewords))

    @property
    def codewords(self) -> Tensor:
        return self.sums / self.counts[..., None]

    def forward(self, frames: Tensor) -> Tensor:
        """(codebooks, frames, width) to (codebooks, frames): the nearest codewords."""
        codewords = self.codewords
        with no_autocast(frames.device):
            scores = torch.baddbmm(codewords.square().sum(2)[:, None] / 2, frames, codewords.mT, alpha=-1)
        return kernels.argmin(scores.flatten(0, 1)).view(scores.shape[:2])

    def totals(self, units: Tensor, values: Tensor) -> Tensor:
        """(codebooks, frames) units and (codebooks, frames, ...) values to each codeword's sum."""
        codebooks, codewords = self.counts.shape
        places = units + torch.arange(0, codebooks * codewords, codewords, device=units.device)[:, None]
        totals = values.new_zeros(codebooks * codewords, *values.shape[2:])
        return totals.index_add_(0, places.flatten(), values.flatten(0, 1)).unflatten(0, (codebooks, codewords))

    def update(self, sums: Tensor, counts: Tensor, decay: float) -> None:
        """From an update's totals over all ranks. A codeword that won no frame stays as it is."""
        share = (counts > 0).to(self.counts.dtype) * (1 - decay)
        self.sums.lerp_(sums.to(self.sums.dtype), share[..., None])
        self.counts.lerp_(counts.to(self.counts.dtype), share)
        self.usage.lerp_(counts.to(self.usage.dtype), 1 - decay)

    def restart_idle(self) -> None:
        """The idlest codeword splits the busiest, the second the second, and so on. No draws, so ranks agree."""
        usage, order = self.usage.sort(dim=1, stable=True)
        half, book = order.shape[1] // 2, torch.arange(len(order), device=order.device)[:, None]
        idle, busy = order[:, :half], order.flip(1)[:, :half]
        mean, busy_usage = usage.mean(1, keepdim=True), self.usage[book, busy]
        restarts = (usage[:, :half] < IDLE_SHARE * mean) & (busy_usage > mean)
        codewords = self.codewords
        moved = codewords[book, busy].lerp(codewords[book, idle], SPLIT_SHARE)
        self.sums[book, idle] = torch.where(restarts[..., None], moved, self.sums[book, idle])
        self.counts[book, idle] = torch.where(restarts, 1, self.counts[book, idle])
        self.usage[book, idle] = torch.where(restarts, busy_usage / 2, usage[:, :half])
        self.usage[book, busy] = torch.where(restarts, busy_usage / 2, busy_usage)


class OnlineNetwork(nn.Module):
    """The student is `encoder`. The teacher has layers of its own, and reads the student's front end, unmasked."""

    def __init__(self, encoder: Encoder, layers: Sequence[int], codewords: int, per_layer_heads: bool) -> None:
        super().__init__()
        self.encoder, self.teacher = encoder, encoder.layers_only()
        self.layers, self.per_layer_heads = list(layers), per_layer_heads
        self.heads = nn.ModuleList(kernels.Linear(encoder.config.width, codewords) for _ in layers)
        self.codebooks = OnlineCodebooks(len(layers), codewords, encoder.config.width)

    def train(self, mode: bool = True) -> "OnlineNetwork":
        super().train(mode)
        self.teacher.eval()
        return self

    def forward(self, pack: Pack) -> dict[str, Tensor]:
        """Sums over the masked frames. The loss and the hits are means over the heads."""
        projected = self.encoder.project(self.encoder.front_end_features(pack))
        with torch.no_grad():
            targets = self.targets(self._heard_by_teacher(projected, pack), pack)
            units = self.codebooks(targets)
        outputs = self._student(self.encoder.mask(projected, pack), pack)
        logits = at_least_fp32(torch.stack([head(x) for head, x in zip(self.heads, outputs, strict=True)]))
        loss = functional.cross_entropy(logits.flatten(0, 1), units.flatten(), reduction="sum") / len(self.heads)
        if self.per_layer_heads:  # no head reads what follows the last feed-forward block
            norms = [self.encoder.norm, *self.encoder.layers[-1].modules()]
            unread = [each for norm in norms if isinstance(norm, nn.LayerNorm) for each in norm.parameters()]
            loss = with_zero_gradients(loss, unread)

        predictions, ones = logits.argmax(2), torch.ones_like(units)
        sums = {
            "loss": loss,
            "count": pack.masked.bounds[-1],
            "correct": (predictions == units).sum() / len(self.heads),
            "targets": self.codebooks.totals(units, ones),
            "predictions": self.codebooks.totals(predictions, ones),
        }
        if self.training:
            sums["target_sums"] = self.codebooks.totals(units, targets)
        return sums

    def targets(self, projected: Tensor, pack: Pack) -> Tensor:
        """(codebooks, masked frames, width): the teacher's feed-forward outputs, standardised over each utterance."""
        branches = self.teacher.feed_forward_outputs(projected, pack, self.layers)
        standardized = standardize(at_least_fp32(torch.cat(branches, 1)), pack.frames)
        return standardized.index_select(0, pack.masked.index).unflatten(1, (len(self.layers), -1)).transpose(0, 1)

    def update_teacher(self, decay: float) -> None:
        """A moving average of the student, except for the position term, which is copied."""
        for name in ("position", "norm", "layers"):
            ours, students = (list(side.get_submodule(name).parameters()) for side in (self.teacher, self.encoder))
            kernels.move_towards(ours, students, 1.0 if name == "position" else 1 - decay)
        students_buffers = dict(self.encoder.named_buffers())
        for name, buffer in self.teacher.named_buffers():
            buffer.copy_(students_buffers[name])

    def _heard_by_teacher(self, projected: Tensor, pack: Pack) -> Tensor:
        """A warp makes the student hear another speaker, while the targets stay those of the real one."""
        if not (self.training and self.encoder.config.frequency_warp):
            return projected.detach()
        self.encoder.frontend.eval()
        features = self.encoder.front_end_features(pack)
        self.encoder.frontend.train()
        return self.encoder.project(features)

    def _student(self, x: Tensor, pack: Pack) -> list[Tensor]:
        """What each head reads, at the masked frames."""
        if not self.per_layer_heads:
            return self.encoder.run_layers(x, pack, [self.encoder.config.layers], pack.masked) * len(self.heads)
        branches = self.encoder.feed_forward_outputs(x, pack, self.layers)
        return [branch.index_select(0, pack.masked.index) for branch in branches]
