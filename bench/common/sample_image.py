"""The sample image that the checks and figures use."""

import matplotlib.cbook
import matplotlib.image
import torch
from torch import Tensor


def load_sample_image() -> Tensor:
    """Return Matplotlib's public-domain portrait of Grace Hopper, as float32 (3, 600, 512) in [0, 1]."""
    path = matplotlib.cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    pixels = matplotlib.image.imread(str(path))
    return torch.tensor(pixels).permute(2, 0, 1).contiguous() / 255
