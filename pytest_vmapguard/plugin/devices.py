"""The fixture `vmap_device`, and which devices this machine has."""

import functools

import pytest

from pytest_vmapguard.plugin.options import PluginSettings


@functools.cache
def absence(device: str) -> str | None:
    """Why tensors cannot be made on the device. None if they can."""
    try:
        import torch

        torch.empty(1, device=device)
    except Exception as error:  # torch raises several kinds, AssertionError among them.
        return str(error).strip().partition("\n")[0].partition(". ")[0]
    return None


class Devices:
    def __init__(self, settings: PluginSettings) -> None:
        self._named = settings.devices

    def pytest_sessionstart(self) -> None:
        for device in self._named or ():
            if problem := absence(device):
                raise pytest.UsageError(
                    f"vmapguard: the device {device!r}, named in --vmapguard-devices or in [tool.vmapguard], "
                    f"is not available: {problem}"
                )

    @pytest.hookimpl(trylast=True)
    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "vmap_device" in metafunc.fixturenames and not _chooses_its_devices(metafunc):
            metafunc.parametrize("vmap_device", self._named or _default_devices(), indirect=True)

    @pytest.fixture
    def vmap_device(self, request: pytest.FixtureRequest) -> str:
        """The name of a device. The test runs once for each of --vmapguard-devices."""
        if not hasattr(request, "param"):
            pytest.fail(
                "vmap_device must be an argument of the test or of one of its fixtures", pytrace=False
            )
        return str(request.param)


def _default_devices() -> tuple[str, ...]:
    import torch

    return ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",)


def _chooses_its_devices(metafunc: pytest.Metafunc) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
        if "vmap_device" in (map(str.strip, names.split(",")) if isinstance(names, str) else names):
            return True
    return False
