import inspect
import re
from typing import Annotated, TypedDict, Unpack

import pytest

import halfstep
from halfstep.arguments.checks import check_count
from halfstep.arguments.declaration import Option, command, declaration_of, keywords_of, output_file
from halfstep.arguments.options import BuildOptions
from halfstep.quantize.calibration.calibrators import CALIBRATORS
from halfstep.quantize.formats.table import PRECISIONS
from halfstep.runtime.target import DEVICES
from halfstep.tasks.presets import PRESETS


class SliceOptions(TypedDict, total=False):
    slice_count: Annotated[int, Option("N", "How many.", 8, check=check_count)]
    report: Annotated[str | None, output_file("FILE", "Where.")]
    knife: object


@command
def cut(loaf, **options: Unpack[SliceOptions]):
    return loaf, options


def test_a_declaration_gives_the_keyword_its_type_and_its_default():
    assert (
        str(inspect.signature(cut))
        == "(loaf, *, slice_count: int = 8, report: str | None = None, knife: object = None)"
    )
    assert cut(loaf="rye", knife="sharp") == ("rye", {"slice_count": 8, "report": None, "knife": "sharp"})


def test_a_value_is_checked_under_the_name_of_its_flag():
    with pytest.raises(halfstep.UsageError, match="--slice-count must be a whole number of at least 1, not 0"):
        cut("rye", slice_count=0)


@pytest.mark.parametrize("keyword", ["engines", "options"])
def test_the_name_of_a_starred_parameter_is_no_option(keyword):
    with pytest.raises(halfstep.UsageError, match=f"There is no option '{keyword}'"):
        halfstep.bench("model.onnx", **{keyword: ["other.onnx"]})


def test_an_output_that_cannot_be_written_is_refused_before_the_work(tmp_path):
    with pytest.raises(halfstep.OutputError, match="it is a folder"):
        cut("rye", report=tmp_path)


@pytest.mark.parametrize(
    ("keyword", "choices"),
    [("precision", PRECISIONS), ("calibrator", CALIBRATORS), ("device", DEVICES), ("task", PRESETS)],
)
def test_the_help_names_every_choice(keyword, choices):
    """The help is written out, as the tables of choices import NumPy."""
    assert set(choices) <= set(re.findall(r"[\w-]+", declaration_of(keywords_of(BuildOptions)[keyword]).help))
