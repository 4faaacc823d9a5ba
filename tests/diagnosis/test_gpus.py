"""NVIDIA's own bindings, over a library that gives the replies and errors of NVML's reference."""

import pynvml
import pytest

from fulltilt.diagnosis import machine
from fulltilt.profiling.gpus import Gpu, Gpus
from fulltilt.profiling.load import Load

# The values of nvmlReturn_t.
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED = 3, 4, 9
GPU_IS_LOST, MISMATCH, UNKNOWN = 15, 18, 999
H100 = "NVIDIA H100 80GB HBM3"


class Library:
    """A function fills what its last arguments point to, and returns 0 or an error."""

    def __init__(self, errors):
        self.errors, self.busy, self.open = errors, iter([10, 22]), 0

    def function(self, name):
        name = name.removeprefix("nvml").removeprefix("DeviceGet").removesuffix("_v2")
        return lambda *arguments: self.errors.get(name) or self.answer(name, *arguments) or 0

    def answer(self, name, *arguments):
        target = getattr(arguments[-1], "_obj", None) if arguments else None
        if name in ("InitWithFlags", "Shutdown"):
            self.open += -1 if name == "Shutdown" else 1
        elif name == "Count":
            target.value = 1
        elif name == "Name":
            arguments[1].value = H100.encode()
        elif name == "UtilizationRates":
            target.gpu, target.memory = next(self.busy), 99
        elif name == "MemoryInfo":
            target.total, target.used, target.free = 80, 30, 50
        else:
            assert name == "HandleByIndex"


@pytest.fixture
def read(monkeypatch):
    def read(**errors):
        library = Library(errors)
        monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", library.function)
        monkeypatch.setattr(pynvml, "nvmlErrorString", lambda value: f"error {value}")
        with Gpus() as gpus:
            gpus.sample()
            gpus.sample()
            found = gpus.read()
        assert library.open == 0
        return found, gpus.problems

    return read


@pytest.mark.parametrize(
    ("errors", "expected", "problems"),
    [
        ({}, [Gpu(H100, 0.16, 30, 80)], 0),
        ({"InitWithFlags": DRIVER_NOT_LOADED}, [], 0),
        ({"InitWithFlags": MISMATCH}, [], 1),
        ({"Count": UNKNOWN}, [], 1),
        ({"HandleByIndex": NO_PERMISSION}, [], 1),
        ({"UtilizationRates": NOT_SUPPORTED}, [Gpu(H100, None, 30, 80)], 0),
        ({"MemoryInfo": NO_PERMISSION}, [Gpu(H100, 0.16, None, None)], 1),
        (
            dict.fromkeys(("Name", "UtilizationRates", "MemoryInfo"), GPU_IS_LOST),
            [Gpu("an NVIDIA GPU", None, None, None)],
            1,
        ),
    ],
)
def test_whatever_nvml_answers_is_read(read, errors, expected, problems):
    found, said = read(**errors)
    assert (found, len(said)) == (expected, problems)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(None, "012"), ("2,0", "20"), ("GPU-b", "1"), ("1,7,0", "1"), ("GPU-", "012"), ("", "012")],
)
def test_only_visible_gpus_are_listed_unless_none_is(visible, expected, monkeypatch):
    answers = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": str,
        "nvmlDeviceGetName": str,
        "nvmlDeviceGetUUID": lambda handle: f"GPU-{'abc'[int(handle)]}1f",
        "nvmlDeviceGetMemoryInfo": lambda _: None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with Gpus() as gpus:
        assert "".join(gpu.name for gpu in gpus.read()) == expected


def test_a_machine_without_nvml_has_nothing_to_report(monkeypatch):
    def absent(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(pynvml, "nvmlLib", None)
    monkeypatch.setattr(pynvml, "CDLL", absent)
    with Gpus() as gpus:
        gpus.sample()
        assert gpus.read() == gpus.problems == []


def test_a_gpu_that_jax_cannot_see_is_noticed(read, monkeypatch):
    monkeypatch.setattr(machine.jax, "default_backend", lambda: "cpu")
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    load = Load([], 0, *read())
    assert f"{H100}, which JAX cannot see. Install" in machine.findings(load)[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES is ''" in machine.findings(load)[0]
