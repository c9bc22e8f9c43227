"""The environment of a benchmark run: the hardware, software and source code that it was measured with."""

import hashlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

import triton_pool
from triton_pool.bench.common import system, user_code
from triton_pool.bench.common.messages import UsageError, strip_directories
from triton_pool.bench.speed import competitors
from triton_pool.runtime import tiles

Environment = dict[str, Any]

_SOURCE_SUFFIXES = (".py", ".csv")  # The default kernel configs are CSV files.


def collect_run_environment(
    device: torch.device, cudnn_tuned: bool = False, user_specs: Iterable[str] = (), commit: str | None = None
) -> Environment:
    """`user_specs` name the user's functions. `commit` is recorded for a copy of the code without `.git`."""
    environment = system.collect_environment(device, tuple(competitors.PACKAGES))
    checkout_commit = environment["commit"]
    if commit and checkout_commit and not checkout_commit.startswith(commit[:12]):
        raise UsageError(f"--commit is {commit}, but this checkout is at {checkout_commit}")
    environment |= {
        "commit": checkout_commit or commit,
        "code": _hash_files(_list_package_sources()),  # Unlike a commit, it reflects edits.
        "cudnn_tuned": cudnn_tuned,
        "tuned_tiles": _hash_tuned_configs(device),
    }
    if device.type == "cuda":
        l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
        environment |= {"l2_bytes": l2_bytes, "l2_evicted_by": "reading", "l2_write_back_timed": True}
    if user_hashes := {strip_directories(spec): _hash_user_source(spec) for spec in user_specs}:
        environment["user_code"] = user_hashes
    return environment


def _list_package_sources() -> set[Path]:
    """Return the source files of the library, the reference and this benchmark, but of no other command."""

    def list_sources(directory: Path) -> set[Path]:
        return {path.resolve() for path in directory.rglob("*") if path.suffix in _SOURCE_SUFFIXES}

    # In a checkout, bench/ and reference/ are symbolic links, which `rglob` doesn't descend into.
    root = Path(triton_pool.__file__).parent
    library_sources = list_sources(root) - list_sources(root / "bench")
    return library_sources | list_sources(root / "reference") | list_sources(root / "bench" / "speed")


def _hash_user_source(spec: str) -> str:
    source_file = getattr(inspect.getmodule(user_code.load_function(spec)), "__file__", None)
    return _hash_files([Path(source_file)] if source_file else [])


def _hash_tuned_configs(device: torch.device) -> str | None:
    """Return a hash of the kernel configs from `triton-pool tune` that are in use, if there are any."""
    configs = sorted(tiles.get_tuned_configs(device).items())
    return _hash_bytes(repr(configs).encode()) if configs else None


def _hash_files(paths: Iterable[Path]) -> str:
    return _hash_bytes(b"".join(sorted(path.read_bytes() for path in paths)))


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def format_hardware(environment: Environment) -> str:
    if environment["device"] == "cuda":
        return environment["gpu"]
    return f"CPU ({environment['cpu']}, {environment['threads']} threads)"


def format_environment(environment: Environment) -> str:
    items = [
        format_hardware(environment),
        environment["date"],
        f"commit {environment['commit'] or 'unknown'}",
        ", ".join(f"{name} {version}" for name, version in environment["versions"].items()),
    ]
    if environment.get("tuned_tiles"):
        items.append("tuned tiles")
    return "; ".join(items)


def format_short_environment(environment: Environment) -> str:
    versions = environment["versions"]
    items = [
        format_hardware(environment),
        *(f"{name} {versions[name]}" for name in ("torch", "triton") if name in versions),
        f"commit {environment['commit'] or 'unknown'}",
        environment["date"].partition("T")[0],
    ]
    return ", ".join(items)


def find_differences(before: Environment, after: Environment) -> dict[str, tuple[Any, Any]]:
    """Return each entry that differs, except the date, with both of its values."""
    old, new = _flatten_environment(before), _flatten_environment(after)
    return {
        name: (old.get(name), new.get(name))
        for name in old | new
        if name != "date" and old.get(name) != new.get(name)
    }


def _flatten_environment(environment: Environment) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for name, value in environment.items():
        entries |= value if isinstance(value, dict) else {name: value}
    return entries
