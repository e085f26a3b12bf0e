"""`tfasr serve`, as a process."""

import http.client
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import tfasr
from tests.server.conftest import UPLOADS, Clients, pcm, wait_until, wav
from tests.server.test_live import read_to_the_end
from tests.support import ROOT
from tfasr.cli import app
from tfasr.errors import ConfigError
from tfasr.server import app as server_app
from tfasr.server.settings import ServerSettings

pytestmark = pytest.mark.slow


def test_it_logs_nothing_of_a_request_and_finishes_its_work_at_sigterm(say):
    model, audio = ROOT / "tests/loading/wav2vec2/base", wav(say("abc cab"))
    command = [sys.executable, "-m", "tfasr", "serve", model, "--port", "0"]
    environment = {**os.environ, "TFASR_API_KEY": "dummy", "TF_CPP_MIN_LOG_LEVEL": "3"}
    key = {"Authorization": "Bearer dummy"}
    process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=-1, stderr=subprocess.STDOUT, text=True)
    try:
        first_line = process.stdout.readline()
        server = Clients(int(re.fullmatch(r"Serving at http://127\.0\.0\.1:(\d+)\n", first_line)[1]), "dummy")
        assert server.post(audio).status_code == 401
        assert server.post(audio[:-999], key, phrases="Über, private", prompt="private").status_code == 200

        body = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n%s\r\n--x--\r\n' % audio
        upload = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
        headers = {**key, "Content-Type": "multipart/form-data; boundary=x", "Content-Length": len(body)}
        upload.request("POST", UPLOADS, body[:100], headers)
        with server.socket("prompt=private", additional_headers=key) as socket:
            socket.send(pcm(say("abc cab bca cab", 16000)))
            socket.recv(120)
            wait_until(lambda: server.metric("tfasr_active", kind="requests"))
            process.send_signal(signal.SIGTERM)
            *_, final, done, error = read_to_the_end(socket)
        assert final["text"] == done["text"] != ""
        assert (error["error"]["code"], socket.close_code) == ("shutting_down", 1012)
        upload.send(body[100:])
        assert json.load(upload.getresponse())["text"] == tfasr.Recognizer(model).transcribe(audio).text
        assert process.communicate(timeout=120)[0] == "Finishing 2 accepted requests and streams.\n"
        assert process.returncode == 0
    finally:
        process.kill()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--api-key", ""], "cannot be empty"),
        (["--allow-origin", "*"], "a scheme and a host"),
        (["--max-duration", "nan"], "--max-duration must be above 0"),
        (["--port", "TAKEN"], "Address already in use"),
    ],
)
def test_mistakes_are_refused_before_the_model_loads(server, flags, message):
    flags = [flag.replace("TAKEN", str(server.port)) for flag in flags]
    with pytest.raises(ConfigError, match=message):
        CliRunner().invoke(app, ["serve", "absent.keras", *flags], catch_exceptions=False)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "uvicorn")
    with pytest.raises(ConfigError, match=r"needs uvicorn. Run: pip install 'tfasr\[serve\]'"):
        CliRunner().invoke(app, ["serve", "absent.keras"], catch_exceptions=False)


@pytest.mark.parametrize(
    ("host", "key", "warns"), [("0.0.0.0", None, True), ("0.0.0.0", "dummy", False), ("localhost", None, False)]
)
def test_another_host_without_a_key_gets_a_warning(monkeypatch, caplog, host, key, warns):
    loopback = server_app.socket.getaddrinfo("127.0.0.1", 0, type=server_app.socket.SOCK_STREAM)
    monkeypatch.setattr(server_app.socket, "getaddrinfo", lambda *_, **__: loopback)  # tests stay on loopback
    with server_app.bind(ServerSettings(host=host, api_key=key)) as listener, pytest.raises(ConnectionRefusedError):
        http.client.HTTPConnection(*listener.getsockname()).request("GET", "/health")  # the model is not warm yet
    assert ("Anyone who can reach 0.0.0.0" in caplog.text) == warns
