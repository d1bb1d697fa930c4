"""The video front end: a 3-D stem and a ResNet on each frame, run only on the frames that the transformer gets."""

import math
from functools import reduce
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from hubert_lightning.frames import VIDEO_RATE
from hubert_lightning.kernels import PReLU
from hubert_lightning.kernels.gradients import with_zero_gradients
from hubert_lightning.kernels.precision import compute_dtype
from hubert_lightning.models.clip import InputSpec
from hubert_lightning.models.config import EncoderConfig
from hubert_lightning.models.frontends.base import Frontend
from hubert_lightning.models.pack import SEEN_SIZE, STEM_FRAMES, Pack, VideoPack

GREY_MEAN, GREY_DEVIATION = 0.421, 0.165
MOVEMENT_DEVIATION = 0.05
STAGES = 4


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    nn.init.normal_(conv.weight, std=math.sqrt(2 / (kernel**2 * outputs)))
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.first, self.second = _convolution(inputs, outputs, 3, stride), _convolution(outputs, outputs, 3, 1)
        self.shortcut = _convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.inner, self.outer = PReLU(outputs), PReLU(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.outer(self.second(self.inner(self.first(x))) + self.shortcut(x))


class LipFrontend(Frontend):
    settings = ("frontend_grad_scale", "resnet_width", "resnet_blocks", "video_shrink", "subtract_still")

    def __init__(self, config: EncoderConfig, _width: int | None = None) -> None:
        """`_width` is its share of the frame, where it is part of another front end."""
        super().__init__(config)
        channels, width = config.resnet_width, _width or config.frontend_width
        self.stem = nn.Conv3d(1, channels, (STEM_FRAMES, 7, 7), bias=False)
        self.stem_norm, self.stem_activation = nn.BatchNorm2d(channels), PReLU(channels)
        widths = [channels << stage for stage in range(STAGES) for _ in range(config.resnet_blocks)]
        self.trunk = nn.Sequential(*map(Block, [channels, *widths], widths))
        self.projection = nn.Linear(widths[-1], width)
        self.train()  # Lightning never calls it, and a frozen one must start in evaluation mode

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and self.config.frontend_grad_scale > 0)  # frozen, the statistics stay too

    @classmethod
    def input_spec(cls, config: EncoderConfig) -> InputSpec:
        return InputSpec(VIDEO_RATE, hears=False, sees=True)

    def products(self, pack: Pack) -> float:
        """Each stage halves the side, and after the first it begins with half its channels."""
        config = self.config
        side = -(-SEEN_SIZE // config.video_shrink // 2)
        per_frame = float(side**2 * config.resnet_width * STEM_FRAMES * 7 * 7)
        for stage in range(STAGES):
            side, convolutions = -(-side // 2), 2 * config.resnet_blocks - (4 / 9 if stage else 0)
            per_frame += (side * (config.resnet_width << stage)) ** 2 * 9 * convolutions
        return per_frame * len(pack.mouths.rows) if pack.mouths else 0.0

    def forward(self, pack: Pack) -> Tensor:
        """(computed frames, width), with zeros for the utterances that have no video."""
        weight, mouths = self.projection.weight, pack.mouths
        features = weight.new_zeros(len(pack.computed.index), len(weight), dtype=compute_dtype(weight))
        # One frame alone has no batch statistics.
        if mouths is None or len(mouths.rows) <= self.training or not self.config.input_spec.sees:
            return with_zero_gradients(features, self.parameters())
        x = functional.max_pool2d(self.stem_activation(self.stem_norm(self._stem(mouths))), 3, 2, 1)
        return features.index_copy_(0, mouths.rows, self.projection(self.trunk(x).permute(0, 2, 3, 1).mean((1, 2))))

    def _stem(self, mouths: VideoPack) -> Tensor:
        """With each frame's neighbours as its channels, the 3-D convolution is a 2-D one that can skip frames."""
        weight, shrink, sums = self.stem.weight, self.config.video_shrink, mouths.pixels.short()
        for side in (1, 2):
            sums = reduce(torch.add, sums.unflatten(side, (-1, shrink)).unbind(side + 1))
        grey = sums.to(weight.dtype).div_(255 * shrink**2)
        if self.config.subtract_still:
            pixels = grey.sub_(mouths.pictures.means(grey.flatten(1)).view_as(grey)).div_(MOVEMENT_DEVIATION)
        else:
            pixels = grey.sub_(GREY_MEAN).div_(GREY_DEVIATION)
        stacks = functional.pad(pixels.to(compute_dtype(weight)), (0, 0, 0, 0, 0, 1))[mouths.neighbours]
        return functional.conv2d(stacks.contiguous(memory_format=torch.channels_last), weight[:, 0], None, 2, 3)
