"""The public names, arguments, flags, finding codes and JSON keys are promises. surface.txt lists them."""

from tests.release.surface import lacking, read_promises, surface


def test_nothing_public_is_removed_renamed_or_given_another_default():
    assert lacking(read_promises(), surface()) == []


def test_whatever_is_public_is_listed():
    assert lacking(surface(), read_promises()) == [], "If these are to be kept, run: python -m tests.release.surface"
