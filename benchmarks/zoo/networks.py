"""Two small networks of kinds that `transformers` lacks: a U-Net and a one-stage detector."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _level(before: int, after: int) -> nn.Module:
    first = nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()
    second = nn.Conv2d(after, after, 3, padding=1), nn.InstanceNorm2d(after, affine=True)
    return nn.Sequential(*first, *second, nn.LeakyReLU())


class UNet(nn.Module):
    """It rises once by a transposed convolution, and once by a bilinear resize."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_level, (3, 16, 32), (16, 32, 64)))
        self.rise = nn.ConvTranspose2d(64, 32, 2, stride=2)
        self.middle, self.top = _level(32 + 32, 32), _level(32 + 16, 16)
        self.classes = nn.Conv2d(16, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.down[0](x)]
        for level in self.down[1:]:
            levels.append(level(functional.max_pool2d(levels[-1], 2)))
        full, half, quarter = levels
        y = self.middle(torch.cat([self.rise(quarter), half], dim=1))
        y = functional.interpolate(y, full.shape[2:], mode="bilinear")
        return self.classes(self.top(torch.cat([y, full], dim=1)))


def _chain(channels: int, *layers: tuple[int, int], side: int = 3) -> nn.Sequential:
    """Convolutions with a batch norm and a SiLU, each given by its channels and its stride."""
    chain = nn.Sequential()
    for after, stride in layers:
        filters = nn.Conv2d(channels, after, side, stride, padding=side // 2, bias=False)
        chain.extend([filters, nn.BatchNorm2d(after), nn.SiLU()])
        channels = after
    return chain


class _Chosen(torch.autograd.Function):
    """NonMaxSuppression's rows of batch, class and box. Tracing needs only their form."""

    @staticmethod
    def forward(context: Any, boxes: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros(1, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any) -> Any:
        most, overlap, least = (
            graph.op("Constant", value_t=torch.tensor([limit])) for limit in (10, 0.5, 0.25)
        )
        return graph.op("NonMaxSuppression", boxes, scores, most, overlap, least)


class Detector(nn.Module):
    """Two scales, a pyramid of 5 x 5 pools, and 8 classes. It gives the boxes that it chose."""

    def __init__(self) -> None:
        super().__init__()
        self.eighth = _chain(3, (16, 2), (32, 2), (32, 1), (64, 2), (64, 1))
        self.sixteenth = _chain(64, (128, 2), (128, 1))
        self.mix = _chain(4 * 128, (128, 1), side=1)
        self.head = _chain(128 + 64, (64, 1)).append(nn.Conv2d(64, 4 + 8, 1))

    def forward(self, x: Tensor) -> Tensor:
        near = self.eighth(x)
        pools = [self.sixteenth(near)]
        while len(pools) < 4:
            pools.append(functional.max_pool2d(pools[-1], 5, stride=1, padding=2))
        far = functional.interpolate(self.mix(torch.cat(pools, dim=1)), scale_factor=2.0)
        boxes, logits = self.head(torch.cat([far, near], dim=1)).flatten(2).split([4, 8], dim=1)
        boxes = boxes.transpose(1, 2)
        return boxes[0][_Chosen.apply(boxes, logits.sigmoid())[:, 2]]
