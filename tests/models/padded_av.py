"""AV-HuBERT's front end as the paper has it, in stock modules on rectangular batches. It names weights as we do."""

import torch
from torch import Tensor, nn


def convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first, self.inner = convolution(inputs, outputs, 3, stride), nn.PReLU(outputs)
        self.second, self.outer = convolution(outputs, outputs, 3, 1), nn.PReLU(outputs)
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.second(self.inner(self.first(x)))
        return self.outer(branch + self.shortcut(x))


class Lips(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.stem = nn.Conv3d(1, channels, (5, 7, 7), (1, 2, 2), (2, 3, 3), bias=False)
        self.stem_norm, self.stem_activation = nn.BatchNorm3d(channels), nn.PReLU(channels)
        self.pool = nn.MaxPool3d((1, 3, 3), (1, 2, 2), (0, 1, 1))
        self.trunk = nn.Sequential(BasicBlock(channels, channels, 1), BasicBlock(channels, channels, 1))
        for inputs in (channels, 2 * channels, 4 * channels):
            self.trunk.extend([BasicBlock(inputs, 2 * inputs, 2), BasicBlock(2 * inputs, 2 * inputs, 1)])
        self.projection = nn.Linear(8 * channels, width)

    def forward(self, video: Tensor) -> Tensor:
        """(rows, frames, 96, 96) uint8 to (rows, frames, width)."""
        x = (video[:, None, :, 4:-4, 4:-4].to(self.stem.weight.dtype) / 255 - 0.421) / 0.165
        x = self.pool(self.stem_activation(self.stem_norm(self.stem(x))))
        x = self.trunk(x.transpose(1, 2).flatten(0, 1).contiguous(memory_format=torch.channels_last))
        return self.projection(x.mean((2, 3))).unflatten(0, video.shape[:2])


class Frontend(nn.Module):
    def __init__(self, channels: int = 64, width: int = 768) -> None:
        super().__init__()
        self.audio_mask_vector = nn.Parameter(torch.rand(104))
        self.audio_projection, self.lips = nn.Linear(104, width), Lips(channels, width)

    def forward(self, filterbanks: Tensor, video: Tensor, kept: Tensor) -> Tensor:
        """`kept` is (rows, 2): whether each row keeps its audio, and its video."""
        streams = self.audio_projection(filterbanks), self.lips(video)
        return torch.cat([x * keep[:, None, None] for x, keep in zip(streams, kept.T, strict=True)], 2)
