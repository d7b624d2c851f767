"""Parts of a diffusion model's decoder and of a Conformer, with random weights, for timing."""

from __future__ import annotations

from typing import Any

from torch import nn


def _normalized_conv(inputs: int, outputs: int) -> Any:
    return nn.Sequential(nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _normalized_conv(inputs, outputs), _normalized_conv(outputs, outputs)
        )
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Any) -> Any:
        return self.shortcut(x) + self.branch(x)


def vae_decoder() -> Any:
    """Two stages of the decoder in Rombach et al., "Latent Diffusion Models" (2022)."""
    return nn.Sequential(
        nn.Conv2d(4, 256, 3, padding=1),
        ResidualBlock(256, 256),
        nn.Upsample(scale_factor=2),
        nn.Conv2d(256, 256, 3, padding=1),
        ResidualBlock(256, 128),
        _normalized_conv(128, 3),
    )


class ConformerLayer(nn.Module):
    """Figure 1 in Gulati et al., "Conformer" (2020), without its relative positions."""

    def __init__(self, width: int = 256, heads: int = 4, taps: int = 31) -> None:
        super().__init__()
        self.heads = heads
        self.before, self.after = (
            nn.Sequential(
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width),
                nn.SiLU(),
                nn.Linear(4 * width, width),
            )
            for _ in range(2)
        )
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.conv_norm, self.last_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.convolve = nn.Sequential(
            nn.Conv1d(width, 2 * width, 1),
            nn.GLU(dim=1),
            nn.Conv1d(width, width, taps, padding=taps // 2, groups=width),
            nn.BatchNorm1d(width),
            nn.SiLU(),
            nn.Conv1d(width, width, 1),
        )

    def forward(self, x: Any) -> Any:
        x = x + self.before(x) / 2
        parts = self.project(x).chunk(3, dim=-1)
        heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
        attended = nn.functional.scaled_dot_product_attention(*heads)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        x = x + self.convolve(self.conv_norm(x).transpose(1, 2)).transpose(1, 2)
        return self.last_norm(x + self.after(x) / 2)


def conformer() -> Any:
    return nn.Sequential(*(ConformerLayer() for _ in range(4)))
