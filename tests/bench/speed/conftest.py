import pytest


@pytest.fixture(autouse=True)
def _reference_backend_everywhere(reference_backend):
    """Applies the fixture to every test in this directory."""
