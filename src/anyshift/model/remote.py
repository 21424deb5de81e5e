"""A saved model on the Hugging Face Hub, which is named `hf://OWNER/NAME[@REVISION]`."""

import re
from os import PathLike
from pathlib import Path

from anyshift.core.errors import UserError
from anyshift.core.hub_errors import hub_failure_reason
from anyshift.model.storage import CARD, MODEL_FILES

_ADDRESS = re.compile(r"hf:/(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")  # a Path has one slash left


def model_folder(run: str | PathLike[str]) -> Path:
    """Return the folder that `run` names. A model on the Hub is downloaded into its cache."""
    path = Path(run).expanduser()
    if path.parts[:1] != ("hf:",):
        return path
    from huggingface_hub import snapshot_download

    name = path.as_posix().replace("hf:/", "hf://", 1)
    if not (address := _ADDRESS.fullmatch(path.as_posix())):
        raise UserError(f"{name}: write a model on the Hub as hf://OWNER/NAME[@REVISION].")

    def download(*files: str) -> Path:
        try:
            return Path(snapshot_download(address[1], revision=address[2], allow_patterns=[*files]))
        except Exception as error:  # the Hub's client raises its own errors and its transport's
            cause = hub_failure_reason(error)
            raise UserError(f"{name}: cannot get it from the Hugging Face Hub: {cause}.") from error

    if not (download(CARD) / CARD).is_file():  # before another library's gigabytes
        raise UserError(
            f"{name}: not an anyshift model, as it has no {CARD}. Use another library's model as "
            "a --backbone, or through anyshift.wrap."
        )
    return download(*MODEL_FILES)
