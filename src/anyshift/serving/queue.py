"""The queue between HTTP and the model, which keeps the event loop free to refuse quickly."""

import asyncio
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from starlette.requests import Request

from anyshift.model import site as sites
from anyshift.model.results import predictions_of
from anyshift.serving.metrics import Metrics
from anyshift.serving.records import Records
from anyshift.serving.schema import Answer, Answers, Refusal, StreamStatus
from anyshift.serving.streams import Streams
from anyshift.serving.uploads import Upload, decode_thumbnail, decode_uploads, read_uploads

DECODERS = 2
_ANSWERED = ("label", "confidence", "probabilities", "novelty", "abstained", "guess", "x", "y")

Outputs = sites.Answers  # tensors, where `Answers` is a response
Decoded = list[np.ndarray | str]  # each file's pixels, or the reason why it has none


class RequestQueue:
    def __init__(self, streams: Streams, metrics: Metrics, records: Records) -> None:
        self.streams, self.metrics, self.records = streams, metrics, records
        self.pending = 0
        self._decoders = ThreadPoolExecutor(DECODERS, "decode")
        self._model = ThreadPoolExecutor(1, "model")  # one, as streams take turns at the adapter
        self._writer = ThreadPoolExecutor(1, "records")
        # For each site, the requests without a stream.
        self._waiting = {
            name: deque[tuple[np.ndarray, Future[Outputs]]]() for name in streams.sites
        }

    async def predict(self, request: Request, stream: str | None, site: str | None) -> Answers:
        site = self.streams.site(site).name
        with self._place():
            uploads, decoded = await self._read(request)
            names = [upload.name for upload in uploads]
            contents = [upload.content for upload in uploads] if self.records.collection else []
            del uploads  # far larger than their pixels
            pixels = np.stack([item for item in decoded if not isinstance(item, str)])
            if stream is None:
                outputs, status = await asyncio.wrap_future(self._join_batch(pixels, site)), None
            else:
                adapted = self._model.submit(self._adapt, pixels, stream, site)
                outputs, status = await asyncio.wrap_future(adapted)
            answers = self._answers(names, decoded, outputs.require_finite(), status, site)
            self.metrics.count(answers.predictions)
            if self.records.predictions or self.records.collection:
                written = self._writer.submit(self.records.add, answers, contents)
                for record in await asyncio.wrap_future(written):
                    self.metrics.unrecorded.labels(record).inc()
            return answers

    async def thumbnail(self, request: Request) -> tuple[np.ndarray, tuple[int, int]]:
        """Return the whole of the request's first picture as a square, and its original size."""
        with self._place():
            first, *_ = await read_uploads(request, self.streams.limits)
            work = self._decoders.submit(decode_thumbnail, first, self.streams.model.decoding)
            return await asyncio.wrap_future(work)

    async def reset(self, stream: str, site: str | None) -> None:
        """Reset a stream after its images that are already waiting, which would bring it back."""
        with self._place():
            await asyncio.wrap_future(self._model.submit(self.streams.reset, stream, site))

    @contextmanager
    def _place(self) -> Iterator[None]:
        if self.pending >= self.streams.limits.max_pending:
            raise Refusal(503, f"The server is busy with {self.pending} requests. Try again.")
        self.pending += 1
        try:
            yield
        finally:
            self.pending -= 1

    async def _read(self, request: Request) -> tuple[list[Upload], Decoded]:
        uploads = await read_uploads(request, self.streams.limits)
        work = self._decoders.submit(decode_uploads, uploads, self.streams.model.decoding)
        decoded = await asyncio.wrap_future(work)
        if all(isinstance(item, str) for item in decoded):
            self.metrics.unreadable.inc(len(decoded))
            others = f" Nor can the other {len(uploads) - 1} be read." if uploads[1:] else ""
            raise Refusal(415, f"{uploads[0].name or 'The body'}: {decoded[0]}.{others}")
        return uploads, decoded

    def _adapt(self, pixels: np.ndarray, stream: str, site: str) -> tuple[Outputs, StreamStatus]:
        return self.streams.predict(pixels, stream, site), self.streams.status(stream, site)

    def _join_batch(self, pixels: np.ndarray, site: str) -> Future[Outputs]:
        """Share a batch with the requests that are waiting anyway. None waits for company."""
        future = Future[Outputs]()
        self._waiting[site].append((pixels, future))
        self._model.submit(self._answer_waiting, site)
        return future

    def _answer_waiting(self, site: str) -> None:
        batch: dict[Future[Outputs], np.ndarray] = {}
        room, waiting = self.streams.batch_size, self._waiting[site]
        while waiting and (not batch or len(waiting[0][0]) <= room):
            pixels, future = waiting.popleft()
            if future.set_running_or_notify_cancel():
                batch[future], room = pixels, room - len(pixels)
        try:
            answered = self.streams.predict_together(list(batch.values()), site) if batch else []
        except Exception as error:
            for future in batch:
                future.set_exception(error)
        else:
            for future, outputs in zip(batch, answered, strict=True):
                future.set_result(outputs)

    def _answers(
        self,
        names: list[str | None],
        decoded: Decoded,
        outputs: Outputs,
        status: StreamStatus | None,
        site: str,
    ) -> Answers:
        streams, paths = self.streams, [""] * len(outputs.logits)
        rows = predictions_of(outputs, paths, streams.model.sites[site].classes, details=True)

        def answer(name: str | None, item: np.ndarray | str) -> Answer:
            if isinstance(item, str):
                return Answer(name=name, error=item)
            row = next(rows)
            return Answer(name=name, **{key: getattr(row, key) for key in _ANSWERED})

        return Answers(
            predictions=list(map(answer, names, decoded)),
            adapter="none" if status is None else streams.adapter,
            stream=status,
            site=site,
            model=streams.fingerprints[site],
        )
