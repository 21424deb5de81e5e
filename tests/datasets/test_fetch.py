"""Fetching, against a server on the loopback address."""

import dataclasses
import errno
import hashlib
import io
import json
import logging
import socket
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from anyshift.cli.fetch import fetch as fetch_command
from anyshift.core.errors import UserError
from anyshift.datasets import BENCHMARKS, fetch
from tests.datasets import miniatures

COUNTS = {"train": 18, "test": 9}


class Handler(BaseHTTPRequestHandler):
    """Serves `server.body`. Each entry of `server.script` changes one answer."""

    def do_GET(self):
        server = self.server
        step = server.script.pop(0) if server.script else {}
        server.requests += 1
        body, status = step.get("body", server.body), step.get("status", 200)
        headers = step.get("headers", {})
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body[: step.get("cut")])

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bar")
    miniatures.write_bar(folder)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        tar.add(folder, "BAR-1364b0a77f")
    return packed.getvalue()


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture
def publish(monkeypatch):
    """Change what is known of BAR."""

    def change(**facts):
        bar = BENCHMARKS["bar"]
        monkeypatch.setattr(bar, "datasets", (dataclasses.replace(bar.datasets[0], **facts),))

    return change


@pytest.fixture
def server(archive, publish):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.script, server.requests = archive, [], 0
        server.url = f"http://127.0.0.1:{server.server_port}/bar.tar.gz"
        checksum = f"sha256:{hashlib.sha256(archive).hexdigest()}"
        publish(url=server.url, published=COUNTS, checksum=checksum)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_fetched_benchmark_loads_and_is_not_fetched_twice(server, tmp_path):
    server.script = [{"status": 302, "body": b"", "headers": {"Location": "/elsewhere"}}]
    found = fetch("bar", tmp_path)
    assert (found.counts, found.checked) == (COUNTS, True)
    assert BENCHMARKS["bar"](tmp_path).task("train").protocol["source"]["images"] == 18
    assert fetch("bar", tmp_path) == found
    assert server.requests == 2
    assert {path.name for path in (tmp_path / ".downloads").iterdir()} <= {"bar.lock"}


def test_a_mislabelled_archive_is_stored_as_it_was_sent(server, tmp_path):
    server.script = [{"headers": {"Content-Encoding": "gzip", "Content-Type": "text/html"}}]
    assert fetch("bar", tmp_path).counts == COUNTS


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"status": 404}, "answered 404 Not Found"),
        ({"cut": 1000}, "broke off after 1,000 bytes"),
        ({"body": b"\n<!DOCTYPE html><p>Sign in"}, "sent a web page, not an archive"),
        ({"body": b"other bytes"}, "sha256 checksum is .* not the published"),
    ],
)
def test_failures_are_named_with_the_way_by_hand(answer, message, server, tmp_path):
    server.script = [answer]
    with pytest.raises(UserError, match=message) as error:
        fetch("bar", tmp_path)
    assert server.url in str(error.value)
    assert f"put its train/ and test/ folders in {tmp_path / 'bar'}" in str(error.value)
    assert not (tmp_path / "bar").exists()
    assert fetch("bar", tmp_path).counts == COUNTS


def test_half_an_archive_without_a_checksum(server, publish, archive, tmp_path):
    publish(checksum=None)
    server.script = [{"body": archive[: len(archive) // 2]}]
    with pytest.raises(UserError, match="not a complete zip or tar archive"):
        fetch("bar", tmp_path)
    assert not (tmp_path / "bar").exists()
    assert fetch("bar", tmp_path).counts == COUNTS


def test_wrong_counts_keep_the_archive_and_install_nothing(server, publish, archive, tmp_path):
    publish(published={"train": 1941, "test": 9})
    with pytest.raises(UserError, match="train has 18 images in place of 1,941"):
        fetch("bar", tmp_path)
    assert not (tmp_path / "bar").exists()
    assert (tmp_path / ".downloads/bar.rejected").read_bytes() == archive


def test_a_full_disk_does_not_cost_the_download(server, tmp_path):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="No space left"):
        for library in ("shutil", "tarfile"):
            patch.setattr(f"{library}.copyfileobj", full)
        fetch("bar", tmp_path)
    assert fetch("bar", tmp_path).counts == COUNTS
    assert server.requests == 1


def test_a_silent_server_is_reported(server, tmp_path, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda _: None)
    with pytest.raises(UserError, match="could not be downloaded"):
        fetch("bar", tmp_path)


@pytest.mark.parametrize("url", ["htp://127.0.0.1/a.zip", "http://127.0.0.1:x/a.zip", "://a.zip"])
def test_an_unusable_address_is_named(url, tmp_path):
    with pytest.raises(UserError, match=f"{url}: could not be downloaded"):
        fetch("bar", tmp_path, url)


def test_an_archive_from_disk_is_used_and_kept(server, archive, tmp_path):
    (path := tmp_path / "mine.tar.gz").write_bytes(archive)
    (tmp_path / "root/bar").mkdir(parents=True)
    assert fetch("bar", tmp_path / "root", path).counts == COUNTS
    assert (path.read_bytes(), server.requests) == (archive, 0)
    with pytest.raises(UserError, match="does not hold utkface"):
        fetch("utkface", tmp_path / "root", path)
    with pytest.raises(UserError, match=r"absent\.zip: no such archive"):
        fetch("utkface", tmp_path / "root", tmp_path / "absent.zip")


def test_the_users_files_are_never_replaced(server, tmp_path):
    (notes := tmp_path / "bar/notes.txt").parent.mkdir()
    notes.write_text("mine")
    with pytest.raises(UserError, match="exists, but does not hold bar"):
        fetch("bar", tmp_path)
    miniatures.write_bar(tmp_path / "bar")
    (tmp_path / "bar/test/diving_6.jpg").unlink()
    with pytest.raises(UserError, match="test has 8 images in place of 9"):
        fetch("bar", tmp_path)
    assert (notes.read_text(), server.requests) == ("mine", 0)


def test_a_root_that_is_a_file_is_named(server, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=r"file.*directory"):
        fetch("bar", tmp_path / "file")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pcas", "Did you mean 'pacs'"),
        ("folders", "nothing to fetch"),
        ("coloured-digits", "digits cannot be downloaded. To supply it by hand"),
    ],
)
def test_what_cannot_be_fetched(name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        fetch(name, tmp_path)


def test_the_command_prints_counts(server, tmp_path, capsys, caplog):
    caplog.set_level(logging.INFO)
    fetch_command("bar", tmp_path, server.url, json=True)
    printed = json.loads(capsys.readouterr().out)
    assert (printed["counts"], Path(printed["folder"]).parent) == (COUNTS, tmp_path / "bar")
    fetch_command("bar", tmp_path)
    assert "train 18, test 9 (as published)" in capsys.readouterr().out
