"""Two convolutional networks with random weights, for timing Swish among convolutions."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn


def conv(
    inputs: int, outputs: int, size: int = 1, stride: int = 1, groups: int = 1, swish: bool = True
) -> Any:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs, momentum=1.0),
        nn.SiLU() if swish else nn.Identity(),
    )


def calibrate(model: Any, images: Any) -> None:
    """Set the batch norms from one batch, so that activations neither vanish nor overflow."""
    with torch.no_grad():
        model.train()(images)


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


class Detector(nn.Module):
    """A YOLO-style detector with the widths and depths of YOLOv8n."""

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
                for n in (64, 80)
            )
            for width in (64, 128, 256)
        )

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
            torch.cat([boxes(level), classes(level).sigmoid()], dim=1).flatten(2)
            for level, (boxes, classes) in zip([fine, medium, coarse], self.heads, strict=True)
        ]
        return torch.cat(maps, dim=2)


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, expand: int, size: int, stride: int) -> None:
        super().__init__()
        wide = inputs * expand
        self.residual = stride == 1 and inputs == outputs
        self.widen = nn.Sequential(
            conv(inputs, wide) if expand > 1 else nn.Identity(),
            conv(wide, wide, size, stride, groups=wide),
        )
        self.excite = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(wide, inputs // 4, 1),
            nn.SiLU(),
            nn.Conv2d(inputs // 4, wide, 1),
            nn.Sigmoid(),
        )
        self.narrow = conv(wide, outputs, swish=False)

    def forward(self, x: Any) -> Any:
        wide = self.widen(x)
        y = self.narrow(wide * self.excite(wide))
        return x + y if self.residual else y


def efficientnet_b0() -> Any:
    """The stages of table 1 in Tan and Le, "EfficientNet" (2019)."""
    layers, inputs = [conv(3, 32, 3, 2)], 32
    for expand, size, stride, outputs, repeats in [
        (1, 3, 1, 16, 1),
        (6, 3, 2, 24, 2),
        (6, 5, 2, 40, 2),
        (6, 3, 2, 80, 3),
        (6, 5, 1, 112, 3),
        (6, 5, 2, 192, 4),
        (6, 3, 1, 320, 1),
    ]:
        for repeat in range(repeats):
            layers.append(InvertedResidual(inputs, outputs, expand, size, 1 if repeat else stride))
            inputs = outputs
    head = [conv(320, 1280), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers, *head)
