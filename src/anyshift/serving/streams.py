"""A model's sites as they are served, and the named streams of images that each site has."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from anyshift.core.errors import suggest
from anyshift.data import load_images
from anyshift.encoders.embed import BATCH_SIZE, even_batches
from anyshift.model.model import Model, limited
from anyshift.model.predictor import NO_ADAPTER, AdapterSettings, Predictor, open_predictor
from anyshift.model.shares import Shares
from anyshift.model.site import Answers
from anyshift.serving.drift import DriftMonitor
from anyshift.serving.schema import Limits, Refusal, StreamStatus
from anyshift.serving.state import Key, Stream, StreamStore

WINDOW = 256  # the recent images that drift is measured on
IDLE_SECONDS = 3600  # after which a stream may be dropped to make room for a new one


class ServedSite:
    """One site, ready to answer. All sites share one copy of the encoders' weights."""

    def __init__(
        self,
        model: Model,
        adapt: str | None,
        shares: Shares,
        settings: AdapterSettings,
        device: str,
    ) -> None:
        # Cached, a server's images would fill the disk.
        self.predictor = open_predictor(model, adapt, shares, settings, device, cache=False)
        self.model, self.name = self.predictor.model, model.site
        self.monitor = DriftMonitor(model.active_site)

    @cached_property
    def _plain(self) -> Predictor:
        if self.predictor.adapter.name == NO_ADAPTER:
            return self.predictor
        return Predictor(self.model, device=self.predictor.device, cache=False)

    def answer(self, pixels: np.ndarray, *, adapt: bool) -> Answers:
        """Answer uint8 images or, with a patch head, an array of the files that hold them."""
        predictor, batches = self.predictor, (pixels[rows] for rows in even_batches(len(pixels)))
        if self.model.decoding.tile:
            images = load_images(list(pixels), self.model.decoding, strict=True)
            answering = predictor if adapt else self._plain
            return Answers.joined(
                [answering.answer_rows(images, x) for x in even_batches(len(images))]
            )
        if adapt:
            return Answers.joined([predictor.step(x, features=True) for x in batches])
        features = map(predictor.embedder.of_pixels, batches)
        return Answers.joined([predictor.site.answer(z) for z in features])


class Streams:
    """The streams of one model, which take turns at their sites' predictors.

    One thread at a time may predict or reset. With a `state` folder the streams are kept across
    restarts. Where a method takes a `site`, None stands for the one that answers by default.
    """

    def __init__(
        self,
        model: Model,
        adapt: str | None = None,
        settings: AdapterSettings = None,
        device: str = "auto",
        limits: Limits = Limits(),  # noqa: B008
        state: Path | None = None,
        *,
        shares: Shares = None,
        min_confidence: float | None = None,
        max_novelty: float | None = None,
    ) -> None:
        self.model, self.limits, self.adapter = model, limits, adapt or NO_ADAPTER
        self.fingerprints = {name: model.at_site(name).fingerprint for name in model.sites}
        self.sites = {
            name: ServedSite(
                limited(model.at_site(name), min_confidence, max_novelty),
                *(adapt, shares, settings, device),
            )
            for name in model.sites
        }
        owners = {name: self._owner(name) for name in self.sites}
        self._store = None if state is None else StreamStore(state, owners)
        self._streams = self._store.read() if self._store else {}

    def close(self) -> None:
        if self._store:
            self._store.close()

    def site(self, name: str | None = None) -> ServedSite:
        if (site := self.sites.get(self.model.site if name is None else name)) is None:
            hint = suggest(str(name), self.sites)
            raise Refusal(404, f"The model has no site '{str(name)[:64]}'. {hint}")
        return site

    @property
    def batch_size(self) -> int:
        """How many images of several requests are worth answering together."""
        on_cpu = self.site().predictor.device.type == "cpu"
        # On a CPU, one image already fills a transformer's matrix products.
        return 1 if on_cpu and self.model.network.backbone.spec.layout == "tokens" else BATCH_SIZE

    def predict_together(
        self, requests: Sequence[np.ndarray], site: str | None = None
    ) -> list[Answers]:
        """Answer several requests' images in shared batches, without adapting."""
        whole = self.site(site).answer(np.concatenate(requests), adapt=False)
        ends = np.cumsum([0, *map(len, requests)])
        return [whole.rows(slice(*span)) for span in pairwise(ends)]

    def predict(self, pixels: np.ndarray, name: str, site: str | None = None) -> Answers:
        """Answer the next images of a stream. A request that fails changes no stream."""
        served = self.site(site)
        key, predictor = (served.name, name), served.predictor
        dropped = None if key in self._streams else self._room()
        before = self._streams.get(key, Stream())
        if adapts := self.adapter != NO_ADAPTER:
            predictor.resume(before.state)
        answers = served.answer(pixels, adapt=adapts).require_finite()
        after = Stream(
            predictor.learnt() if adapts else {},
            np.concatenate([before.readings, served.monitor.read(answers)])[-WINDOW:],
            before.images + len(pixels),
            predictor.adapter.decision(),
            time.time(),
        )
        if after.bytes > self.limits.max_stream_mb * 1e6:
            raise Refusal(
                409,
                f"The stream would outgrow its {self.limits.max_stream_mb:g} MB. Reset it, or "
                "start the server with a larger --max-stream-mb.",
            )
        if self._store:  # before the answer, so that no answered image is ever forgotten
            self._store.write(key, after)
        self._streams[key] = after
        if dropped:
            with suppress(Refusal):  # it stays for now, since this request has succeeded
                self.reset(dropped[1], dropped[0])
        return answers

    def reset(self, name: str, site: str | None = None) -> None:
        key = self.site(site).name, name
        if self._store:
            self._store.delete(key)
        self._streams.pop(key, None)

    def status(self, name: str, site: str | None = None) -> StreamStatus:
        if (stream := self._streams.get(key := (self.site(site).name, name))) is None:
            raise Refusal(
                404, f"There is no stream '{name}'. A stream begins with its first image."
            )
        return self._describe(key, stream)

    def statuses(self) -> list[StreamStatus]:
        return [self._describe(*entry) for entry in sorted(self._streams.copy().items())]

    def _owner(self, site: str) -> list[Any]:
        """Return all that a site's stored streams depend on."""
        adapter = self.sites[site].predictor.adapter
        settings = adapter.settings.model_dump(mode="json")
        owner = [self.fingerprints[site], adapter.name, adapter.revision, settings]
        first = next(name for name, x in self.fingerprints.items() if x == self.fingerprints[site])
        return owner if site == first else [*owner, site]  # two sites may answer alike

    def _describe(self, key: Key, stream: Stream) -> StreamStatus:
        return StreamStatus(
            name=key[1],
            site=key[0],
            images=stream.images,
            bytes=stream.bytes,
            decision=stream.decision,
            drift=self.sites[key[0]].monitor.drift(stream.readings),
        )

    def _room(self) -> Key | None:
        """Return the idle stream whose place a new one would take, unless there is room."""
        if len(self._streams) < self.limits.max_streams:
            return None
        oldest = min(self._streams, key=lambda key: self._streams[key].used)
        if time.time() - self._streams[oldest].used < IDLE_SECONDS:
            raise Refusal(
                503,
                f"All {self.limits.max_streams} streams are in use. Free one with DELETE "
                "/streams/NAME, or start the server with a larger --max-streams.",
            )
        return oldest
