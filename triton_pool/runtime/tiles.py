"""Selects a kernel's tile: a scoped override, else what `triton-pool tune` stored, else the default table.

The default tables are the CSV files in `kernels/configs/`. The first row that matches a key is used. A larger
tile shares more of its halo and its address arithmetic, until registers run out. The rows were chosen in a
simulation of an H100, not by timings.
"""

import contextlib
import csv
import functools
import hashlib
import importlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import msgspec
import torch

from triton_pool.runtime import backend, custom_op

TUNED_FORMAT = "triton_pool.tiles"
TUNED_VERSION = 1
# Below this height or width, large tiles would lie mostly outside the feature map.
SMALL_SIDE = 48
# The fields of `TileConfig`, as the CSV files and the report of `triton-pool tune` name them.
CONFIG_COLUMNS = ("rows", "cols", "channels", "warps", "steps", "ahead")
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


class KernelConstants:
    """A record that is compiled into a kernel. Subclasses are dataclasses with `frozen=True, eq=False`.

    Make instances with `intern`. A plan for a new size then gets the same object again, which is quick to
    make and to hash.
    """

    @classmethod
    @functools.cache
    def intern(cls, **fields: Any) -> Self:
        return cls(**fields)

    @functools.cache  # noqa: B019 (instances are interned, so they are never freed anyway)
    def replace(self, **changes: Any) -> Self:
        return self.intern(**vars(self) | changes)


class TileKey(NamedTuple):
    """What a tile is selected by. Tuned files store the fields in this order."""

    kernel: str  # The first column of the default tables.
    size: int  # The window's side, the level count or the tap count; each table says which.
    layout: Literal["nchw", "channels_last", "rgb"]  # "rgb" is channels_last with 3 channels in one thread.
    itemsize: int
    vector: int  # Elements in the widest aligned access to the full-size feature map.
    small: bool = False  # Whether that feature map has a side under SMALL_SIDE.


_Side = Literal[1, 2, 4, 8, 16, 32, 64]


class TileConfig(NamedTuple):
    """The tunable parameters of a kernel. Tuned files store the fields in this order."""

    # The outputs or coefficients of one thread. If it loops over rows, `rows` is the maximum trip count.
    rows: _Side
    cols: _Side
    channels: Literal[1, 2, 4, 8] = 1  # Only in channels_last, and only as many as one vector holds.
    num_warps: Literal[1, 2, 4, 8] = 4
    unroll_factor: Literal[1, 2, 4] = 1  # Rows that the loop loads and stores together, to fill sectors.
    prefetch: Literal[0, 1] = 0  # Whether the loop loads its next rows before it computes on these.


@dataclass(frozen=True, eq=False)
class Tile(KernelConstants):
    """A `TileConfig` as it applies to one launch."""

    rows: int
    cols: int
    channels: int
    thread_count: int  # In a program.
    num_warps: int
    channels_last: bool
    unroll_factor: int
    prefetch: int
    has_depth: bool = False  # The tensors are 5-D.
    use_int64: bool = False  # Offsets need 64 bits.


# Returns the reason why some call with this key can't run with this config, or None.
ConfigChecker = Callable[[TileKey, TileConfig], str | None]
ConfigOverride = Callable[[TileKey, TileConfig], TileConfig]


class TileTable(NamedTuple):
    rows: list[tuple[TileKey, TileConfig]]
    find_error: ConfigChecker


tables: dict[str, TileTable] = {}  # By `TileKey.kernel`, for the kernels that have been imported.
_override: ConfigOverride | None = None
_warp_size: int | None = None


def register_table(filename: str, find_error: ConfigChecker) -> None:
    lines = (_PACKAGE_DIRECTORY / "kernels" / "configs" / filename).read_text("utf-8").splitlines()
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        cells: Any = {column: int(text) if text.isdigit() else text for column, text in row.items()}
        key = TileKey(*map(cells.get, TileKey._fields))
        config = TileConfig(*map(cells.get, CONFIG_COLUMNS))
        tables.setdefault(key.kernel, TileTable([], find_error)).rows.append((key, config))


def find_config_error(key: TileKey, config: TileConfig) -> str | None:
    return tables[key.kernel].find_error(key, config)


def find_loop_error(
    config: TileConfig, *, can_unroll: bool = False, can_prefetch: bool = False
) -> str | None:
    if config.unroll_factor > 1 and not can_unroll:
        return f"unroll_factor must be 1 for this kernel, got {config.unroll_factor}"
    if config.prefetch and not can_prefetch:
        return f"prefetch must be 0 for this kernel, got {config.prefetch}"
    return None


def count_thread_channels(key: TileKey, config: TileConfig) -> int:
    return {"nchw": 1, "channels_last": min(config.channels, key.vector), "rgb": 3}[key.layout]


@contextlib.contextmanager
def override_tiles(override: ConfigOverride | None = None, warp_size: int | None = None) -> Iterator[None]:
    """Inside the block, `override(key, config)` replaces each config, and warps have `warp_size` threads."""
    global _override, _warp_size
    previous = _override, _warp_size
    _override = override or _override
    _warp_size = warp_size or _warp_size
    clear_caches()
    try:
        yield
    finally:
        _override, _warp_size = previous
        clear_caches()


def clear_caches() -> None:
    """Drop every tile that was selected so far, and the plans that hold them."""
    get_tile.cache_clear()
    custom_op.get_plan.cache_clear()


@functools.cache
def get_tile(
    key_fields: tuple, device: torch.device, min_rows: int = 1, min_cols: int = 1, max_channels: int = 8
) -> Tile:
    """`key_fields` are those of a `TileKey`. A plain tuple is quicker to make."""
    key = TileKey(*key_fields)
    config = get_config(key, get_tuned_configs(device))
    if _override is not None:
        config = _override(key, config)
    if error := find_config_error(key, config):
        raise ValueError(f"{config} is invalid for {key}: {error}")
    channels = count_thread_channels(key, config)
    # The interpreter's time depends on the number of programs, and hardly on their size.
    num_warps = max(config.num_warps, 4) if backend.INTERPRETED else config.num_warps
    return Tile.intern(
        rows=max(config.rows, min_rows),
        cols=max(config.cols, min_cols),
        channels=channels if key.layout == "rgb" else min(channels, max_channels),
        thread_count=num_warps * _get_warp_size(device),
        num_warps=num_warps,
        channels_last=key.layout != "nchw",
        unroll_factor=config.unroll_factor,
        prefetch=config.prefetch,
    )


def get_config(key: TileKey, tuned: Mapping[TileKey, TileConfig]) -> TileConfig:
    """Return the tuned config if there is a valid one, and else the default."""
    if key in tuned and (error := find_config_error(key, tuned[key])):
        warnings.warn(f"Ignoring the tuned {tuned[key]}, which is invalid for {key}: {error}", stacklevel=1)
        return get_default_config(key)
    return tuned.get(key) or get_default_config(key)


def get_default_config(key: TileKey) -> TileConfig:
    """A row matches keys up to its size, itemsize and vector. A `small` row matches only small keys."""
    return next(
        config
        for limit, config in tables[key.kernel].rows
        if key.size <= limit.size
        and key.itemsize <= limit.itemsize
        and key.vector <= limit.vector
        and limit.layout in (key.layout, "any")
        and key.small >= limit.small
    )


def _get_warp_size(device: torch.device) -> int:
    if _warp_size is not None:
        return _warp_size
    return torch.cuda.get_device_properties(device).warp_size if device.type == "cuda" else 32


# The files of `triton-pool tune`


class _TunedFile(msgspec.Struct):
    format: str
    version: int
    fingerprint: str
    tiles: list[tuple[TileKey, TileConfig]]


def get_tuned_path(device_name: str) -> Path:
    # Unlike `Path.home`, `expanduser` doesn't raise in a container whose user has no home.
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "triton_pool")
    directory = os.environ.get("TRITON_POOL_CACHE") or default
    return Path(directory, f"tiles-{re.sub(r'[^A-Za-z0-9]+', '-', device_name)}.json")


def compute_fingerprint() -> str:
    """Identify what decides a tile's speed on one GPU: Triton's version, and the kernels' source."""
    paths = sorted([*_PACKAGE_DIRECTORY.glob("kernels/**/*.py"), *_PACKAGE_DIRECTORY.glob("ops/**/*.py")])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:12]
    return f"Triton {importlib.import_module('triton').__version__}, kernels {digest}"


def serialize_tuned_configs(configs: dict[TileKey, TileConfig]) -> dict[str, Any]:
    contents = _TunedFile(TUNED_FORMAT, TUNED_VERSION, compute_fingerprint(), sorted(configs.items()))
    return msgspec.to_builtins(contents)


def read_tuned_configs(device_name: str) -> dict[TileKey, TileConfig]:
    """A file that can't be used counts as empty, with a warning."""
    path = get_tuned_path(device_name)
    try:
        contents = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_TunedFile)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        reason = f"it is damaged or unreadable ({error})"
    else:
        if (contents.format, contents.version) != (TUNED_FORMAT, TUNED_VERSION):
            reason = f"it is not version {TUNED_VERSION} of the format {TUNED_FORMAT}"
        elif contents.fingerprint != compute_fingerprint():
            reason = f"it was tuned for {contents.fingerprint}, and this is {compute_fingerprint()}"
        else:
            return dict(contents.tiles)
    warnings.warn(f"Ignoring {path}: {reason}. Run `triton-pool tune` again, or delete it", stacklevel=1)
    return {}


# A process keeps its tiles even if the file changes, and warns only once.
read_tuned_configs_once = functools.cache(read_tuned_configs)


def get_tuned_configs(device: torch.device) -> dict[TileKey, TileConfig]:
    return read_tuned_configs_once(torch.cuda.get_device_name(device)) if device.type == "cuda" else {}
