"""Downloads, from a server on loopback."""

import hashlib
import http.server
import io
import random
import tarfile
import threading

import pytest

from tfasr.corpora import Manifest, archives, downloads
from tfasr.errors import ConfigError, DataError, StorageError

FSDD = "/v1.0.10.tar.gz"
# A WAV header and half a second at 8 kHz. Noise, so that the archive is large enough to break in the middle.
WAV = bytes.fromhex("52494646641f000057415645666d74201000000001000100401f0000803e00000200100064617461401f0000")
WAV += random.Random(0).randbytes(8000)
DIGITS = {f"fsdd/recordings/7_theo_{take}.wav": WAV for take in (0, 5, 8, 45)}


def archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            if isinstance(data, str):
                member.type, member.linkname, data = tarfile.SYMTYPE, data, b""
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, self.headers.get("Range")
        server.ranges.append(wanted)
        if self.path not in server.files:
            return self.send_error(404)
        start = int(wanted[6:-1]) if wanted and server.resumes else 0
        body = server.files[self.path][start:]
        if not body:
            return self.send_error(416)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        server.breaks -= 1
        return self.wfile.write(body[:1000] if server.breaks >= 0 else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(archives, "RETRY_PAUSES", (0.0,))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.ranges, server.breaks, server.resumes = {FSDD: archive(DIGITS)}, [], 0, True
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(downloads, "PUBLISHERS", dict.fromkeys(downloads.PUBLISHERS, server.url))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(("name", "pattern"), [("fsdd", "recordings/*"), ("an4", "[ew]*/**/*")])
def test_the_splits_are_those_of_the_recipes(server, test_data, tmp_path, name, pattern):
    corpus = test_data / "speech" / name
    paths = [path for path in corpus.glob(pattern) if path.is_file()]
    # Real names and lists with one short clip for all, which keeps this quick.
    files = {f"top/{path.relative_to(corpus)}": path.read_bytes() if "etc" in path.parts else WAV for path in paths}
    server.files[f"/{downloads.VERSIONS[name]}.tar.gz"] = archive(files)
    downloads.download_corpus(name, tmp_path)
    for split in ("train.jsonl", "dev.jsonl", "test.jsonl"):
        ours, theirs = Manifest.read(tmp_path / split), Manifest.read(corpus / split)
        assert [(u.id, u.text, u.speaker) for u in ours] == [(u.id, u.text, u.speaker) for u in theirs]
        assert ours[0].duration == 0.5 and ours[0].load(8000).shape == (4000,)


def test_librispeech_parts_are_checked_and_joined(server, tmp_path, monkeypatch):
    parts = ["dev-clean", "dev-other"]
    for speaker, part in enumerate(parts):
        stem = f"LibriSpeech/{part}/{speaker}/2/{speaker}-2"
        server.files[f"/{part}.tar.gz"] = archive({f"{stem}.trans.txt": b"%d-2-0 HI" % speaker, f"{stem}-0.flac": WAV})
    with pytest.raises(DataError, match="checksum"):
        downloads.download_corpus("librispeech", tmp_path, parts=parts)
    assert not list(tmp_path.iterdir())
    for part in parts:
        monkeypatch.setitem(downloads.LIBRISPEECH_MD5, part, hashlib.md5(server.files[f"/{part}.tar.gz"]).hexdigest())
    downloads.download_corpus("librispeech", tmp_path, parts=parts)
    assert [each.id for each in Manifest.read(tmp_path / "dev.jsonl")] == ["0-2-0", "1-2-0"]
    assert Manifest.read(tmp_path / "dev-other.jsonl").texts == ["HI"]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_broken_download_resumes_and_a_finished_one_is_not_repeated(server, tmp_path, resumes):
    server.breaks, server.resumes = 2, resumes
    with pytest.raises(StorageError, match="again to resume"):
        downloads.download_corpus("fsdd", tmp_path)
    for _ in range(2):
        train, _, _ = downloads.download_corpus("fsdd", tmp_path, mirror=server.url + "/")
    assert server.ranges == [None, "bytes=1000-", "bytes=2000-" if resumes else "bytes=1000-"]
    assert [(each.id, each.text) for each in train] == [("7_theo_8", "seven")]
    assert (tmp_path / "fsdd-v1.0.10/recordings/7_theo_8.wav").read_bytes() == WAV
    assert not list(tmp_path.glob("*.part"))


def test_a_download_killed_while_unpacking_is_kept(server, tmp_path):
    (tmp_path / "fsdd-v1.0.10.tar.gz.part").write_bytes(server.files[FSDD])
    assert len(downloads.download_corpus("fsdd", tmp_path)) == 3


@pytest.mark.parametrize("fault", ["climbs", "absolute", "bomb", "page", "cut", "flipped"])
def test_a_bad_archive_leaves_nothing(server, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(archives, "FREE_UNPACK_BYTES", 0)
    good = server.files[FSDD]
    server.files[FSDD] = {
        "climbs": archive(DIGITS | {"top/../../../../escaped": b"x"}),
        "absolute": archive(DIGITS | {str(tmp_path / "escaped"): b"x"}),
        "bomb": archive({"top/zeros": bytes(1 << 20)}),
        "page": b"<html>Sign in</html>",
        "cut": good[:-100],
        "flipped": good[:-8] + bytes([good[-8] ^ 1]) + good[-7:],
    }[fault]
    with pytest.raises(DataError, match="cannot be used"):
        downloads.download_corpus("fsdd", tmp_path / "data")
    assert list(tmp_path.rglob("*")) == [tmp_path / "data"]


def test_links_are_not_made_or_followed(server, tmp_path, caplog):
    server.files[FSDD] = archive(DIGITS | {"top/link": str(tmp_path), "top/link/escaped": b"x"})
    downloads.download_corpus("fsdd", tmp_path / "data")
    assert not (tmp_path / "escaped").exists() and "Left out 'top/link'" in caplog.text


def test_mistakes_are_named(server, tmp_path):
    with pytest.raises(ConfigError, match="Did you mean 'fsdd'"):
        downloads.download_corpus("fssd", tmp_path)
    with pytest.raises(ConfigError, match="Did you mean 'dev-clean'"):
        downloads.download_corpus("librispeech", tmp_path, parts=["dev_clean"])
    with pytest.raises(StorageError, match=r"404.*Check the address"):
        downloads.download_corpus("an4", tmp_path)
    assert len(server.ranges) == 1
