"""The benchmark's named input shapes: (N, C, L), (N, C, H, W) or (N, C, D, H, W)."""

from collections.abc import Sequence

Shape = tuple[int, ...]

# Small enough that the host's overhead exceeds the kernel's time.
SMALL: dict[str, Shape] = {
    "lenet1": (64, 6, 28, 28),
    "lenet2": (64, 16, 10, 10),
}
NETWORKS: dict[str, Shape] = {
    "alexnet1": (128, 64, 34, 34),
    "alexnet2": (128, 192, 17, 17),
    "vgg1": (32, 64, 224, 224),
    "vgg2": (64, 128, 112, 112),
    "vgg3": (64, 256, 56, 56),
    "vgg4": (64, 512, 28, 28),
    "vgg5": (64, 512, 14, 14),
    "resnet": (128, 64, 112, 112),
    "densenet1": (64, 128, 56, 56),
    "densenet2": (64, 256, 28, 28),
    "densenet_cifar": (64, 108, 32, 32),
    "eurosat": (64, 32, 60, 60),
    "unet": (2, 64, 1024, 1024),
    "odd": (64, 128, 113, 113),
    "wide": (16, 48, 270, 512),
    "maps14": (1024, 512, 14, 14),
    "rgb": (704, 3, 224, 224),
    "maps7": (2048, 512, 7, 7),
    "maps75": (96, 96, 75, 75),
    "five_bands": (320, 5, 135, 241),
}
# Only the batch grows, from 1 MB to 1 GB in float32, so one compiled kernel serves them all.
SWEEP: dict[str, Shape] = {f"sweep{batch}": (batch, 64, 64, 64) for batch in (1, 4, 16, 64, 256, 1024)}
SEQUENCES: dict[str, Shape] = {
    "mono": (64, 1, 960_000),  # A minute at 16 kHz.
    "stereo": (32, 2, 882_000),  # 20 seconds at 44.1 kHz.
    "series": (2048, 321, 96),
}
VOLUMES: dict[str, Shape] = {
    "video": (4, 3, 17, 480, 720),
    "volume": (2, 32, 96, 96, 96),
    "mri": (1, 32, 155, 240, 240),
}
CPU: dict[str, Shape] = {
    "cpu": (32, 64, 56, 56),
    "cpu_odd": (32, 64, 57, 57),
    "cpu_series": (32, 321, 96),
    "cpu_volume": (1, 32, 48, 48, 48),
}

SHAPES = SMALL | NETWORKS | SWEEP | SEQUENCES | VOLUMES | CPU
SHAPE_SYNTAX = "NxCxL, NxCxHxW or NxCxDxHxW"


def parse_shape(text: str) -> Shape:
    if text in SHAPES:
        return SHAPES[text]
    sizes = text.split("x")
    if not 3 <= len(sizes) <= 5 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise ValueError(
            f"{text!r} is neither positive sizes as {SHAPE_SYNTAX}, such as 8x64x56x56, "
            f"nor one of {', '.join(SHAPES)}"
        )
    shape = tuple(map(int, sizes))
    if min(shape[2:]) < 2:
        raise ValueError(f"{text!r} is too small to pool: the sizes after N and C must be at least 2")
    return shape


def get_rank(text: str) -> int:
    """Return the number of spatial axes, which are those after N and C."""
    return len(parse_shape(text)) - 2


def format_shape(sizes: Sequence[int], separator: str = "x") -> str:
    return separator.join(map(str, sizes))
