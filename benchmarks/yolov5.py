"""The architecture of YOLOv5n in PyTorch, so that `torch.compile` can run it too. It is only given random weights."""

import torch
from torch import nn

_ANCHORS = {8: (10, 13, 16, 30, 33, 23), 16: (30, 61, 62, 45, 59, 119), 32: (116, 90, 156, 198, 373, 326)}
_FIELDS = 85


def _unit(inputs, outputs, kernel=1, stride=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(nn.Module):
    def __init__(self, inputs, outputs, depth=1, is_residual=True):
        super().__init__()
        half, self.is_residual = outputs // 2, is_residual
        self.main, self.bypass, self.join = _unit(inputs, half), _unit(inputs, half), _unit(outputs, outputs)
        self.blocks = nn.ModuleList(nn.Sequential(_unit(half, half), _unit(half, half, 3)) for _ in range(depth))

    def forward(self, x):
        y = self.main(x)
        for block in self.blocks:
            y = y + block(y) if self.is_residual else block(y)
        return self.join(torch.cat([y, self.bypass(x)], 1))


class _PoolPyramid(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.narrow, self.join = _unit(channels, channels // 2), _unit(2 * channels, channels)

    def forward(self, x):
        levels = [self.narrow(x)]
        for _ in range(3):
            levels.append(nn.functional.max_pool2d(levels[-1], 5, 1, 2))
        return self.join(torch.cat(levels, 1))


class _Head(nn.Module):
    def __init__(self, channels, stride, side):
        super().__init__()
        self.convolution, self.stride, self.cells = nn.Conv2d(channels, 3 * _FIELDS, 1), stride, side // stride
        steps = torch.arange(self.cells) - 0.5
        self.register_buffer("grid", torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2))
        self.register_buffer("anchors", torch.Tensor(_ANCHORS[stride]).view(3, 2))

    def forward(self, x):
        y = self.convolution(x).reshape(-1, 3, _FIELDS, self.cells, self.cells).permute(0, 1, 3, 4, 2)
        centre, size, scores = y.sigmoid().split((2, 2, _FIELDS - 4), 4)
        boxes = torch.cat(
            [(centre * 2 + self.grid) * self.stride, (size * 2) ** 2 * self.anchors[:, None, None], scores], 4
        )
        return boxes.reshape(-1, 3 * self.cells**2, _FIELDS)


class YoloV5n(nn.Module):
    def __init__(self, side):
        super().__init__()
        first = _unit(3, 16, 6, 2), _unit(16, 32, 3, 2), _CrossStage(32, 32)
        self.fine = nn.Sequential(*first, _unit(32, 64, 3, 2), _CrossStage(64, 64, 2))
        self.middle = nn.Sequential(_unit(64, 128, 3, 2), _CrossStage(128, 128, 3))
        self.coarse = nn.Sequential(_unit(128, 256, 3, 2), _CrossStage(256, 256), _PoolPyramid(256), _unit(256, 128))
        self.up_to_middle = nn.Sequential(_CrossStage(256, 128, is_residual=False), _unit(128, 64))
        self.up_to_fine = _CrossStage(128, 64, is_residual=False)
        self.downs = nn.ModuleList(_unit(width, width, 3, 2) for width in (64, 128))
        self.joins = nn.ModuleList(_CrossStage(width, width, is_residual=False) for width in (128, 256))
        self.heads = nn.ModuleList(_Head(8 * stride, stride, side) for stride in _ANCHORS)

    def forward(self, pixel_values):
        def doubled_beside(y, other):
            return torch.cat([nn.functional.interpolate(y, scale_factor=2.0), other], 1)

        fine = self.fine(pixel_values)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up_to_middle(doubled_beside(coarse, middle))
        levels = [self.up_to_fine(doubled_beside(middle, fine))]
        for down, join, earlier in zip(self.downs, self.joins, (middle, coarse), strict=True):
            levels.append(join(torch.cat([down(levels[-1]), earlier], 1)))
        return {"predictions": torch.cat([head(y) for head, y in zip(self.heads, levels, strict=True)], 1)}
