"""What the server accepts and answers. The descriptions appear in its OpenAPI document."""

from pydantic import BaseModel, Field

from anyshift.core.errors import AnyshiftError
from anyshift.core.settings import Settings
from anyshift.data import Decoding
from anyshift.heads.neighbours import ShiftLevel
from anyshift.heads.rule import Rule

STREAM_NAME = r"\w[\w.:-]{0,63}"


class Limits(Settings):
    max_body_mb: float = Field(32, gt=0, allow_inf_nan=False, description="of one request")
    max_images: int = Field(128, ge=1, description="in one request")
    max_pending: int = Field(64, ge=1, description="requests that are waiting or being answered")
    max_streams: int = Field(64, ge=1, description="that exist at once")
    max_stream_mb: float = Field(64, gt=0, allow_inf_nan=False, description="of a stream's state")
    max_collect_mb: float = Field(500, gt=0, allow_inf_nan=False, description="of collected images")


class Refusal(AnyshiftError):
    """A request that gets this HTTP status, and the message as its `detail`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Problem(BaseModel):
    detail: str


class Drift(BaseModel):
    window: int = Field(description="The number of recent images behind these figures.")
    confidence: float = Field(description="The unadapted model's mean confidence.")
    score: float | None = Field(
        None, description="0: like the source. 1: each image is further out than any source image."
    )
    level: ShiftLevel | None = Field(None, description="The score in a word, allowing for chance.")
    distance: float | None = Field(
        None,
        description="The median of the images' cosine distances to the nearest source image, over "
        "the source's own median.",
    )
    note: str | None = Field(None, description="Why there is no score.")


class StreamStatus(BaseModel):
    name: str
    site: str
    images: int = Field(description="Seen since the stream began or was reset.")
    bytes: int = Field(description="The size of what it has learnt.")
    decision: str = Field(description="What the adapter has decided and why, if it decides.")
    drift: Drift


class Answer(BaseModel):
    name: str | None = Field(description="The uploaded file's name.")
    label: str | None = None
    confidence: float | None = None
    probabilities: dict[str, float] | None = None
    error: str | None = Field(None, description="Why this file could not be read.")
    novelty: float | None = Field(
        None, description="From 0 to 1: how unlike every image that the model remembers this is."
    )
    abstained: bool = Field(False, description="Whether the label is withheld for a person.")
    guess: str | None = Field(None, description="The class that was withheld.")
    x: int | None = Field(
        None, description="With a patch head, the strongest evidence, in pixels from the left."
    )
    y: int | None = Field(None, description="The same place, in pixels from the top.")


class Answers(BaseModel):
    predictions: list[Answer] = Field(description="One for each file, in the order sent.")
    adapter: str = Field(description="The one that answered: `none` without a stream.")
    stream: StreamStatus | None
    site: str = Field(description="The site that answered.")
    model: str = Field(description="That site's fingerprint.")


class ModelInfo(BaseModel):
    fingerprint: str = Field(description="A hash of the site's weights and settings.")
    site: str = Field(description="The site that is described here.")
    sites: list[str] = Field(description="Those that `?site=` can name.")
    classes: list[str]
    backbone: str
    architecture: str
    decoding: Decoding
    temperature: float
    adapter: str = Field(description="The one that streams use.")
    rule: Rule | None = Field(description="When the server abstains, and any guarantee.")
    limits: Limits
    anyshift: str = Field(description="The server's version.")
