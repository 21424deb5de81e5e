"""Recognising another library's model, to say what to do with it."""

from pathlib import Path

from anyshift.core.errors import UserError

_TORCH_FILE = (
    "a file of weights, which does not say what network they belong to. In Python, load them into "
    'your network, and run anyshift.wrap(network, classes, out="RUN"). For a timm or transformers '
    "model, give its whole folder to `anyshift wrap`."
)
_OTHER_FRAMEWORK = (
    "a model of another framework, which anyshift cannot run. Only torch's are taken."
)
_FILES = {
    ".onnx": "an ONNX file, which anyshift writes but does not run. If `anyshift export` wrote it, "
    "name the model's folder. Otherwise give the torch model that it came from to `anyshift wrap`, "
    "or to anyshift.wrap in Python.",
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin", ".safetensors"), _TORCH_FILE),
    **dict.fromkeys((".h5", ".keras", ".tflite", ".pb"), _OTHER_FRAMEWORK),
}


def is_checkpoint(folder: Path) -> bool:
    """Return whether a folder is laid out as timm and `transformers` save a model."""
    weights = (path for path in folder.glob("*model*") if path.suffix in (".safetensors", ".bin"))
    own = (folder / "model.json").exists()
    return not own and (folder / "config.json").is_file() and any(weights)


def refuse_foreign(path: Path) -> None:
    """Raise a `UserError` with the next step, if `path` is a model that anyshift did not save."""
    if is_checkpoint(path):
        raise UserError(
            f"{path}: a timm or transformers model. Make an anyshift model of it first: "
            f'anyshift wrap "{path}" --out RUN'
        )
    if path.is_file() and (path.parent / "model.json").is_file() and path.stem == "model":
        raise UserError(f"{path}: a file. Name the model's folder, {path.parent}.")
    for file in sorted(path.iterdir()) if path.is_dir() else [path]:
        if file.is_file() and file.suffix.lower() in _FILES:
            raise UserError(f"{file}: {_FILES[file.suffix.lower()]}")


def protect_checkpoint(folder: Path) -> None:
    """Refuse to write into another library's model, whose weights have the same file name."""
    if is_checkpoint(folder):
        raise UserError(
            f"{folder} holds a timm or transformers model, which would be lost. "
            "Name another folder."
        )
