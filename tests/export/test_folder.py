import pytest

from halfstep import OutputError
from halfstep.export.folder import files_in, new_folder


@pytest.mark.parametrize("name", ["", "new", "two/levels"])
def test_a_folder_gets_all_its_files_or_none(tmp_path, name):
    with pytest.raises(KeyboardInterrupt), new_folder(tmp_path / name) as folder:
        (folder / "a").write_text("a")
        raise KeyboardInterrupt
    assert not any(tmp_path.iterdir())
    with new_folder(tmp_path / name) as folder:
        (folder / "1").mkdir()
        (folder / "1/b").write_text("b")
        (folder / "a").write_text("a")
    assert files_in(tmp_path / name) == ("1/b", "a")
    assert not any(tmp_path.rglob(".*"))


@pytest.mark.parametrize(("name", "cause"), [("", "not empty"), ("mine", "is a file"), ("mine/sub", "is a file")])
def test_nothing_is_replaced(tmp_path, name, cause):
    (tmp_path / "mine").write_text("mine")
    with pytest.raises(OutputError, match=cause), new_folder(tmp_path / name):
        pass
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]
