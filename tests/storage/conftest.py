"""Stores on loopback: moto for S3, gcp-storage-emulator for GCS, and a web server whose answers a test writes."""

import http.server
import socket
import threading
import uuid

import fsspec
import pytest

from tfasr.storage import faults


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(faults, "RETRY_PAUSES", (0,) * len(faults.RETRY_PAUSES))


@pytest.fixture
def serve():
    """Starts a server. `answer(method, path, headers, body)` returns (status, headers, body), or None to hang up."""
    servers = []

    def start(answer):
        class Handler(http.server.BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def handle_any(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                reply = answer(self.command, self.path, self.headers, body)
                self.close_connection = True
                if reply is None:
                    return
                status, headers, content = reply
                self.send_response_only(status)
                for name, value in {"Content-Length": len(content), **headers, "Connection": "close"}.items():
                    self.send_header(name, value)
                self.end_headers()
                if self.command != "HEAD":
                    self.wfile.write(content)

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

        server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        servers.append(server)
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="session")
def emulator_endpoint():
    emulator = pytest.importorskip("gcp_storage_emulator.server")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = emulator.create_server("127.0.0.1", port, in_memory=True)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def aim_gcs(monkeypatch):
    pytest.importorskip("gcsfs")

    def aim(endpoint):
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
        for scheme in ("gs", "gcs"):
            monkeypatch.setitem(fsspec.config.conf, scheme, {"token": "anon", "endpoint_url": endpoint})

    return aim


@pytest.fixture
def gcs(aim_gcs, emulator_endpoint):
    aim_gcs(emulator_endpoint)
    bucket = f"b{uuid.uuid4().hex}"
    fsspec.filesystem("gs", project="dummy").mkdir(bucket)
    return f"gs://{bucket}"


@pytest.fixture(params=["local", "memory", "ram", "s3", "gcs"])
def root(request, tmp_path):
    """A folder that does not exist yet, on each kind of store."""
    if request.param == "local":
        return str(tmp_path / "root")
    if request.param in ("memory", "ram"):
        return f"{request.param}://{uuid.uuid4().hex}"
    return request.getfixturevalue(request.param) + "/root"
