import errno
import io
import shutil
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock

import httpx2
import numpy as np
import pytest
from mmrl.datamodules import VideoDataModule, limits, load_image, load_video, read_samples
from mmrl.datamodules.media import download

from mmrl.utils.errors import RecordError
from mmrl.utils.internal_errors import InternalError
from tests.datamodules.clips import numbers, write_clip
from tests.helpers import picture, write_jsonl


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves the test's folder on this machine, and notes what it is asked for."""
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "_excuses_left", 0)
    monkeypatch.setenv("MMRL_CACHE", str(tmp_path / "cache"))
    picture(0).save(tmp_path / "a é.png")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def do_GET(self):
            asked.append(self.path)
            head = {
                "/moved": "302 Found\r\nLocation: /a%20%C3%A9.png",
                "/not-web": f"302 Found\r\nLocation: ftp://127.0.0.1:{self.server.server_port}/a.png",
                "/huge": "200 OK\r\nContent-Length: 100001",
                "/cut": "200 OK\r\nContent-Length: 10",
            }.get(self.path, "200 OK")
            if "." in self.path:
                return super().do_GET()
            self.wfile.write(f"HTTP/1.0 {head}\r\n\r\n".encode())
            with suppress(OSError):
                for _ in range({"/huge": 1, "/slow": 200, "/endless": 200}.get(self.path, 0)):
                    self.wfile.write(b"x" * (1 if self.path == "/slow" else 50_000))
                    time.sleep(0.02)

    with ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        running.asked, running.url = asked, f"http://127.0.0.1:{running.server_port}"
        yield running
        running.shutdown()


def load(folder, **media):
    data = VideoDataModule(write_jsonl(folder / "d.jsonl", [{"problem": "?", **media}]), fetch_urls=True, num_frames=2)
    samples = data._read("train")
    return data._dataset(samples, None).load(samples[0])


def test_nothing_is_downloaded_unless_that_is_turned_on(server, tmp_path):
    url = f"{server.url}/a.png"
    samples = read_samples(
        write_jsonl(tmp_path / "d.jsonl", [{"problem": "?", kind: url} for kind in ("image", "video")])
    )
    for attempt in (lambda: samples[0], lambda: samples[1], lambda: load_image(url), lambda: load_video(url)):
        with pytest.raises(RecordError, match=r"is a URL.*--data\.fetch_urls"):
            attempt()
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}/a.ts\n#EXT-X-ENDLIST\n"
    (tmp_path / "a.m3u8").write_text(playlist)
    with pytest.raises(RecordError, match="cannot be read"):
        load_video(tmp_path / "a.m3u8")
    assert server.asked == []


def test_images_and_videos_are_downloaded_once(server, tmp_path):
    write_clip(tmp_path / "a.mp4")
    media = {"images": [f"{server.url}/a é.png", f"{server.url}/moved"], "video": f"{server.url}/a.mp4", "video_end": 1}
    for _ in range(2):
        sample, images, clips = load(tmp_path, **media)
        assert all(np.array_equal(image, picture(0)) for image in (*images, load_image(sample.images[0])))
        assert numbers(clips[0]) == [0, 10]
    assert len(server.asked) == 4


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("absent.png", "404"),
        ("cut", "without sending complete message body"),
        ("not-web", "unsupported protocol 'ftp"),
        ("slow", "limit of 0.3 s"),
        ("huge", "limit of 100,000 bytes"),
        ("endless", "limit of 100,000 bytes"),
    ],
)
def test_a_failed_download_names_its_record_and_leaves_nothing(server, tmp_path, monkeypatch, path, cause):
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_SECONDS", 0.3 if path == "slow" else 60)
    monkeypatch.setattr(limits, "MAX_DOWNLOAD_BYTES", 100_000)
    with pytest.raises(RecordError, match=rf"d\.jsonl:1: .*{path}' cannot be downloaded .*{cause}"):
        load(tmp_path, image=f"{server.url}/{path}")
    assert not list(tmp_path.glob("cache/*/downloads/*"))


def test_a_full_disk_is_not_a_bad_url(server, tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, piece):
            raise OSError(errno.ENOSPC, "No space left on device")

    real = Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *a, **k: Full() if "downloads" in path.parts else real(path, *a, **k)
    )
    with pytest.raises(InternalError, match="No space left"):
        load(tmp_path, image=f"{server.url}/a é.png")


def test_a_bug_is_not_a_bad_url(server, tmp_path, monkeypatch):
    monkeypatch.setattr(httpx2.Response, "iter_bytes", lambda: 0)
    with pytest.raises(InternalError, match="TypeError"):
        load(tmp_path, image=f"{server.url}/a é.png")


@pytest.mark.parametrize(
    "error", [socket.gaierror(socket.EAI_AGAIN, "No resolver"), OSError(errno.ENETUNREACH, "No route")], ids=str
)
def test_a_machine_with_no_network_is_not_a_bad_url(server, tmp_path, monkeypatch, error):
    def offline(expected, message):
        with monkeypatch.context() as patch, pytest.raises(expected, match=message):  # noqa: PT012
            patch.setattr(socket, "create_connection", Mock(side_effect=error))
            load(tmp_path, image=f"{server.url}/moved")

    monkeypatch.setattr(download, "_EXCUSED", 1)
    offline(InternalError, "seems to have no network")
    load(tmp_path, image=f"{server.url}/a é.png")
    offline(RecordError, error.strerror)  # just after a response, it is more likely one dead domain
    offline(InternalError, "seems to have no network")


@pytest.mark.parametrize("error", [socket.gaierror(socket.EAI_NONAME, "No such host"), ConnectionRefusedError()])
def test_a_dead_host_is_a_bad_record(server, tmp_path, monkeypatch, error):
    monkeypatch.setattr(socket, "create_connection", Mock(side_effect=error))
    with pytest.raises(RecordError, match="cannot be downloaded"):
        load(tmp_path, image=f"{server.url}/moved")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_an_untrusted_certificate_is_a_bad_record_unless_the_machine_has_no_ca_bundle(server, tmp_path, monkeypatch):
    for name in ("own", "other"):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        )
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "own.pem", tmp_path / "own.key")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    url = f"https://127.0.0.1:{server.server_port}/a é.png"
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path / "absent"))
    for bundle, error, message in [("absent", InternalError, "no CA cert"), ("other", RecordError, "VERIFY_FAILED")]:
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / f"{bundle}.pem"))
        with pytest.raises(error, match=message):
            load(tmp_path, image=url)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "own.pem"))
    assert np.array_equal(load(tmp_path, image=url)[1][0], picture(0))
