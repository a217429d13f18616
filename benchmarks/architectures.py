"""The wider set of architectures, in PyTorch. They are only given random weights, and need no network."""

from itertools import pairwise

import torch
import transformers
from torch import nn

from benchmarks.random_weights import randomised, with_real_statistics


def convnext():
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.3)
    return randomised(transformers.ConvNextForImageClassification, config)


def swin():
    return randomised(transformers.SwinForImageClassification, transformers.SwinConfig(num_labels=1000))


def segformer_b0():
    model = randomised(transformers.SegformerForSemanticSegmentation, transformers.SegformerConfig(num_labels=150))
    return with_real_statistics(model, (3, 128, 128))


def mobilevit_s():
    model = randomised(transformers.MobileViTForImageClassification, transformers.MobileViTConfig(num_labels=1000))
    return with_real_statistics(model, (3, 256, 256))


def hifigan():
    config = transformers.SpeechT5HifiGanConfig(normalize_before=False)
    model = randomised(transformers.SpeechT5HifiGan, config)
    with torch.no_grad():  # Otherwise the residual sums grow until the last tanh gives only 1 and -1.
        for block in model.resblocks:
            for convolution in block.convs2:
                convolution.weight *= 0.5
    return model


class _UNet3d(nn.Module):
    """In the manner of nnU-Net."""

    def __init__(self, widths):
        super().__init__()

        def stage(inputs, outputs, stride):
            return nn.Sequential(*unit(inputs, outputs, stride), *unit(outputs, outputs, 1))

        def unit(inputs, outputs, stride):
            return nn.Conv3d(inputs, outputs, 3, stride, 1), nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU()

        pairs = list(pairwise(widths))
        self.first = stage(1, widths[0], 1)
        self.downs = nn.ModuleList(stage(fine, coarse, 2) for fine, coarse in pairs)
        self.ups = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in reversed(pairs))
        self.joins = nn.ModuleList(stage(2 * fine, fine, 1) for fine, _ in reversed(pairs))
        self.head = nn.Conv3d(widths[0], 3, 1)

    def forward(self, x):
        levels = [self.first(x)]
        for down in self.downs:
            levels.append(down(levels[-1]))
        y = levels.pop()
        for up, join in zip(self.ups, self.joins, strict=True):
            y = join(torch.cat([up(y), levels.pop()], 1))
        return self.head(y)


def unet3d():
    return randomised(_UNet3d, (16, 32, 64, 128))
