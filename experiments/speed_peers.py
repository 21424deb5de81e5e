"""The baseline of experiments/speed.py: a data loader and a training loop as peers write them."""

from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

BATCH_SIZE = 64


def loader(folder: Path, size: int, count: int, workers: int) -> DataLoader:
    """`count` images under the augmentation that anyshift applies by default."""
    steps = [
        transforms.RandomResizedCrop(size, (0.8, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
        transforms.RandomGrayscale(0.1),
        transforms.ToTensor(),
        transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
    ]
    images = ImageFolder(folder, transforms.Compose(steps))
    chosen = Subset(images, torch.randperm(len(images))[:count].tolist())
    pinned = torch.cuda.is_available()
    return DataLoader(chosen, BATCH_SIZE, shuffle=True, num_workers=workers, pin_memory=pinned)


class PlainLoop:
    def __init__(self, network: nn.Module, device: torch.device) -> None:
        self.network, self.device = network.to(device).train(), device
        self.optimizer = torch.optim.SGD(
            network.parameters(), 1e-3, 0.9, weight_decay=1e-5, nesterov=True
        )

    def __call__(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        for x, y in batches:
            x = x.to(self.device, non_blocking=True, memory_format=torch.channels_last)
            F.cross_entropy(self.network(x), y.to(self.device, non_blocking=True)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
