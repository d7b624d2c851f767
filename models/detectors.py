"""Object detectors with random weights, for timing convolutions."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn
from vision import conv

_CLASSES, _BINS = 80, 16


class CrossStage(nn.Module):
    """Half of the channels go through a chain of bottlenecks; every step is concatenated."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.enter = conv(inputs, outputs)
        self.chain = nn.ModuleList(
            nn.Sequential(conv(half, half, 3), conv(half, half, 3)) for _ in range(depth)
        )
        self.leave = conv((2 + depth) * half, outputs)

    def forward(self, x: Any) -> Any:
        steps = list(self.enter(x).chunk(2, dim=1))
        for bottleneck in self.chain:
            step = bottleneck(steps[-1])
            steps.append(step + steps[-1] if self.residual else step)
        return self.leave(torch.cat(steps, dim=1))


class V8Nano(nn.Module):
    """The layers of YOLOv8n. It gives each cell's box and its classes' probabilities."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(conv(width // 2, width, 3, 2), CrossStage(width, width, depth, True))
            for width, depth in [(32, 1), (64, 2), (128, 2), (256, 1)]
        )
        self.before_pool, self.after_pool = conv(256, 128), conv(512, 256)
        self.neck = nn.ModuleList(
            CrossStage(inputs, outputs, 1, False)
            for inputs, outputs in [(384, 128), (192, 64), (192, 128), (384, 256)]
        )
        self.shrink = nn.ModuleList([conv(64, 64, 3, 2), conv(128, 128, 3, 2)])
        self.heads = nn.ModuleList(
            nn.ModuleList(
                nn.Sequential(conv(width, n, 3), conv(n, n, 3), nn.Conv2d(n, n, 1))
                for n in (4 * _BINS, _CLASSES)
            )
            for width in (64, 128, 256)
        )
        self.expect = nn.Conv2d(_BINS, 1, 1, bias=False)
        self.expect.weight.data = torch.arange(float(_BINS)).view(1, _BINS, 1, 1)

    def forward(self, x: Any) -> Any:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pooled = [self.before_pool(levels[4])]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        top = self.after_pool(torch.cat(pooled, dim=1))
        grow = nn.Upsample(scale_factor=2.0)
        middle = self.neck[0](torch.cat([grow(top), levels[3]], dim=1))
        fine = self.neck[1](torch.cat([grow(middle), levels[2]], dim=1))
        medium = self.neck[2](torch.cat([self.shrink[0](fine), middle], dim=1))
        coarse = self.neck[3](torch.cat([self.shrink[1](medium), top], dim=1))
        maps = [
            torch.cat([boxes(level), classes(level)], dim=1)
            for level, (boxes, classes) in zip([fine, medium, coarse], self.heads, strict=True)
        ]
        bins, classes = torch.cat([m.flatten(2) for m in maps], 2).split([4 * _BINS, _CLASSES], 1)
        # Each side's distance from the cell is the mean of a distribution.
        sides = self.expect(bins.unflatten(1, (4, _BINS)).transpose(1, 2).softmax(1))[:, 0]
        cells = torch.cat([_cells(m, 8 << level) for level, m in enumerate(maps)], dim=1)
        low, high = cells[:2] - sides[:, :2], cells[:2] + sides[:, 2:]
        boxes = torch.cat([(low + high) / 2, high - low], dim=1) * cells[2:]
        return torch.cat([boxes, classes.sigmoid()], dim=1)


def _cells(image: Any, stride: int) -> Any:
    """Three rows: each cell's centre, across and down, and its size in pixels."""
    down, across = (torch.arange(side) + 0.5 for side in image.shape[2:])
    y, x = torch.meshgrid(down, across, indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)]).flatten(1)


class PartialStage(nn.Module):
    """Two halves of the input, of which one goes through a chain of bottlenecks."""

    def __init__(self, inputs: int, outputs: int, depth: int = 1, residual: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.residual = residual
        self.enter, self.beside = conv(inputs, half), conv(inputs, half)
        self.chain = nn.ModuleList(
            nn.Sequential(conv(half, half), conv(half, half, 3)) for _ in range(depth)
        )
        self.leave = conv(outputs, outputs)

    def forward(self, x: Any) -> Any:
        step = self.enter(x)
        for bottleneck in self.chain:
            step = bottleneck(step) + step if self.residual else bottleneck(step)
        return self.leave(torch.cat([step, self.beside(x)], dim=1))


class DecoupledHead(nn.Module):
    def __init__(self, inputs: int, width: int = 128) -> None:
        super().__init__()
        self.enter = conv(inputs, width)
        self.what, self.where = (
            nn.Sequential(conv(width, width, 3), conv(width, width, 3)) for _ in range(2)
        )
        self.box, self.object, self.classes = (nn.Conv2d(width, n, 1) for n in (4, 1, _CLASSES))

    def forward(self, x: Any) -> Any:
        x = self.enter(x)
        where, classes = self.where(x), self.classes(self.what(x))
        return torch.cat([self.box(where), self.object(where).sigmoid(), classes.sigmoid()], dim=1)


class XSmall(nn.Module):
    """The layers of YOLOX-s, from Ge et al. (2021). As in its export, boxes are not decoded."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = conv(12, 32, 3)
        self.stages = nn.ModuleList(
            nn.Sequential(conv(width // 2, width, 3, 2), PartialStage(width, width, depth, True))
            for width, depth in [(64, 1), (128, 3), (256, 3)]
        )
        self.before_pool = nn.Sequential(conv(256, 512, 3, 2), conv(512, 256))
        self.after_pool = nn.Sequential(conv(1024, 512), PartialStage(512, 512), conv(512, 256))
        self.neck = nn.ModuleList(
            PartialStage(*widths) for widths in [(512, 256), (256, 128), (256, 256), (512, 512)]
        )
        self.narrow = conv(256, 128)
        self.shrink = nn.ModuleList([conv(128, 128, 3, 2), conv(256, 256, 3, 2)])
        self.heads = nn.ModuleList(map(DecoupledHead, (128, 256, 512)))

    def forward(self, x: Any) -> Any:
        corners = [x[..., top::2, left::2] for left in range(2) for top in range(2)]
        levels = [self.stem(torch.cat(corners, dim=1))]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        deep = self.before_pool(levels[3])
        pooled = [nn.functional.max_pool2d(deep, side, 1, side // 2) for side in (5, 9, 13)]
        top = self.after_pool(torch.cat([deep, *pooled], dim=1))
        grow = nn.Upsample(scale_factor=2.0)
        middle = self.narrow(self.neck[0](torch.cat([grow(top), levels[3]], dim=1)))
        fine = self.neck[1](torch.cat([grow(middle), levels[2]], dim=1))
        medium = self.neck[2](torch.cat([self.shrink[0](fine), middle], dim=1))
        coarse = self.neck[3](torch.cat([self.shrink[1](medium), top], dim=1))
        maps = [head(level) for head, level in zip(self.heads, [fine, medium, coarse], strict=True)]
        return torch.cat([m.flatten(2) for m in maps], dim=2).transpose(1, 2)
