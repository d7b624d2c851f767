"""Image classifiers with random weights, for timing convolutions."""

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


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, narrow: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            conv(inputs, narrow, swish=False),
            nn.ReLU(),
            conv(narrow, narrow, 3, stride, swish=False),
            nn.ReLU(),
            conv(narrow, 4 * narrow, swish=False),
        )
        is_alike = inputs == 4 * narrow
        self.skip = nn.Identity() if is_alike else conv(inputs, 4 * narrow, 1, stride, swish=False)

    def forward(self, x: Any) -> Any:
        return torch.relu(self.path(x) + self.skip(x))


def resnet_50() -> Any:
    """Table 1 in He et al., "Deep Residual Learning" (2015). It has no Swish."""
    layers, inputs = [conv(3, 64, 7, 2, swish=False), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for narrow, stride, repeats in [(64, 1, 3), (128, 2, 4), (256, 2, 6), (512, 2, 3)]:
        for repeat in range(repeats):
            layers.append(Bottleneck(inputs, narrow, 1 if repeat else stride))
            inputs = 4 * narrow
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
