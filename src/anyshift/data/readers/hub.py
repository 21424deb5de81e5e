"""Data sets on the Hugging Face Hub, by name."""

import logging
import re
from pathlib import Path

from anyshift.core.errors import UserError

log = logging.getLogger(__name__)

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"
# Path("hf://a/b") has one slash left.
_ADDRESS = re.compile(rf"hf://?(?:datasets/)?({_REPOSITORY})(?:@([^/]+))?(?:/(.*))?")
_CONVERTED = "refs/convert/parquet"  # where the Hub keeps Parquet copies of other formats


def is_hub_name(text: str) -> bool:
    """`hf://…`, or `owner/name` unless that looks like a mistyped local path."""
    if text.startswith("hf:/"):
        return True
    return bool(re.fullmatch(r"\w[\w-]*/\w[\w-]*", text)) and not Path(text).parent.exists()


def download(text: str) -> Path:
    """Fetch the Parquet files into the Hub's own cache, and return their folder or file."""
    from huggingface_hub import snapshot_download

    explicit = text.startswith("hf:/")
    if not (match := _ADDRESS.fullmatch(text if explicit else f"hf://{text}")):
        raise UserError(f"{text}: write a Hub data set as hf://OWNER/NAME[@REVISION][/FOLDER].")
    repository, revision, inside = match[1], match[2], (match[3] or "").strip("/")
    pattern = inside if inside.endswith(".parquet") else f"{inside}/*.parquet".lstrip("/")
    log.info(f"Looking for the data set {repository} on the Hugging Face Hub")
    cause = "it has no Parquet files"
    for attempt in [revision] if revision else [None, _CONVERTED]:
        try:
            folder = snapshot_download(
                repository, repo_type="dataset", revision=attempt, allow_patterns=[pattern]
            )
        except Exception as error:  # the Hub's client raises its own errors and its transport's
            if attempt != _CONVERTED:
                cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
            break
        path = Path(folder) / inside
        if path.is_file() or any(path.rglob("*.parquet")):
            return path
    local = "" if explicit else "no such file or folder, and "
    raise UserError(f"{text}: {local}cannot get it from the Hugging Face Hub ({cause}).")
