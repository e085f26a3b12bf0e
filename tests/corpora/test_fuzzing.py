import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts/checks/fuzz_readers.py"


@pytest.mark.parametrize("kind", ["tables", "kaldi", "arpa", "configs"])
def test_mutated_files_are_read_or_refused(kind, tmp_path):
    command = [sys.executable, SCRIPT, kind, "--cases", "100", "--findings", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "100 cases" in result.stdout and "'read'" in result.stdout and "'refused'" in result.stdout
