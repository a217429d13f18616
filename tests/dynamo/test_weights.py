import math

import pytest

torch = pytest.importorskip("torch")

from halfstep.dynamo import weights  # noqa: E402


@pytest.fixture(params=["one thread", "two threads", "as on a GPU"])
def tensors(request, monkeypatch):
    """A GPU's way of comparing works on the host too."""
    if request.param == "as on a GPU":
        monkeypatch.setattr(weights, "HostValues", lambda parts, _: weights.DeviceValues(parts))
    elif request.param == "two threads":
        monkeypatch.setattr(weights, "_BYTES_WORTH_A_THREAD", 1)
    return [torch.eye(512), torch.full([3], math.nan).half(), torch.arange(4).expand(2, 4), torch.ones(0)]


@pytest.mark.parametrize(
    ("edit", "by_values"),
    [
        (lambda big, _: big[3, 4].add_(1), False),
        (lambda big, _: big.data.mul_(2), True),
        (lambda _, small: small.data[1].zero_(), True),
        (lambda big, _: big.data[3, 4].add_(1), True),
        (lambda big, _: big.data.copy_(big.flip(0)), True),
        (lambda big, _: big.share_memory_(), True),
    ],
)
def test_an_edit_is_noticed(tensors, edit, by_values):
    watch = weights.Watch(tensors)
    if by_values:
        watch.compare_values(tensors, threads=2)
    assert watch.is_unchanged(tensors)
    edit(*tensors[:2])
    assert not watch.is_unchanged(tensors)
