"""Named streams, each adapting on its own, over one copy of the weights."""

import time
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anyshift.encoders.embed import BATCH_SIZE, even_batches
from anyshift.heads.rule import Rule
from anyshift.model.model import Model
from anyshift.model.predictor import Outputs, Predictor
from anyshift.serving.drift import DriftMonitor
from anyshift.serving.schema import Limits, Refusal, StreamStatus
from anyshift.serving.state import Stream, StreamStore

WINDOW = 256  # the recent images that drift is measured on
IDLE_SECONDS = 3600  # after which a stream may be dropped to make room for a new one


class Streams:
    """The streams of one model, which take turns at its predictor.

    One thread at a time may predict or reset. `rule` replaces the model's own, and with a `state`
    folder the streams are kept across restarts.
    """

    def __init__(
        self,
        model: Model,
        adapt: str | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "auto",
        limits: Limits = Limits(),  # noqa: B008
        rule: Rule | None = None,
        state: Path | None = None,
    ) -> None:
        self.model, self.limits, self.adapter = model, limits, adapt or model.adapter
        self.rule, self.fingerprint = rule or model.rule, model.fingerprint
        # Cached, a server's images would fill the disk.
        self._predictor = Predictor(
            model.classifier,
            self.adapter,
            settings,
            device,
            temperature=model.temperature,
            cache=False,
        )
        self._monitor = DriftMonitor(model)
        adapter = self._predictor.adapter
        owner = [
            self.fingerprint,
            adapter.name,
            adapter.revision,
            adapter.settings.model_dump(mode="json"),
        ]
        self._store = None if state is None else StreamStore(state, owner)
        self._streams = self._store.read() if self._store else {}

    def close(self) -> None:
        if self._store:
            self._store.close()

    @property
    def batch_size(self) -> int:
        """How many images of several requests are worth answering together."""
        backbone = self._predictor.classifier.backbone
        # On a CPU, one image already fills a transformer's matrix products.
        return 1 if backbone.mean.is_cpu and backbone.spec.layout == "tokens" else BATCH_SIZE

    def predict_together(self, requests: Sequence[np.ndarray]) -> list[Outputs]:
        """Answer several requests' images in shared batches, without adapting."""
        whole = self._answer(np.concatenate(requests), adapt=False)
        ends = np.cumsum([0, *map(len, requests)])
        return [whole.rows(slice(*span)) for span in pairwise(ends)]

    def predict(self, pixels: np.ndarray, name: str | None = None) -> Outputs:
        """Answer images. Without a stream nothing adapts, and a failure changes none."""
        predictor = self._predictor
        if name is None:
            return self.predict_together([pixels])[0]
        before = self._streams.get(name) or self._new_stream()
        predictor.resume(before.state)
        answers = self._answer(pixels, adapt=True)
        answers.require_finite()
        unadapted = predictor.classify(answers.features)  # type: ignore[arg-type]
        after = Stream(
            predictor.learnt(),
            np.concatenate([before.readings, self._monitor.read(unadapted)])[-WINDOW:],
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
            self._store.write(name, after)
        self._streams[name] = after
        return answers

    def reset(self, name: str) -> None:
        if self._store:
            self._store.delete(name)
        self._streams.pop(name, None)

    def status(self, name: str) -> StreamStatus:
        if (stream := self._streams.get(name)) is None:
            raise Refusal(
                404, f"There is no stream '{name}'. A stream begins with its first image."
            )
        return self._describe(name, stream)

    def statuses(self) -> list[StreamStatus]:
        return [self._describe(*entry) for entry in sorted(self._streams.copy().items())]

    def _answer(self, pixels: np.ndarray, adapt: bool) -> Outputs:
        predictor, novelty = self._predictor, self._predictor.novelty
        batches = (predictor.classifier.prepare(pixels[rows]) for rows in even_batches(len(pixels)))
        parts = [predictor.step(x, adapt=adapt, features=True) for x in batches]
        logits = torch.cat([part.logits for part in parts])
        features = torch.cat([part.features for part in parts])  # type: ignore[misc]
        scores = novelty(features) if novelty else None
        return Outputs(logits, self.model.temperature, features, scores)

    def _describe(self, name: str, stream: Stream) -> StreamStatus:
        return StreamStatus(
            name=name,
            images=stream.images,
            bytes=stream.bytes,
            decision=stream.decision,
            drift=self._monitor.drift(stream.readings),
        )

    def _new_stream(self) -> Stream:
        if len(self._streams) >= self.limits.max_streams:
            oldest = min(self._streams, key=lambda name: self._streams[name].used)
            if time.time() - self._streams[oldest].used < IDLE_SECONDS:
                raise Refusal(
                    503,
                    f"All {self.limits.max_streams} streams are in use. Free one with DELETE "
                    "/streams/NAME, or start the server with a larger --max-streams.",
                )
            self.reset(oldest)
        return Stream()
