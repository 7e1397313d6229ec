"""What happens on machines whose driver is absent, broken or old. A stand-in plays the library's first two calls."""

import types

import pytest

import nbgpu
from nbgpu.cuda import driver


@pytest.fixture
def machine(monkeypatch):
    def install(version, status):
        def load(name):
            if version is None:
                raise OSError(f"{name}: cannot open shared object file")
            return types.SimpleNamespace(
                cuDriverGetVersion=lambda pointer: setattr(pointer._obj, "value", version), cuInit=lambda flags: status
            )

        monkeypatch.setattr(driver, "ctypes", types.SimpleNamespace(**{**vars(driver.ctypes), "CDLL": load}))
        monkeypatch.setattr(driver, "DEVICE_FILES", ())
        monkeypatch.setattr(driver, "find_driver", driver.find_driver.__wrapped__)
        monkeypatch.delenv("NBGPU_DEVICE", raising=False)

    return install


@pytest.mark.parametrize(("version", "status", "reason"), [(None, 0, "no NVIDIA driver"), (13000, 100, "sees no GPU")])
def test_with_no_gpu_the_simulator_is_chosen_and_says_why(machine, version, status, reason):
    machine(version, status)
    assert nbgpu.DeviceContext().api == "sim"
    assert reason in str(nbgpu.DeviceContext())
    with pytest.raises(nbgpu.DeviceError, match=reason):
        nbgpu.DeviceContext("cuda")


@pytest.mark.parametrize(
    ("version", "status", "cure"),
    [(13000, 803, "reboot"), (13000, 999, "nvidia-smi"), (11080, 0, "525"), (12040, 0, r"\[cu12\]")],
)
def test_a_broken_driver_is_an_error_with_a_cure(machine, monkeypatch, version, status, cure):
    machine(version, status)
    monkeypatch.setattr(driver, "bindings_major", lambda: 13)
    with pytest.raises(nbgpu.DeviceError, match=rf"(?s){cure}.*%gpu_device sim"):
        nbgpu.DeviceContext()
    assert nbgpu.DeviceContext("sim").api == "sim"


def test_a_gpu_whose_library_does_not_load_is_an_error(machine, monkeypatch):
    machine(None, 0)
    monkeypatch.setattr(driver, "DEVICE_FILES", (__file__,))
    with pytest.raises(nbgpu.DeviceError, match="does not load"):
        nbgpu.DeviceContext()
