"""Measures store efficiency: the bytes that a launch stores, over the bytes of the sectors that it touches.

The addresses come from Triton's interpreter. A process either compiles or interprets, so
`measure_in_subprocess` runs this module in a second process.
"""

import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from triton_pool.compat.triton_interpreter import observe_stores
from triton_pool.kernels.common.fragments import THREAD_AXIS
from triton_pool.kernels.common.indexing import SECTOR_BYTES, VECTOR_BYTES
from triton_pool.runtime.launch import Launch
from triton_pool.testing.instrumentation import observe_launches
from triton_pool.testing.operations import InputSpec, run_forward_backward

_WARP_SIZE = 32
# For 1-D inputs a thread loops over several sequences, so a batch of one would get a different plan.
_SEQUENCE_BATCH_SIZE = 8


@dataclasses.dataclass
class _StoreTotals:
    byte_count: int = 0
    sector_count: int = 0

    @property
    def efficiency(self) -> float:
        """It is 1 for a launch that stores no fragments."""
        return self.byte_count / (SECTOR_BYTES * self.sector_count) if self.sector_count else 1.0


def measure_in_subprocess(calls: Sequence[tuple[str, InputSpec]]) -> list[list[float]]:
    """Return the result of `measure_store_efficiency` for each operation name and input."""
    process = subprocess.run(
        [sys.executable, "-m", __name__],
        input=json.dumps(calls),
        env=os.environ | {"TRITON_INTERPRET": "1"},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(process.stdout)


def measure_store_efficiency(operation_name: str, input_spec: InputSpec) -> list[float]:
    """Return the efficiency of each launch of both passes. Programs are alike, so only the first one runs."""
    launch_totals: list[_StoreTotals] = []

    def truncate_launch(launch: Launch, _: Any) -> None:
        launch.program_count = 1
        launch_totals.append(_StoreTotals())

    def record_store(addresses: np.ndarray, mask: np.ndarray, itemsize: int) -> None:
        if addresses.ndim != 3:  # Only the stores of fragments have three axes.
            return
        addresses = np.moveaxis(addresses, THREAD_AXIS.value, 1)
        mask = np.moveaxis(mask, THREAD_AXIS.value, 1)
        launch_totals[-1].byte_count += int(mask.sum()) * itemsize
        launch_totals[-1].sector_count += count_sectors(addresses, mask, itemsize)

    batch_size, *sample_shape = input_spec.shape
    batch_size = min(batch_size, _SEQUENCE_BATCH_SIZE if len(input_spec.shape) == 3 else 1)
    with observe_launches(truncate_launch), observe_stores(record_store):
        run_forward_backward(operation_name, input_spec._replace(shape=(batch_size, *sample_shape)), "cpu")
    return [totals.efficiency for totals in launch_totals]


def count_sectors(addresses: np.ndarray, mask: np.ndarray, itemsize: int) -> int:
    """Sum the sectors that each warp-wide instruction of one `tl.store` touches.

    The axes of `addresses` and `mask` are the access, the thread, and the element within a vector.
    """
    vector_width = min(addresses.shape[2], VECTOR_BYTES // itemsize)
    sector_indices = np.where(mask, addresses.astype(np.int64) // SECTOR_BYTES, -1)
    by_instruction = np.sort(sector_indices.reshape(-1, _WARP_SIZE * vector_width))
    # Count the distinct values in each row, except the -1 of masked elements.
    return int((np.diff(by_instruction, prepend=-1) != 0).sum())


if __name__ == "__main__":
    efficiencies = [
        measure_store_efficiency(name, InputSpec(*fields)) for name, fields in json.load(sys.stdin)
    ]
    print(json.dumps(efficiencies))
