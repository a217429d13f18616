import os
from pkgutil import resolve_name

import pytest

from halfstep.backends.cuda import backend, driver, libraries
from halfstep.backends.cuda.compiler import triton_version
from halfstep.errors import DeviceError

# Triton reads this once, as it is imported. Real kernels are compiled in another process, which clears it.
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def emulator_class():
    return "tests.backends.cuda.emulator:Driver"


@pytest.fixture
def emulated(emulator_class, monkeypatch):
    """Makes `cuda` an emulated GPU, whose kernels run in Triton's interpreter. Gives its driver."""
    pytest.importorskip("triton", "3.9", "older interpreters fail on loops under NumPy 2.4")
    from tests.backends.cuda import emulator, interpreter

    library = resolve_name(emulator_class)()
    monkeypatch.setattr(driver, "open_gpu", library.open_gpu)
    monkeypatch.setattr(backend, "compile_kernels", emulator.compile_kernels)
    monkeypatch.setattr(libraries, "are_installed", lambda: False)
    interpreter.mend(monkeypatch, library.check_access)
    return library


@pytest.fixture
def real():
    try:
        triton_version()
        driver.open_gpu(0)
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    request.getfixturevalue(request.param)
    return driver.open_gpu(0)
