"""Stores that fail: retries, interrupted uploads, and the sentence for each lasting fault."""

import contextlib
import http.client
import io
import itertools
import random
from pathlib import Path

import fsspec
import numpy as np
import pytest
import soundfile
from fsspec.implementations.memory import MemoryFileSystem

import tfasr
from tests.support import assert_close, write_recipe
from tfasr import audio, storage
from tfasr.data.shards import write_shards
from tfasr.errors import AudioError, StorageError
from tfasr.storage import faults

pytestmark = pytest.mark.slow


def proxy(endpoint, fails):
    """Passes requests on to `endpoint`, but answers 500 to each for which `fails(method, path)` is true."""

    def answer(method, path, headers, body):
        if fails(method, path):
            return 500, {}, b""
        with contextlib.closing(http.client.HTTPConnection(endpoint.removeprefix("http://"))) as connection:
            connection.request(method, path, body, {name: value for name, value in headers.items() if name != "Expect"})
            reply = connection.getresponse()
            return reply.status, dict(reply.getheaders()), reply.read()

    return answer


@pytest.fixture
def faulty_s3(s3, serve, aim_s3, moto_endpoint):
    def start(fails):
        aim_s3(serve(proxy(moto_endpoint, fails)))
        return s3

    return start


@pytest.fixture
def faulty_gcs(gcs, serve, aim_gcs, emulator_endpoint, monkeypatch):
    # gcsfs sleeps for seconds between its own attempts, and the retries under test are ours.
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)

    def start(fails):
        aim_gcs(serve(proxy(emulator_endpoint, fails)))
        return gcs

    return start


def upload_model(url, text):
    with storage.staged(url) as folder:
        Path(folder, "variables").mkdir(parents=True)
        for name in ("saved_model.pb", "variables/data", "variables/index"):
            Path(folder, name).write_text(text)


@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_a_store_that_fails_one_request_in_five_loses_nothing(store, request):
    requests = itertools.count()
    bucket = request.getfixturevalue(f"faulty_{store}")(lambda *_: next(requests) % 5 == 0)
    data = random.Random(0).randbytes(1_500_000)
    for text in ("old", "new"):
        upload_model(f"{bucket}/model", text)
    storage.write_bytes(f"{bucket}/large", data)

    assert all(storage.exists(f"{bucket}/large") for _ in range(6))
    assert storage.list_dir(bucket) == ["large", "model"]
    with storage.open_read(f"{bucket}/large") as file:
        assert file.read(10) + file.read() == data
    with storage.local_copy(f"{bucket}/model") as copy:
        assert [file.read_text() for file in Path(copy).rglob("*") if file.is_file()] == ["new"] * 3
    storage.remove(f"{bucket}/model")
    assert not storage.exists(f"{bucket}/model")


def test_a_run_with_its_recipe_shards_and_folder_on_such_a_store_equals_a_local_one(faulty_s3, tones, tmp_path):
    requests = itertools.count()
    bucket = faulty_s3(lambda *_: next(requests) % 5 == 0)
    for place in (str(tmp_path), bucket):
        write_shards(tfasr.Manifest.read(tones), f"{place}/shards", shard_seconds=2)
        recipe = write_recipe(tmp_path / "draft.yaml", f"{place}/shards", run_dir=f"{place}/run")
        storage.write_text(f"{place}/recipe.yaml", recipe.read_text())
        tfasr.training.train(f"{place}/recipe.yaml")
    assert_close(*(tfasr.load(f"{place}/run/last.keras").get_weights() for place in (tmp_path, bucket)), 0)
    assert storage.list_dir(f"{bucket}/run/checkpoints") == storage.list_dir(tmp_path / "run/checkpoints")
    assert "Finished at step" in storage.read_text(f"{bucket}/run/train.log")


def test_an_interrupted_upload_keeps_the_old_file_and_the_old_model(s3, faulty_s3):
    upload_model(f"{s3}/model", "old")
    storage.write_text(f"{s3}/index", "old")
    faulty_s3(lambda method, path: method == "PUT" and path.endswith("index"))
    with pytest.raises(StorageError, match=f"Cannot write {s3}/model"):
        upload_model(f"{s3}/model", "new")
    with pytest.raises(StorageError, match=f"Cannot write {s3}/index"):
        storage.write_text(f"{s3}/index", "new")
    assert storage.list_dir(f"{s3}/model") == ["saved_model.pb", "variables"]
    for name in ("saved_model.pb", "variables/data", "variables/index"):
        assert storage.read_bytes(f"{s3}/model/{name}") == b"old"
    assert storage.read_bytes(f"{s3}/index") == b"old"


def test_half_an_upload_to_a_store_with_real_files_keeps_the_old_file(monkeypatch):
    def put_half(self, source, target):
        self.pipe_file(target, b"ha")
        raise ConnectionResetError("reset")

    storage.write_text("memory://interrupted/file", "old")
    monkeypatch.setattr(MemoryFileSystem, "put_file", put_half)
    with pytest.raises(StorageError, match="reset"):
        storage.write_text("memory://interrupted/file", "half")
    assert fsspec.filesystem("memory").cat("/interrupted", recursive=True, on_error="omit") == {
        "/interrupted/file": b"old"
    }


def test_retries_are_bounded_and_a_failing_store_is_not_an_empty_one(faulty_s3, monkeypatch):
    requests = []
    bucket = faulty_s3(lambda *request: requests.append(request) or True)
    with pytest.raises(StorageError, match=f"Cannot reach {bucket}/checkpoints"):
        storage.exists(f"{bucket}/checkpoints")
    assert len(requests) == len(faults.RETRY_PAUSES) + 1

    requests.clear()
    monkeypatch.setattr(faults, "RETRY_SECONDS", -1)
    with pytest.raises(StorageError):
        storage.exists(f"{bucket}/checkpoints")
    assert len(requests) == 1


@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_a_missing_bucket_is_named_and_never_made(store, request):
    bucket = request.getfixturevalue(store) + "-typo"
    storage.make_dirs(f"{bucket}/run")
    for action in (storage.read_bytes, storage.list_dir, lambda url: storage.write_text(url, "x")):
        with pytest.raises(StorageError, match=r"there is no bucket 'b\w+-typo'"):
            action(f"{bucket}/run")


def test_missing_s3_credentials(aim_s3, moto_endpoint):
    aim_s3(moto_endpoint, keys=False)
    with pytest.raises(StorageError, match="no credentials were found; set AWS_ACCESS_KEY_ID"):
        storage.exists("s3://bucket/file")


@pytest.mark.parametrize(
    ("scheme", "status", "fix"), [("s3", 403, "AWS_"), ("gs", 401, "GOOGLE_"), ("gs", 403, "GOOGLE_")]
)
def test_denied_access_is_one_sentence_and_not_retried(serve, aim_s3, aim_gcs, caplog, scheme, status, fix):
    requests = []
    endpoint = serve(lambda *request: requests.append(request) or (status, {}, b""))
    aim_s3(endpoint)
    aim_gcs(endpoint)
    with pytest.raises(StorageError, match=f"access was denied.*{fix}"):
        storage.read_bytes(f"{scheme}://bucket/file")
    assert len(requests) <= 2
    assert "Traceback" not in caplog.text


@pytest.mark.parametrize(("url", "extra"), [("s3://bucket/file", "s3"), ("gs://bucket/file", "gcs")])
def test_a_missing_extra_is_named(monkeypatch, url, extra):
    def not_installed(*args, **kwargs):
        raise ImportError("Install it")

    monkeypatch.setattr(fsspec, "url_to_fs", not_installed)
    with pytest.raises(StorageError, match=rf"pip install 'tfasr\[{extra}\]'"):
        storage.read_bytes(url)


def test_an_unknown_scheme_is_named():
    with pytest.raises(StorageError, match="no file system is registered for s4://"):
        storage.exists("s4://bucket/file")


def test_a_web_server_that_falters_and_ignores_ranges(serve):
    data = random.Random(0).randbytes(2_200_000)
    faults_first = [None, (503, {}, b""), (503, {}, b"")]
    url = serve(
        lambda method, path, *_: faults_first.pop() if faults_first else (200 if path == "/a" else 404, {}, data)
    )
    with storage.open_read(f"{url}/a") as file:
        file.seek(2_000_000)
        assert file.read(10) == data[2_000_000:2_000_010]
    assert not storage.exists(f"{url}/b")
    with pytest.raises(StorageError, match="503"):
        storage.exists(serve(lambda *_: (503, {}, b"")) + "/a")


def test_audio_is_read_by_range_and_a_failure_midway_is_not_its_end(s3, faulty_s3):
    samples = np.random.default_rng(0).integers(-9000, 9000, 1_600_000, np.int16)
    soundfile.write(file := io.BytesIO(), samples, 16000, format="WAV")
    storage.write_bytes(f"{s3}/long.wav", file.getvalue())
    segment, _ = audio.read(f"{s3}/long.wav", offset=90, duration=1)
    np.testing.assert_array_equal(segment, samples[1_440_000:1_456_000] / 32768)

    downloads = itertools.count()
    faulty_s3(lambda method, _: method == "GET" and next(downloads) >= 2)
    with pytest.raises(AudioError, match=f"Cannot read {s3}/long.wav"):
        audio.read(f"{s3}/long.wav")


@pytest.mark.parametrize(("store", "scheme"), [("s3", "s3"), ("gcs", "gs")])
def test_an_object_store_is_never_asked_to_rename(store, scheme, request, monkeypatch):
    bucket = request.getfixturevalue(store)
    system = fsspec.filesystem(scheme, use_listings_cache=False)
    for name in {"mv", "mv_file"} & set(dir(system)):
        monkeypatch.setattr(system, name, lambda *_, **__: pytest.fail("it renamed"))
    for text in ("old", "new"):
        storage.write_text(f"{bucket}/file", text)
        upload_model(f"{bucket}/model", text)
    assert storage.read_bytes(f"{bucket}/file") == storage.read_bytes(f"{bucket}/model/saved_model.pb") == b"new"
