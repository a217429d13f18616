import pytest

from tests.models import Net


@pytest.fixture
def net():
    return Net()
