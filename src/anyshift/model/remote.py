"""A saved model on the Hugging Face Hub, which is named `hf://OWNER/NAME[@REVISION]`."""

import re
from os import PathLike
from pathlib import Path

from huggingface_hub import hf_hub_download

from anyshift.core.errors import UserError
from anyshift.core.hub_errors import hub_failure_reason, is_missing_file
from anyshift.encoders.backbones import hub
from anyshift.model.storage import CARD, MODEL_FILES

_ADDRESS = re.compile(r"hf:/(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")  # a Path has one slash left


def model_folder(run: str | PathLike[str]) -> Path:
    """Return the folder that `run` names. A model on the Hub is downloaded into its cache."""
    path = Path(run).expanduser()
    if path.parts[:1] != ("hf:",):
        return path
    name = path.as_posix().replace("hf:/", "hf://", 1)
    if not (address := _ADDRESS.fullmatch(path.as_posix())):
        raise UserError(f"{name}: write a model on the Hub as hf://OWNER/NAME[@REVISION].")
    # Unlike a whole snapshot, a single file is asked for again when the Hub is busy.
    try:
        folder = Path(hf_hub_download(address[1], CARD, revision=address[2])).parent
        for file in MODEL_FILES:
            hub.find_optional(f"{address[1]}@{folder.name}", file)
    except Exception as error:  # the Hub's client raises its own errors and its transport's
        if is_missing_file(error):
            raise UserError(
                f"{name}: not an anyshift model, as it has no {CARD}. For a classifier of timm or "
                f"transformers, run: anyshift wrap {name.removeprefix('hf://')} --out RUN"
            ) from error
        cause = hub_failure_reason(error)
        raise UserError(f"{name}: cannot get it from the Hugging Face Hub: {cause}.") from error
    return folder
