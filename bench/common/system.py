"""The system that a command runs on: its device, memory and software versions."""

import datetime
import importlib.metadata
import json
import platform
import subprocess
from pathlib import Path
from typing import Any

import psutil
import torch

from triton_pool.bench.common.messages import UsageError

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]  # Meaningful only in a checkout.
_RECORDED_PACKAGES = ("triton_pool", "torch", "triton", "numpy", "PyWavelets", "torchvision")
_CPU = torch.device("cpu")


def select_device(name: str | None) -> torch.device:
    """Return the device for a `--device` option, which defaults to the GPU if there is one."""
    if name == "cuda" and not torch.cuda.is_available():
        raise UsageError("--device cuda was given, but PyTorch sees no GPU")
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def check_memory(option: str, min_bytes: int, device: torch.device = _CPU) -> None:
    """Raise `UsageError` if `device` has less than the `min_bytes` that the user's `option` needs."""
    if device.type == "cuda":
        description = "the GPU"
        total_bytes = torch.cuda.get_device_properties(device).total_memory
    else:
        description = "this machine"
        total_bytes = psutil.virtual_memory().total
    if min_bytes > total_bytes:
        raise UsageError(
            f"{option} needs at least {min_bytes // 10**9:,} GB of memory, and "
            f"{description} has {total_bytes / 1e9:.0f} GB; pass a smaller value"
        )


def collect_environment(device: torch.device, extra_packages: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return the date, hardware, package versions and commit of a run, without any path or host name."""
    versions = {
        name: distribution.version
        for name in (*_RECORDED_PACKAGES, *extra_packages)
        if (distribution := _find_distribution(name))
    }
    versions |= {"python": platform.python_version(), "torch": str(torch.__version__)}
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "device": device.type,
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpu": _get_cpu_name(),
        "threads": torch.get_num_threads(),
        "versions": versions,
        "commit": _get_commit(),
    }


def _find_distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _get_commit() -> str | None:
    """Return the checkout's commit, or the one that pip installed from. A plain wheel has neither."""
    # Only the package's own checkout counts: a virtual environment may be inside another repository.
    if (REPOSITORY_ROOT / ".git").exists():
        command = ["git", "-C", str(REPOSITORY_ROOT), "describe", "--always", "--dirty"]
        command += ["--abbrev=12", "--exclude=*"]
        try:
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        except (OSError, subprocess.CalledProcessError):
            return None
    distribution = _find_distribution("triton_pool")
    if distribution is None:
        return None
    direct_url = json.loads(distribution.read_text("direct_url.json") or "{}")
    return direct_url.get("vcs_info", {}).get("commit_id")
