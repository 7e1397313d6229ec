import dataclasses

import pytest

import nbgpu
from nbgpu.kernels import plans


@pytest.fixture
def device(device):
    """On the simulator, the ready-made kernels are held to the strictest checks."""
    if device.api == "sim":
        device.check = "strict"
    return device


@pytest.fixture
def simulate(simulator):
    """Returns what picks a model of GPU to simulate, strictly."""

    def pick(model):
        device = nbgpu.set_device(f"sim:{model}")
        device.check = "strict"
        return device

    return pick


@pytest.fixture
def two_sms(monkeypatch):
    """Plans as for a tiny GPU, so that small arrays take the paths of large ones. Use shapes that no other test has."""
    monkeypatch.setattr(
        plans.Target, "info", property(lambda target: dataclasses.replace(target.device.info, sm_count=2))
    )
