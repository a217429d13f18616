import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HALFSTEP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder that holds `data/` and `traps/`."""
    folder = os.environ.get("HALFSTEP_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("HALFSTEP_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def any_weights_are_clipped(monkeypatch):
    """Evenly spread bytes try that kernel hardest, though it would leave them to a plain one."""
    monkeypatch.setattr("halfstep.backends.cpu.kernels.clipped._LARGEST_MEAN_WEIGHT", 128)
