import asyncio
import socket
import threading

import httpx
import numpy as np
import pytest
from starlette.requests import Request

from anyshift.serving import uploads
from anyshift.serving.app import create_app
from anyshift.serving.schema import Limits
from anyshift.serving.streams import Streams
from tests.serving.models import NAMES, answers, noise, png, tiny_model

pytestmark = pytest.mark.anyio

PIXELS = noise(3)
PICTURE = png(PIXELS[0])


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def model():
    return tiny_model(temperature=0.2)


def connect(model, token=None, **limits):
    app = create_app(Streams(model, "ttbn", device="cpu", limits=Limits(**limits)), token)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


async def chunks(count, pause=0.0):
    for _ in range(count):
        yield bytes(1000)
        await asyncio.sleep(pause)


async def test_many_files_keep_their_order_and_a_bad_one_its_row(model):
    files = [("<i>é</i>.png", png(PIXELS[1])), ("notes.txt", b"hello"), ("b.png", png(PIXELS[2]))]
    response = await connect(model).post("/predict", files=[("images", file) for file in files])
    first, bad, last = rows = response.json()["predictions"]
    assert [row["name"] for row in rows] == [name for name, _ in files]
    assert (bad["label"], bad["error"]) == (None, "not an image in a supported format")
    for row, expected in zip((first, last), answers(model, PIXELS[1:]), strict=True):
        assert row["probabilities"] == pytest.approx(dict(zip(NAMES, expected, strict=True)), 1e-4)
        assert (row["label"], row["error"]) == (NAMES[expected.argmax()], None)
        assert row["confidence"] == max(row["probabilities"].values())
    assert (response.json()["adapter"], response.json()["stream"]) == ("none", None)


async def test_a_query_that_would_be_ignored_is_refused(model):
    client = connect(model)
    for query, cause in {"steam=a": "Did you mean 'stream'?", "stream=a&stream=b": "once"}.items():
        response = await client.post(f"/predict?{query}", content=PICTURE)
        assert (response.status_code, cause in response.json()["detail"]) == (400, True)
    assert (await client.get("/streams?name=a")).status_code == 400
    assert (await client.get("/streams")).json() == []


def form_part(disposition=b'; filename="a.png"'):
    header = b'--x\r\nContent-Disposition: form-data; name="images"' + disposition
    return header + b"\r\n\r\n" + PICTURE + b"\r\n"


async def post_form(model, body):
    headers = {"content-type": "multipart/form-data; boundary=x"}
    return await connect(model).post("/predict", content=body, headers=headers)


@pytest.mark.parametrize(
    "rest",
    [
        pytest.param(b"", id="no closing boundary"),
        pytest.param(form_part()[:30], id="cut in a header"),
        pytest.param(form_part()[:-30], id="cut in a file"),
        pytest.param(form_part().replace(b"--x", b"--y", 1) + b"--x--", id="wrong boundary"),
        pytest.param(b"--x--\r\n" + form_part() + b"--x--", id="a part after the end"),
        pytest.param(b"--x\r\nA: b\r\n\r\n" + PICTURE + b"\r\n--x--", id="no disposition"),
    ],
)
async def test_a_damaged_form_is_refused_whole(model, rest):
    response = await post_form(model, form_part() + rest)
    assert (response.status_code, "form is damaged" in response.json()["detail"]) == (400, True)


async def test_every_picture_in_a_form_is_answered_however_it_is_named(model):
    text = b'--x\r\nContent-Disposition: form-data; name="note"\r\n\r\nhello\r\n'
    body = form_part() + text + form_part(b"; filename*=UTF-8''%C3%A9.png") + form_part(b"")
    rows = (await post_form(model, body + b"--x--\r\n")).json()["predictions"]
    assert [row["name"] for row in rows] == ["a.png", "é.png", None]
    assert not any(row["error"] for row in rows)


@pytest.mark.parametrize("disposition", [b"", b'; filename="a.png"'])
@pytest.mark.parametrize("content", ["é".encode(), b"\xe9", bytes(range(256)) * 9000], ids=len)
async def test_a_picture_in_a_form_arrives_byte_for_byte(disposition, content):
    header = disposition + b"\r\nContent-Type: image/png"
    body = form_part(header).replace(PICTURE, content) + b"--x--"
    pieces = [body[:40], body[40:]]  # the first ends inside a header

    async def receive():
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    headers = [(b"content-type", b"multipart/form-data; boundary=x")]
    request = Request({"type": "http", "headers": headers}, receive)
    assert [file.content for file in await uploads.read_uploads(request, Limits())] == [content]


async def test_a_form_of_very_many_files_is_too_large(model):
    response = await post_form(model, form_part().replace(PICTURE, b"\0") * 2000 + b"--x--")
    assert response.status_code == 413


async def test_a_stream_adapts_reports_and_resets(model):
    client = connect(model)

    async def send():
        return (await client.post("/predict?stream=tür-1", content=PICTURE)).json()

    first, second = await send(), await send()
    assert first["predictions"] != second["predictions"] and first["adapter"] == "ttbn"
    assert second["stream"]["images"] == 2
    assert (await client.get("/streams")).json() == [second["stream"]]
    assert (await client.get("/streams/tür-1")).json() == second["stream"]
    assert (await client.delete("/streams/tür-1")).status_code == 204
    assert (await client.get("/streams/tür-1")).status_code == 404
    assert await send() == first


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({}, 400, "holds no file"),
        ({"files": {"images": (None, "cat.jpg")}}, 400, "holds no file"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        ({"content": PICTURE, "params": {"stream": "a/b"}}, 400, "stream's name"),
        ({"content": PICTURE, "headers": {"sec-fetch-site": "cross-site"}}, 403, "other sites"),
        ({"content": bytes(5001)}, 413, "limit of 0.005 MB"),
        ({"files": [("images", PICTURE)] * 3}, 413, "limit of 2 a request"),
        ({"content": b'{"url": "cat.jpg"}'}, 415, "not an image"),
        ({"files": {"file": ("cut.png", PICTURE[:400])}}, 415, "cut.png: truncated"),
        ({"content": png(np.zeros((100, 200), np.uint8))}, 415, "200x100 is more than"),
        ({"content": b"P4 200 100\n" + bytes(2500)}, 415, "200x100 is more than"),
    ],
)
async def test_bad_requests_are_refused_and_leave_nothing(
    model, monkeypatch, request_, status, cause
):
    monkeypatch.setattr(uploads, "MAX_PIXELS", 10_000)
    client = connect(model, max_body_mb=0.005, max_images=2, max_pending=1)
    response = await client.post("/predict", **{"params": {"stream": "a"}} | request_)
    assert (response.status_code, cause in response.json()["detail"]) == (status, True)
    assert (await client.get("/streams")).json() == []
    assert (await client.post("/predict", content=PICTURE)).status_code == 200


async def test_an_endless_or_stalled_body_is_cut_off(model, monkeypatch):
    client = connect(model, max_body_mb=0.005)
    assert (await client.post("/predict", content=chunks(10**9))).status_code == 413
    monkeypatch.setattr(uploads, "UPLOAD_SECONDS", 0.01)
    assert (await client.post("/predict", content=chunks(2, pause=60))).status_code == 408


async def test_a_busy_model_delays_neither_health_nor_refusals(model, monkeypatch):
    entered, release, predict = threading.Event(), threading.Event(), Streams.predict_together

    def held(*arguments):
        entered.set()
        release.wait(60)
        return predict(*arguments)

    monkeypatch.setattr(Streams, "predict_together", held)
    client = connect(model, max_pending=2)
    first = asyncio.create_task(client.post("/predict", content=PICTURE))
    await asyncio.to_thread(entered.wait, 60)
    assert (await client.post("/predict", content=b"text")).status_code == 415
    others = [asyncio.create_task(client.post("/predict", content=PICTURE)) for _ in range(2)]
    refused = await next(asyncio.as_completed(others))
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert (await client.get("/health")).json() == {"status": "ok"}
    release.set()
    assert sorted(r.status_code for r in await asyncio.gather(first, *others)) == [200, 200, 503]


async def test_the_token_guards_everything_about_the_model(model):
    client = connect(model, token="s3cret")
    guarded = ["GET /model", "GET /streams", "GET /streams/a", "DELETE /streams/a", "POST /predict"]
    guarded += ["GET /metrics", "POST /thumbnail"]
    for route in guarded:
        for header in (b"", b"Bearer s3cre", "Bearer é".encode()):
            response = await client.request(*route.split(), headers={b"authorization": header})
            assert response.status_code == 401
    for path in ("/", "/page.css", "/page.js", "/health", "/openapi.json"):
        response = await client.get(path)
        assert response.status_code == 200 and NAMES[1] not in response.text
    info = (await client.get("/model", headers={"authorization": "Bearer s3cret"})).json()
    assert (info["classes"], info["adapter"], info["temperature"]) == (list(NAMES), "ttbn", 0.2)


async def test_the_page_and_the_openapi_document(model):
    client = connect(model)
    page, script = [(await client.get(path)).text for path in ("/", "/page.js")]
    assert "Drop pictures" in page and "HTML" not in script  # no innerHTML and its kin
    predict = (await client.get("/openapi.json")).json()["paths"]["/predict"]["post"]
    assert set(predict["requestBody"]["content"]) == {"multipart/form-data", "image/*"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--adapt", "ttnb"], "Did you mean 'ttbn'"),
        (["--adapt", "none", "--set", "momentum=1"], "Unknown setting"),
        (["--set", "momentum=1"], "name the adapter"),
        (["--adapt", "auto"], "--shares"),
        (["--site", "sorce"], "Did you mean 'source'"),
        (["--token", ""], "must be printable"),
        (["--max-body-mb", "0"], "max_body_mb"),
    ],
)
def test_mistakes_stop_the_server_from_starting(command, stripes_run, flags, cause):
    code, _, messages = command("serve", stripes_run, "--port", 0, *flags)
    assert code == 2 and cause in messages


def test_a_port_in_use_is_named(command, stripes_run):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        code, _, messages = command("serve", stripes_run, "--port", port)
    assert code == 2 and f"Cannot listen on 127.0.0.1:{port}" in messages
