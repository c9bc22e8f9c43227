import pytest

from triton_pool.testing import runner
from triton_pool.testing.cases import CASES


@pytest.fixture
def select_cases(monkeypatch):
    """Return a function that restricts `check` to the named cases, since the interpreter is slow."""
    return lambda *names: monkeypatch.setattr(runner, "CASES", {name: CASES[name] for name in names})
