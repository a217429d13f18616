"""Small networks of further kinds, which look for operators and layouts that are slow. They have random weights."""

import torch
import transformers
from torch import nn
from torch.nn import functional

from benchmarks.random_weights import randomised, with_real_statistics


class _Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class _Dense(nn.Sequential):
    def forward(self, x):
        return torch.cat([x, super().forward(x)], 1)


def _vae_decoder(widths):
    def unit(inputs, outputs):
        return nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)

    layers, width = [nn.Conv2d(4, widths[0], 3, padding=1)], widths[0]
    for index, wanted in enumerate(widths):
        if index:
            layers += nn.Upsample(scale_factor=2), nn.Conv2d(width, wanted, 3, padding=1)
        layers += [_Residual(*unit(wanted, wanted), *unit(wanted, wanted)) for _ in range(2)]
        width = wanted
    return nn.Sequential(*layers, *unit(width, 3))


def vae_decoder():
    return randomised(_vae_decoder, (128, 128, 64))


def _super_resolution(width):
    def convolution(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    blocks = (_Residual(convolution(width, width), nn.PReLU(width), convolution(width, width)) for _ in range(4))
    doublings = (each for _ in range(2) for each in (convolution(width, 4 * width), nn.PixelShuffle(2), nn.PReLU()))
    return nn.Sequential(convolution(3, width), _Residual(*blocks), *doublings, convolution(width, 3))


def super_resolution():
    return randomised(_super_resolution, 32)


def _style_transfer(width):
    def unit(inputs, outputs, kernel=3, stride=1):
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, padding_mode="reflect")
        return convolution, nn.InstanceNorm2d(outputs, affine=True)

    def doubling(inputs, outputs):
        return nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1), nn.InstanceNorm2d(outputs, affine=True), nn.ReLU()

    middle, wide = 2 * width, 4 * width
    shapes = (3, width, 7), (width, middle, 3, 2), (middle, wide, 3, 2)
    return nn.Sequential(
        *(each for shape in shapes for each in (*unit(*shape), nn.ReLU())),
        *(_Residual(*unit(wide, wide), nn.ReLU(), *unit(wide, wide)) for _ in range(4)),
        *doubling(wide, middle),
        *doubling(middle, width),
        unit(width, 3, 7)[0],
        nn.Tanh(),
    )


def style_transfer():
    return randomised(_style_transfer, 32)


def _normalised(inputs, outputs, kernel=1, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)


def _classifier(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000)


class _ShuffleUnit(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        half, self.stride = outputs // 2, stride
        self.main = nn.Sequential(
            *_normalised(inputs if stride > 1 else half, half),
            nn.ReLU(),
            *_normalised(half, half, 3, stride, half),
            *_normalised(half, half),
            nn.ReLU(),
        )
        bypass = *_normalised(inputs, inputs, 3, stride, inputs), *_normalised(inputs, half), nn.ReLU()
        self.bypass = nn.Sequential(*bypass) if stride > 1 else nn.Identity()

    def forward(self, x):
        left, right = (x, x) if self.stride > 1 else x.chunk(2, 1)
        y = torch.cat([self.bypass(left), self.main(right)], 1)
        batch, channels, height, width = y.shape
        return y.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(y.shape)


def _shufflenet(stages):
    layers, width = [*_normalised(3, 24, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 24
    for outputs, depth in stages:
        layers += [_ShuffleUnit(width, outputs, 2), *(_ShuffleUnit(outputs, outputs, 1) for _ in range(depth - 1))]
        width = outputs
    return nn.Sequential(*layers, *_normalised(width, 1024), nn.ReLU(), *_classifier(1024))


def shufflenet_v2():
    return with_real_statistics(randomised(_shufflenet, ((116, 4), (232, 8), (464, 4))), (3, 224, 224))


def _densenet(depths, growth=32):
    def unit(inputs, outputs, kernel):
        return nn.BatchNorm2d(inputs), nn.ReLU(), _normalised(inputs, outputs, kernel)[0]

    layers, width = [*_normalised(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for index, depth in enumerate(depths):
        if index:
            layers += *unit(width, width := width // 2, 1), nn.AvgPool2d(2)
        for _ in range(depth):
            layers.append(_Dense(*unit(width, 4 * growth, 1), *unit(4 * growth, growth, 3)))
            width += growth
    return nn.Sequential(*layers, nn.BatchNorm2d(width), nn.ReLU(), *_classifier(width))


def densenet121():
    return with_real_statistics(randomised(_densenet, (6, 12, 24, 16)), (3, 224, 224))


def regnet_y():
    config = transformers.RegNetConfig(hidden_sizes=[64, 128, 320, 768], depths=[1, 3, 8, 2], groups_width=16)
    config.num_labels = 1000
    return with_real_statistics(randomised(transformers.RegNetForImageClassification, config), (3, 224, 224))


class _Conformer(nn.Module):
    def __init__(self, width):
        super().__init__()
        config = transformers.Wav2Vec2ConformerConfig(
            hidden_size=width, num_hidden_layers=4, num_attention_heads=4, intermediate_size=4 * width
        )
        self.subsampling = nn.ModuleList(nn.Conv2d(inputs, 64, 3, 2, 1) for inputs in (1, 64))
        self.projection = nn.Linear(64 * 20, width)
        self.encoder = transformers.Wav2Vec2ConformerModel(config).encoder

    def forward(self, x):
        x = x[:, None]
        for convolution in self.subsampling:
            x = functional.relu(convolution(x))
        return self.encoder(self.projection(x.transpose(1, 2).flatten(2)))[0]


def conformer():
    return randomised(_Conformer, 256)
