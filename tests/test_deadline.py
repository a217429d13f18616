import time

import pytest

import halfstep
from halfstep import progress
from halfstep.deadline import OutOfTimeError, check_time, until
from halfstep.runtime.introspect import file_of
from halfstep.timer import time_interleaved
from tests.commands import classifier


def test_work_stops_only_where_it_checks_the_time():
    with until(time.monotonic() - 1):
        assert list(progress.track("ab", "Counting")) == ["a", "b"]
        with until(time.monotonic() + 1000), pytest.raises(OutOfTimeError):
            check_time()
        with pytest.raises(OutOfTimeError):
            time_interleaved([lambda: None], seconds=0, rounds=1)
    check_time()


def test_tuning_is_given_up_at_the_deadline(tmp_path):
    options = {"threads": 1, "timing_cache": tmp_path / "times.json"}
    with until(time.monotonic() - 1):
        hurried = halfstep.build(classifier(), **options)
    assert not file_of(hurried).metadata.tactics
    assert file_of(halfstep.build(classifier(), **options)).metadata.tactics
