"""Reading a request's body and decoding its files, within limits of size and time."""

import asyncio
import re
from dataclasses import dataclass
from email.parser import HeaderParser

import numpy as np
from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from anyshift.data import Decoding, UnreadableImage, decode
from anyshift.data.decoding import Decoded, decode_with_size
from anyshift.serving.schema import Limits, Refusal

UPLOAD_SECONDS = 60  # a stalled client must not keep its place for ever
MAX_PIXELS = 64_000_000  # a few kilobytes of most formats can decode to gigabytes
THUMBNAIL_SIDE = 768
_MAX_TEXT_FIELDS = 1000
_PART_HEADER = re.compile(rb"\ncontent-disposition: *form-data", re.IGNORECASE)
_UNNAMED_FILE = 'form-data; name=""; filename=""; '
_HOW = "Send a picture as the body, or several as multipart files: curl -F images=@cat.jpg"


@dataclass(frozen=True)
class Upload:
    name: str | None
    content: bytes


async def read_uploads(request: Request, limits: Limits) -> list[Upload]:
    """Return the files of a multipart form, whatever their fields are called, or else the body."""
    request = _capped(request, limits.max_body_mb)
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            body = await request.body()
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The body did not arrive within {UPLOAD_SECONDS} s.") from None
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        uploads = await _files(request, body, limits.max_images)
    else:
        uploads = [Upload(None, body)] if body else []
    if not uploads:
        raise Refusal(400, f"The request holds no file. {_HOW}")
    return uploads


def _capped(request: Request, megabytes: float) -> Request:
    """Wrap `request` so that it is refused once its body is announced or found to be too large."""
    received = 0

    def check(size: int) -> None:
        if size > megabytes * 1e6:
            raise Refusal(413, f"The body is larger than the limit of {megabytes:g} MB.")

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        check(received := received + len(message.get("body", b"")))
        return message

    check(int(request.headers.get("content-length", 0)))
    return Request(request.scope, receive)


class _FormParser(MultiPartParser):
    """Starlette's parser, which here notes the closing boundary and keeps every part as bytes."""

    spool_max_size = 0  # files stay in memory, where the body already is
    ended = False

    def on_header_value(self, data: bytes, start: int, end: int) -> None:
        # Starlette decodes a part without a file name as text, which would garble a picture.
        # The body has been read and comes in one piece, so this is the header's whole value.
        value = data[start:end]
        if value.lower().startswith(b"form-data"):
            value = _UNNAMED_FILE.encode() + value
        super().on_header_value(value, 0, len(value))

    def on_end(self) -> None:
        self.ended = True


async def _files(request: Request, body: bytes, most: int) -> list[Upload]:
    """Return the parts that have a file name or hold a picture. Text fields are ignored."""
    announced, most_parts = len(_PART_HEADER.findall(body)), most + _MAX_TEXT_FIELDS
    if announced > most_parts:
        raise Refusal(413, f"The form has more than the limit of {most_parts} parts.")
    parser = _FormParser(request.headers, request.stream(), max_files=most_parts)
    try:
        form = await parser.parse()
    except (MultiPartException, FormParserError) as error:
        raise _damaged(str(error).rstrip(".")) from None
    files = []
    for _, part in form.multi_items():
        if not isinstance(part, UploadFile):
            raise _damaged("a part is neither form data nor a file")
        name, content = _file_name(part), await part.read()
        await part.close()
        if name is not None or b"\0" in content or "image/" in (part.content_type or ""):
            files.append(Upload(name, content))
    if not parser.ended:
        raise _damaged("it ends before its closing boundary")
    if announced > len(form.multi_items()):  # one file has run into the next
        raise _damaged("the boundary before one of its parts is wrong")
    if len(files) > most:
        raise Refusal(413, f"{len(files)} files are more than the limit of {most} a request.")
    return files


def _file_name(part: UploadFile) -> str | None:
    # Starlette ignores the form filename*=UTF-8''name, which some clients send alone.
    sent = part.headers["content-disposition"].removeprefix(_UNNAMED_FILE)
    return part.filename or HeaderParser().parsestr(f"Content-Disposition: {sent}").get_filename()


def _damaged(cause: str) -> Refusal:
    return Refusal(400, f"The multipart form is damaged: {cause}. Send it again.")


def decode_thumbnail(upload: Upload, decoding: Decoding) -> Decoded:
    """Decode the whole of a picture for the page, in the colours that the model sees."""
    whole = Decoding(size=THUMBNAIL_SIDE, deep_pixels=decoding.deep_pixels, bands=decoding.bands)
    try:
        return decode_with_size(upload.content, whole, MAX_PIXELS)
    except UnreadableImage as error:
        raise Refusal(415, f"The body: {error.cause}.") from None


def decode_uploads(uploads: list[Upload], decoding: Decoding) -> list[np.ndarray | str]:
    """Return each file's pixels, or the reason why it has none."""
    return [_decode(upload.content, decoding) for upload in uploads]


def _decode(content: bytes, decoding: Decoding) -> np.ndarray | str:
    try:
        pixels = decode(content, decoding, MAX_PIXELS)
        # Tiles are cut when their turn comes, since they take far more memory than their file.
        return np.array(content, object) if decoding.tile else pixels
    except UnreadableImage as error:
        return error.cause
