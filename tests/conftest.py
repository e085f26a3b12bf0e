import gc
import logging
import os
import uuid
from pathlib import Path

import fsspec
import pytest
from hypothesis import settings

# Set before any library loads: tests talk to loopback only.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GCSFS_NO_TELEMETRY="1",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",  # it asks over gRPC, which the emulator does not speak
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    ORT_DISABLE_TELEMETRY="1",
    ENABLE_RUNTIME_UPTIME_TELEMETRY="0",
    TF_CPP_MIN_LOG_LEVEL="2",
    XLA_FLAGS="--xla_backend_optimization_level=0",  # tiny models compile for far longer than they run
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


def pytest_configure(config):
    import tensorflow as tf

    # Two devices, for the tests of replicas. They can be set up only before TensorFlow has run anything.
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("slow"))  # so that the workers end together


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from xdist.scheduler import LoadFileScheduling

    class ByFile(LoadFileScheduling):
        def _split_scope(self, nodeid):  # the files of one folder share their exports, so one worker gets them all
            return "exporting" if nodeid.startswith("tests/exporting/") else super()._split_scope(nodeid)

    return ByFile(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture(scope="session", autouse=True)
def _imports_stay_out_of_collections():
    gc.freeze()
    gc.set_threshold(50_000)  # tracing makes millions of objects


@pytest.fixture(scope="module", autouse=True)
def _free_graphs():
    """Dead graphs would fill gigabytes, and TensorFlow gets slower with each function that it holds."""
    yield
    gc.collect()
    gc.freeze()  # or each later collection would go through all that TensorFlow never frees


@pytest.fixture(scope="session")
def two_replicas():
    from tfasr.config.training import TrainingSettings
    from tfasr.training.devices import make_strategy

    return make_strategy(TrainingSettings.parse({"epochs": 1, "devices": ["CPU:0", "CPU:1"]}))


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """The manifest of a corpus of 12 clips at 8 kHz, in which each letter is a tone."""
    from tests.support import write_tones

    return write_tones(tmp_path_factory.mktemp("tones"))


@pytest.fixture(autouse=True)
def _clean_global_state():
    import keras

    environment = dict(os.environ)
    yield
    os.environ.clear()  # tf2onnx sets TensorFlow's log level here, which later tests' processes would inherit
    os.environ.update(environment)
    keras.config.set_dtype_policy("float32")
    logger = logging.getLogger("tfasr")  # the command line takes it over
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def moto_endpoint():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def aim_s3(monkeypatch, tmp_path):
    """Points s3:// at an endpoint through the standard variables, with dummy keys and none of the user's."""
    s3fs = pytest.importorskip("s3fs")

    def aim(endpoint, keys=True):
        for name in list(os.environ):
            if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED":
                monkeypatch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            monkeypatch.setenv(name, str(tmp_path / "absent"))
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # so that the retries under test are ours
        if keys:
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        s3fs.S3FileSystem.clear_instance_cache()

    yield aim
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def s3(aim_s3, moto_endpoint):
    aim_s3(moto_endpoint)
    bucket = f"b{uuid.uuid4().hex}"
    fsspec.filesystem("s3", use_listings_cache=False).mkdir(bucket)
    return f"s3://{bucket}"
