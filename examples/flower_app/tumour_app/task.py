"""The network, and each site's synthetic images."""

import numpy as np
import torch
from monai.data import create_test_image_2d
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

SPACING = (0.8, 0.8)  # millimetres


def new_network() -> UNet:
    torch.manual_seed(0)
    return UNet(spatial_dims=2, in_channels=1, out_channels=1, channels=(8, 16), strides=(2,))


def cases(site: int, part: str, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Images and masks of shape (count, 1, 48, 48). Each site is noisier than the last."""
    random = np.random.RandomState([site, *part.encode()])
    discs = {"num_objs": 2, "rad_min": 4, "rad_max": 9, "num_seg_classes": 1}
    masks = [create_test_image_2d(48, 48, **discs, random_state=random)[1] for _ in range(count)]
    masks = np.array(masks, np.float32)[:, None]
    images = masks + random.normal(0, 0.8 + 0.3 * site, masks.shape)
    return torch.tensor(images, dtype=torch.float32), torch.tensor(masks)


def train(network: UNet, images: torch.Tensor, masks: torch.Tensor, epochs: int = 8) -> float:
    optimiser, loss_of = torch.optim.Adam(network.parameters(), 0.01), DiceCELoss(sigmoid=True)
    for _ in range(epochs):
        for batch, truth in zip(images.split(8), masks.split(8), strict=True):
            optimiser.zero_grad()
            loss = loss_of(network(batch), truth)
            loss.backward()
            optimiser.step()
    return loss.item()
