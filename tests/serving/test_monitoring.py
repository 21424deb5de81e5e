"""Metrics, the log, the collected images, and shared batches."""

import asyncio
import io
import json
import os
import threading
from collections import Counter

import httpx
import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

import anyshift
from anyshift.serving import records
from anyshift.serving.app import create_app
from anyshift.serving.queue import RequestQueue
from anyshift.serving.records import Collection, PredictionLog, Records
from anyshift.serving.state import StreamStore
from anyshift.serving.streams import Streams
from tests.serving.models import NAMES, answers, noise, png, tiny_model

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def connect(streams, **options):
    transport = httpx.ASGITransport(create_app(streams, **options), raise_app_exceptions=False)
    return httpx.AsyncClient(transport=transport, base_url="http://test")


def form(pixels):
    return [("images", (f"{row}.png", png(one))) for row, one in enumerate(pixels)]


async def scrape(client):
    families = text_string_to_metric_families((await client.get("/metrics")).text)
    return {
        (x.name.removeprefix("anyshift_"), *(x.labels[key] for key in sorted(x.labels))): x.value
        for family in families
        for x in family.samples
    }


async def test_the_counters_equal_the_clients_own():
    model = tiny_model(temperature=0.2)
    limit = float(np.median(answers(model, noise(24)).max(1)))
    client = connect(Streams(model, min_confidence=limit))
    sent = [client.post(f"/predict{q}", files=form(noise(24))) for q in ("", "", "?stream=a")]
    sent += [client.post("/predict", content=b"text"), client.get("/nowhere/1")]
    responses = await asyncio.gather(*sent)
    labels = Counter(x["label"] for r in responses[:3] for x in r.json()["predictions"])
    found = await scrape(client)
    assert [found["answers_total", name] for name in NAMES] == [labels[name] for name in NAMES]
    assert 0 < found["abstentions_total",] == labels[None] < 72
    assert found["unreadable_files_total",] == 1
    requests = {key[1:]: value for key, value in found.items() if key[0] == "requests_total"}
    assert requests == {("/predict", "200"): 3, ("/predict", "415"): 1, ("other", "404"): 1}
    assert found["request_seconds_count", "/predict"] == 4
    assert found["stream_drift", "a"] == responses[2].json()["stream"]["drift"]["score"]
    await client.delete("/streams/a")
    assert ("stream_drift", "a") not in await scrape(client)


async def test_every_response_names_the_model(monkeypatch):
    model = tiny_model()
    client = connect(Streams(model, min_confidence=1), token="secret")
    responses = [await client.get(path) for path in ("/", "/health", "/metrics", "/nowhere")]
    client.headers["authorization"] = "Bearer secret"
    responses.append(await client.post("/predict", content=png(noise(1)[0])))
    assert responses[-1].json()["model"] == (await client.get("/model")).json()["fingerprint"]
    monkeypatch.setattr(Streams, "predict_together", lambda *_: 1 / 0)
    responses.append(await client.post("/predict", content=png(noise(1)[0])))
    assert [response.status_code for response in responses] == [200, 200, 401, 404, 200, 500]
    assert {response.headers["x-anyshift-model"] for response in responses} == {model.fingerprint}


async def test_waiting_requests_share_a_batch_and_keep_their_own_answers(monkeypatch):
    model, sizes, together = tiny_model(temperature=0.2), [], Streams.predict_together
    all_waiting = threading.Event()

    def counted(streams, requests, site):
        sizes.append(sum(map(len, requests)))
        return together(streams, requests, site)

    monkeypatch.setattr(Streams, "predict_together", counted)
    monkeypatch.setattr(Streams, "reset", lambda *_: all_waiting.wait(60))
    submitted, join = [], RequestQueue._join_batch
    monkeypatch.setattr(RequestQueue, "_join_batch", lambda *x: submitted.append(x) or join(*x))
    client = connect(Streams(model))
    held = asyncio.create_task(client.delete("/streams/a"))
    sent = [asyncio.create_task(client.post("/predict", files=form(noise(5, n)))) for n in range(8)]
    while len(submitted) < 8:
        await asyncio.sleep(0.01)
    all_waiting.set()
    for seed, response in enumerate(await asyncio.gather(*sent)):
        found = [list(x["probabilities"].values()) for x in response.json()["predictions"]]
        assert found == pytest.approx(answers(model, noise(5, seed)), abs=1e-5)
    assert sizes == [30, 10] and (await held).status_code == 204


async def test_the_log_has_a_line_for_each_file_and_survives_a_cut_line(tmp_path):
    (path := tmp_path / "answers.jsonl").write_text('{"cut": ')
    client = connect(Streams(tiny_model()), records=Records(PredictionLog(path)))
    files = [*form(noise(2)), ("images", ("é\u2028.txt", b"text"))]
    sent = (await client.post("/predict?stream=a", files=files)).json()
    cut, *lines = path.read_text().splitlines()
    assert cut == '{"cut": '
    for line, answer in zip(map(json.loads, lines), sent["predictions"], strict=True):
        assert line.items() >= (answer | {"model": sent["model"], "stream": "a"}).items()


def test_the_log_is_never_added_to_another_kind_of_file(command, stripes_run):
    code, _, said = command("serve", stripes_run, "--port", 0, "--log", stripes_run / "model.json")
    assert code == 2 and "name a .jsonl file" in said


async def test_label_takes_the_collected_images_as_they_are(tmp_path):
    model, folder = tiny_model(), tmp_path / "review"
    client = connect(Streams(model), records=Records(collection=Collection(folder, 1)))
    strange = []
    for kind, pixels in zip(("TIFF", "JPEG", "PNG"), noise(3, high=40), strict=True):
        Image.fromarray(pixels).save(file := io.BytesIO(), kind)
        strange.append(file.getvalue())
    files = [("images", ("../same", content)) for content in strange * 2] + form(noise(2, seed=99))
    await client.post("/predict", files=files)
    assert {path.read_bytes() for path in folder.iterdir()} == set(strange)
    assert {path.suffix for path in folder.iterdir()} == {".tif", ".jpeg", ".png"}
    assert len(anyshift.label(model, folder, labels=tmp_path / "l.csv", count=3, page=False)) == 3


async def test_a_full_folder_loses_no_file_and_no_answer(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(records, "RECOUNT_SECONDS", 0)
    kept = Records(collection=Collection(tmp_path, 3.5 * records.BLOCK / 1e6))
    client = connect(Streams(tiny_model(), min_confidence=1), records=kept)
    assert (await client.post("/predict", files=form(noise(5)))).status_code == 200
    files = list(tmp_path.iterdir())
    assert len(files) == 3 and caplog.text.count("has reached") == 1
    assert (await scrape(client))["unrecorded_total", "collect"] == 2
    files[0].unlink()
    await client.post("/predict", files=form(noise(2, seed=1)))
    assert len(list(tmp_path.iterdir())) == 3 and all(file.exists() for file in files[1:])


@pytest.mark.skipif(os.name == "nt", reason="Windows has no permission bits")
async def test_only_the_owner_can_read_the_log_the_collection_and_the_state(tmp_path):
    (tmp_path / "kept").mkdir(0o755)
    log, store = tmp_path / "log.jsonl", StreamStore(tmp_path / "state", {"source": 0})
    kept = Records(PredictionLog(log), Collection(tmp_path / "kept", 1))
    log.unlink()  # as rotation does
    client = connect(Streams(tiny_model(), min_confidence=0.999), records=kept)
    await client.post("/predict", files=form(noise(2)))
    store.close()
    paths = [log, *(tmp_path / "kept").iterdir(), *store.folders.values()]
    assert [path.stat().st_mode & 0o077 for path in paths] == [0] * 4
