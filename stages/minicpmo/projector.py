"""The two-layer projection in front of the thinker's audio rows and of the talker."""

import torch
from torch import nn


class Projector(nn.Module):
    def __init__(self, input_width: int, width: int) -> None:
        super().__init__()
        self.linear1, self.linear2 = nn.Linear(input_width, width), nn.Linear(width, width)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.linear2(self.linear1(rows).relu())
