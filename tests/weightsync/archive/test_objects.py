import http.server
import json
import random
import socket
import threading
import traceback
from pathlib import Path

import pytest

from weightsync.archive import objects as module
from weightsync.archive.objects import PART_BYTES, Exists, Missing, Objects, locate
from weightsync.archive.settings import Archive
from weightsync.errors import ArchiveError


def test_objects_are_written_listed_read_and_deleted(archive_url):
    objects = Objects(archive_url)
    assert objects.list("versions") == []
    with pytest.raises(Missing, match="versions/1"):
        objects.get("versions/1")
    data = random.Random(0).randbytes(PART_BYTES + 5)
    objects.put("data/a/b", (memoryview(data)[start : start + 10**6] for start in range(0, len(data), 10**6)))
    objects.create("versions/1", b"one")
    with pytest.raises(Exists):
        objects.create("versions/1", b"two")
    assert [(entry.key, entry.nbytes) for entry in objects.list()] == [("data/a/b", len(data)), ("versions/1", 3)]
    assert (objects.get("data/a/b"), objects.get("versions/1")) == (data, b"one")
    assert objects.get_range("data/a/b", 7, 70_000) == data[7:70_000]
    for start in (1, 3, 9):
        with pytest.raises(ArchiveError, match=r"versions/1.* truncated"):
            objects.get_range("versions/1", start, 10)
    objects.delete(["data/a/b", "never", "versions/1"])
    assert objects.list() == []


def test_an_upload_whose_source_fails_leaves_no_object(archive_url):
    def parts():
        yield b"start"
        raise KeyError("the caller's own")

    with pytest.raises(KeyError, match="own"):
        Objects(archive_url).put("half", parts())
    assert Objects(archive_url).list() == []


def test_a_dead_server_is_an_error_and_its_objects_come_back_with_it(s3):
    objects = Objects(s3.url, patience_s=0.2)
    Objects(s3.url).put("kept", b"kept")
    s3.kill()
    with pytest.raises(ArchiveError, match=r"Connection refused.*can be reached"):
        objects.get("kept")
    s3.start()
    assert Objects(s3.url).get("kept") == b"kept"


def test_a_wrong_key_and_a_wrong_bucket_name_their_remedies(s3, monkeypatch):
    with pytest.raises(ArchiveError, match="bucket does not exist"):
        Objects("s3://no-such-bucket/a").list("versions")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    for call in (Objects(s3.url).get, Objects(s3.url).list):
        with pytest.raises(ArchiveError, match=r"refused.*AWS_SECRET_ACCESS_KEY"):
            call("a")


@pytest.mark.parametrize(
    "url",
    ["s3://me:hunter2@b/a", "az://c/a?sig=hunter2", "https://me:hunter2@b", "s3://", "s3://b/../a", "file://a", ""],
)
def test_a_bad_address_is_refused_and_not_repeated(url):
    with pytest.raises(ArchiveError) as caught:
        Objects(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("url", [Path("s3://me:hunter2@b/a"), Path("file:///a"), "GS:/b/a", "az:b/a", "https:/b/a"])
def test_a_url_that_has_lost_a_slash_is_not_taken_for_a_folder(url):
    for make in (Objects, Archive):
        with pytest.raises((ArchiveError, ValueError), match="two slashes") as caught:
            make(url)
        assert "hunter2" not in str(caught.value)


def test_an_address_has_one_spelling(tmp_path):
    assert locate((tmp_path / "a b").as_uri()) == locate(f"{tmp_path}/x/../a b/") == f"{tmp_path}/a b"
    assert locate("S3://bucket/a/") == "s3://bucket/a"


class Echo(http.server.BaseHTTPRequestHandler):
    """Refuses, and quotes the request as S3 does."""

    def do_GET(self):
        body = f"<Error><Code>Denied</Code><Request>{self.path} {self.headers}</Request></Error>".encode()
        self.send_response(403)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def aim(monkeypatch, scheme, port):
    """Explicit credentials for each store, so that no client looks for others."""
    endpoint = f"http://me:hunter2@127.0.0.1:{port}"
    account = {"gcs_base_url": endpoint, "disable_oauth": True, "client_email": "", "private_key_id": ""}
    for name, value in {
        "s3": {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": "hunter2-id",
            "AWS_SECRET_ACCESS_KEY": "hunter2-key",
            "AWS_SESSION_TOKEN": "hunter2-token",
        },
        "gs": {"GOOGLE_BASE_URL": endpoint, "GOOGLE_SERVICE_ACCOUNT_KEY": json.dumps(account | {"private_key": ""})},
        "az": {
            "AZURE_STORAGE_ENDPOINT": endpoint,
            "AZURE_STORAGE_ACCOUNT_NAME": "me",
            "AZURE_STORAGE_SAS_KEY": "sv=1&sig=hunter2",
        },
    }[scheme].items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_no_secret_reaches_an_error(scheme, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        aim(monkeypatch, scheme, server.server_port)
        objects = Objects(f"{scheme}://bucket/a", patience_s=5)
        for call in (objects.get, objects.list):
            with pytest.raises(ArchiveError, match=r"Denied.*refused") as caught:
                call("key")
            assert caught.value.__context__ is None
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))
        server.shutdown()


def test_a_silent_server_is_an_error(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        aim(monkeypatch, "s3", silent.getsockname()[1])
        with pytest.raises(ArchiveError, match="TimedOut") as caught:
            Objects("s3://bucket", patience_s=0.1).get("key")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("is_foreseen", [True, False])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:{}"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:{} "),
        ("AWS_SESSION_TOKEN", "hunter2\n"),
        ("AWS_REGION", "us-east-1\r"),
    ],
)
def test_a_variable_that_makes_obstore_panic_is_an_error(monkeypatch, capfd, name, value, is_foreseen):
    if not is_foreseen:
        monkeypatch.setattr(module, "_check_variables", str)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        aim(monkeypatch, "s3", port := silent.getsockname()[1])
        monkeypatch.setenv(name, value.format(port))
        with pytest.raises(ArchiveError, match=f"s3://bucket/key: {name if is_foreseen else ''}") as caught:
            Objects("s3://bucket", patience_s=0.1).get("key")
    printed = capfd.readouterr().err
    assert "hunter2" not in str(caught.value) + printed and not (is_foreseen and printed)
