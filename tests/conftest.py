import os
from pathlib import Path

import pytest
from hypothesis import settings

# Set before any library loads: tests talk to loopback only.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    TF_CPP_MIN_LOG_LEVEL="2",
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def test_data():
    """The folder with `speech/` and `samples/`."""
    folder = os.environ.get("TFASR_TEST_DATA")
    if not folder or not Path(folder, "speech").is_dir():
        pytest.skip("TFASR_TEST_DATA does not name a folder with speech/ and samples/")
    return Path(folder).resolve()
