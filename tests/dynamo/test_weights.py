import math

import pytest

torch = pytest.importorskip("torch")

from halfstep.dynamo import weights  # noqa: E402


@pytest.fixture(params=["HostValues", "DeviceValues"])
def tensors(request, monkeypatch):
    """A GPU's way of comparing works on the host too."""
    monkeypatch.setattr(weights, "HostValues", getattr(weights, request.param))
    return [torch.ones(64, 64), torch.full([3], math.nan).half(), torch.arange(4).expand(2, 4), torch.ones(0)]


@pytest.mark.parametrize(
    ("edit", "whole_bytes"),
    [
        (lambda big, _: big[3, 4].add_(1), None),
        (lambda big, _: big.data.mul_(2), 100),
        (lambda _, small: small.data[1].zero_(), 100),
        (lambda big, _: big.data[3, 4].add_(1), math.inf),
        (lambda big, _: big.share_memory_(), 100),
    ],
)
def test_an_edit_is_noticed(tensors, edit, whole_bytes):
    watch = weights.Watch(tensors)
    if whole_bytes:
        watch.compare_values(tensors, whole_bytes)
    assert watch.is_unchanged(tensors)
    edit(*tensors[:2])
    assert not watch.is_unchanged(tensors)
