"""Saves and reloads modules in memory, and runs exported ONNX models."""

import io
import pickle

import pytest
import torch


def copy_with_pickle(value):
    return pickle.loads(pickle.dumps(value))


def transfer_state_dict(source, target):
    """Load the state dict of `source` into `target`, through `torch.save` and `torch.load`."""
    buffer = io.BytesIO()
    torch.save(source.state_dict(), buffer)
    buffer.seek(0)
    target.load_state_dict(torch.load(buffer, weights_only=True))
    return target


def load_onnx_model(path_or_bytes):
    """Return a function that runs a model of one input and one output in ONNX Runtime, on the CPU."""
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(path_or_bytes, providers=["CPUExecutionProvider"])

    def run_model(x):
        (y,) = session.run(None, {session.get_inputs()[0].name: x.detach().cpu().contiguous().numpy()})
        return torch.from_numpy(y)

    return run_model
