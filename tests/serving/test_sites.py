"""One server for all of a model's sites."""

import asyncio
import dataclasses

import httpx
import pytest

from anyshift.encoders import frozen
from anyshift.encoders.int8 import int8_works
from anyshift.model.model import with_site
from anyshift.serving.app import create_app
from anyshift.serving.streams import Streams
from tests.serving.models import NAMES, answers, int8_vit, noise, png, tiny_model, with_more_sites

pytestmark = pytest.mark.anyio

PIXELS = noise(1)
PICTURE = png(PIXELS[0])
SITES = ["source", "north", "süd"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def model():
    """The site `süd` answers, and has classes of its own."""
    model = with_more_sites(tiny_model(), *SITES[1:])
    return with_site(model, dataclasses.replace(model.active_site, classes=("a", "b", "c")))


def connect(model, adapt=None):
    app = create_app(Streams(model, adapt, device="cpu"))
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")


async def test_requests_that_arrive_together_get_their_own_sites_answers(model):
    client, queries = connect(model), [{}, *({"site": site} for site in SITES)] * 2
    sent = (client.post("/predict", params=query, content=PICTURE) for query in queries)
    for query, response in zip(queries, await asyncio.gather(*sent), strict=True):
        served, body = model.at_site(query.get("site")), response.json()
        expected = dict(zip(served.classes, answers(served, PIXELS)[0], strict=True))
        assert body["predictions"][0]["probabilities"] == pytest.approx(expected, abs=1e-5)
        assert (body["site"], body["model"]) == (query.get("site", "süd"), served.fingerprint)


async def test_the_model_route_describes_the_site_that_is_named(model):
    client = connect(model)
    default, north = [(await client.get(f"/model{q}")).json() for q in ("", "?site=north")]
    assert (default["site"], default["sites"], default["classes"]) == ("süd", SITES, list("abc"))
    assert (north["site"], north["sites"], north["classes"]) == ("north", SITES, list(NAMES))
    assert north["fingerprint"] == model.at_site("north").fingerprint != default["fingerprint"]


async def test_the_header_has_the_fingerprint_of_the_site_that_answered(model):
    client, found = connect(model), {}
    for site in SITES:
        response = await client.post("/predict", params={"site": site}, content=PICTURE)
        found[response.headers["x-anyshift-model"]] = site
    assert found == {model.at_site(site).fingerprint: site for site in SITES}
    assert (await client.get("/health")).headers["x-anyshift-model"] == model.fingerprint


@pytest.mark.parametrize(
    "route", ["POST /predict", "GET /model", "GET /streams", "GET /streams/a", "DELETE /streams/a"]
)
async def test_an_unknown_site_is_refused_with_the_nearest_name(model, route):
    client = connect(model)
    await client.post("/predict?stream=a", content=PICTURE)
    response = await client.request(*route.split(), params={"site": "nort"}, content=PICTURE)
    assert response.status_code == 404 and "Did you mean 'north'" in response.json()["detail"]
    assert (await client.get("/streams/a")).json()["images"] == 1


async def test_one_name_at_two_sites_is_two_streams(model):
    client = connect(model, "ttbn")

    async def send(site, to=client):
        response = await to.post(f"/predict?stream=gate&site={site}", content=PICTURE)
        return response.json()

    async def listed(query=""):
        return [(x["site"], x["images"]) for x in (await client.get(f"/streams{query}")).json()]

    for _ in range(2):
        await send("north")
    assert await send("süd") == await send("süd", connect(model, "ttbn"))
    assert await listed() == [("north", 2), ("süd", 1)]
    assert await listed("?site=north") == [("north", 2)] and await listed("?site=source") == []
    assert (await client.get("/streams/gate?site=north")).json()["images"] == 2
    assert (await client.get("/streams/gate")).json()["images"] == 1
    assert (await client.get("/streams/gate?site=source")).status_code == 404
    metrics = (await client.get("/metrics")).text
    assert 'images{stream="north/gate"} 2' in metrics and 'images{stream="gate"} 1' in metrics
    await client.delete("/streams/gate?site=north")
    assert await listed() == [("süd", 1)]


@pytest.mark.skipif(not int8_works(), reason="needs oneDNN's 8-bit products")
@pytest.mark.parametrize("adapt", [None, "t3a"])
def test_all_sites_share_one_int8_copy_of_the_encoders(monkeypatch, adapt):
    quantised, quantise = [], frozen.quantise
    monkeypatch.setattr(frozen, "quantise", lambda x: quantised.append(x) or quantise(x))
    model = with_more_sites(tiny_model("probe", int8_vit), *SITES[1:])
    streams = Streams(model, adapt, device="cpu")
    for site in SITES:
        streams.predict_together([PIXELS], site)
        streams.predict(PIXELS, "gate", site)
    assert quantised == [model.network.backbone]
