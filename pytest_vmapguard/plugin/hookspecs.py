"""The hook that other plugins and `conftest.py` files can implement."""

import pytest

from pytest_vmapguard.records import Fallback


@pytest.hookspec
def pytest_vmapguard_fallback(fallback: Fallback, config: pytest.Config) -> None:
    """Called once for each record, allowed or not, after its test phase. Under xdist, in the main process."""
