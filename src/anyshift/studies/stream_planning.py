"""What a study with `streams` runs on one benchmark."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from anyshift.adapters import ADAPTERS, Adapter
from anyshift.studies.feeding import StreamTest
from anyshift.studies.images import Images
from anyshift.studies.protocols import Keys, Protocol
from anyshift.studies.results import VALIDATION, Streams
from anyshift.studies.spec import StudySpec
from anyshift.studies.streams import POOL, stream_passes


@dataclass(frozen=True)
class PlannedStreams:
    stored: Streams
    images: dict[str, dict[str, Images]]  # task → key → images
    adapters: Mapping[str, Protocol]

    def tests(
        self, task: str, adapters: Iterable[str], streams: Iterable[str]
    ) -> Iterator[StreamTest]:
        """With repeats. Stream by stream, so that a study that is cut short has whole lines."""
        plan = self.stored
        for adapter, stream, seed in product(adapters, streams, plan.seeds):
            for fed in stream_passes(plan, task, adapter, stream, seed):
                images = tuple(self.images[task][key] for key in fed.images)
                protocol = self.adapters[adapter].values
                yield StreamTest(adapter, plan.adapters[adapter], protocol, fed, images)


def plan_streams(
    spec: StudySpec,
    targets: Mapping[str, list[str]],
    images: Callable[[str, str], Images],
    limit: int | None,
    adapters: Mapping[str, Protocol],
    keys: Keys,
) -> PlannedStreams:
    known: dict[str, dict[str, Images]] = {task: {} for task in targets}

    def key(task: str, part: str, most: int | None) -> str:
        limited = replace(images(task, part), limit=most)
        known[task][limited.key] = limited
        return limited.key

    pool = limit and POOL * limit
    stored = Streams(
        names=list(dict.fromkeys(spec.streams)),
        seeds=list(dict.fromkeys(spec.stream_seeds)),
        batch_size=spec.test_batch_size,
        limit=limit,
        adapters={name: keys.key(protocol) for name, protocol in adapters.items()},
        surveyors=[name for name in adapters if ADAPTERS[name].survey is not Adapter.survey],
        images={t: {n: key(t, n, limit) for n in (VALIDATION, *ns)} for t, ns in targets.items()},
        pools={t: {n: key(t, n, pool) for n in ns} for t, ns in targets.items()},
    )
    return PlannedStreams(stored, known, adapters)
