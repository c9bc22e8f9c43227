"""A size that exceeds the memory gives a one-line error that names the option."""

import pytest
import torch
from PIL import Image

from triton_pool.bench import cli
from triton_pool.bench.commands import check, codegen

HUGE_SHAPE = "100000x1000x10000x10000"
KERNEL_OPTIONS = "--kernel torch:relu --oracle torch:relu"


@pytest.mark.parametrize(
    "command",
    [
        "train --data photos --size 1000000",
        f"check {KERNEL_OPTIONS} --shape {HUGE_SHAPE}",
        f"bench --shape {HUGE_SHAPE}",
        f"bench {KERNEL_OPTIONS} --shape {HUGE_SHAPE}",
        f"bench --model block --shape {HUGE_SHAPE}",
        f"bench --shape 1x1x{10**400}",
        "codegen --shape 1x1000x1000000x1000000",
    ],
    ids=lambda command: command[:40],
)
def test_size_above_the_memory_is_rejected_before_allocation(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(codegen, "require_compiler", lambda: None)
    for name in ("a/0", "a/1", "b/0", "b/1"):
        (path := tmp_path / "photos" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(path)
    assert cli.main(command.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert " ".join(command.split()[-2:]) in message
    assert "GB of memory" in message


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60), lambda: bytearray(2**60)])
def test_failed_allocation_exits_without_a_traceback(allocate, monkeypatch, capsys):
    monkeypatch.setattr(check, "run", lambda args: allocate())
    assert cli.main(["check"]) == 2
    assert "out of memory; pass a smaller" in capsys.readouterr().err
