import os

import pytest

from tfasr.cli.path_checks import check_output_folder, check_outputs
from tfasr.errors import ConfigError


def test_what_can_be_written_passes_and_is_left_as_it_was(tmp_path):
    (old := tmp_path / "old.jsonl").write_text("kept")
    check_outputs([str(old), str(tmp_path / "a/b/new.jsonl"), os.devnull, "memory://new.jsonl", None], [None])
    for folder in (tmp_path, tmp_path / "a/b"):
        check_output_folder(str(folder))
    assert (list(tmp_path.iterdir()), old.read_text()) == ([old], "kept")


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="pipes have no paths here")
def test_a_pipe_passes():
    read, write = os.pipe()
    with open(read), open(write, "w"):
        check_outputs([f"/dev/fd/{write}"], [])


@pytest.mark.parametrize(("outputs", "inputs"), [(["a", "./a"], []), (["a"], ["./a"])])
def test_no_file_of_the_command_is_overwritten(tmp_path, monkeypatch, outputs, inputs):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ConfigError, match="would be overwritten"):
        check_outputs(outputs, inputs)
