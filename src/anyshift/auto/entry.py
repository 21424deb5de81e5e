"""`anyshift.train`: the default method, or another one in the training loop."""

import logging
import os
from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from anyshift.auto.planner import train_auto
from anyshift.auto.request import ABOUT_THE_DATA, OWN
from anyshift.core.errors import UserError
from anyshift.core.settings import merge, read_toml
from anyshift.encoders.backbones.hub import is_hub_name
from anyshift.encoders.devices import pick_device
from anyshift.model.model import Model
from anyshift.training.run_folder import RunFolder
from anyshift.training.team import under_torchrun
from anyshift.training.tracking import tracked
from anyshift.training.train import Options
from anyshift.training.train import train as train_method

log = logging.getLogger(__name__)


def train(
    data: Any,
    out: str | PathLike[str],
    *,
    config: str | PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
    overwrite: bool = False,
    strict: bool = False,
    checkpoint_seconds: float = 300,
    tensorboard: bool = False,
    mlflow: bool = False,
    **keywords: Any,
) -> Model:
    """Train a classifier and save it.

    The same call again resumes an unfinished run, and returns a finished one untouched.

    Parameters
    ----------
    data
        Any labelled source, such as a folder of class folders, or a list of sources.
    out
        The folder for the model.
    overwrite
        Whether another run in `out` may be replaced.
    config
        A TOML file of settings.
    settings
        Any of `anyshift list settings`, such as `{"l2gp.alpha": 0.5}`. They are laid over `config`.
    **keywords
        Further settings, such as `size=64`, which are laid over `settings`. `backbone` may be your
        own `nn.Module` that returns features. The default `method` is `auto`, which takes a
        `budget` such as `"10m"`, a `min_speed` in images a second, and unlabelled `field` images to
        adapt to, with their `shares` as for `predict`. For small defects it takes `marks` and
        `tile`, and for good parts alone `max_false_alarms`. If you name no method but say how to
        train, with `epochs` for instance, it is `erm`.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    strict
        Whether an unreadable image is an error.
    checkpoint_seconds
        The longest time between checkpoints.
    tensorboard
        Whether to log each epoch to `out/tensorboard`.
    mlflow
        Whether to log the settings, the metrics and the model to MLflow when training ends.

    Returns
    -------
    Model
        The trained model, as `load(out)` gives it.

    Examples
    --------
    >>> model = anyshift.train("photos", "model")
    >>> model = anyshift.train("photos", "l2gp-model", method="l2gp", size=112)
    """
    given = merge(settings or {}, keywords)
    given = {k: v for k, v in given.items() if v is not None or k not in OWN}
    values = merge({} if config is None else read_toml(Path(config)), given)
    options = Options(pick_device(device), overwrite, checkpoint_seconds, tensorboard)
    if not _is_auto(values):
        how: dict[str, Any] = {"config": config, "settings": given, "strict": strict}
        work = partial(train_method, data, out, **how, **options._asdict())
    elif under_torchrun() or isinstance(values.get("backbone"), nn.Module):
        raise UserError(
            "The default method, auto, runs in one process on its own encoders. With torchrun or "
            "your own module, name a --method, such as erm."
        )
    else:
        if isinstance(values.get("weights"), PathLike):
            values["weights"] = str(values["weights"])
        work = partial(train_auto, data, RunFolder(out), values, options, strict)
    leads = not under_torchrun() or os.environ["RANK"] == "0"
    return tracked(work, RunFolder(out)) if mlflow and leads else work()


def _is_auto(values: dict[str, Any]) -> bool:
    """Return whether the default method trains. Only the method and the settings decide that."""
    own = [key for key in OWN if key in values]
    if "method" in values:
        names = [word.strip().lower() for word in str(values["method"]).split("+")]
        if "auto" in names and len(names) > 1:
            raise UserError("auto chooses its own methods, so it cannot be combined with another.")
        if "min_speed" in own:  # any other method then trains the student
            return True
        if own and names != ["auto"]:
            raise UserError(
                f"--{own[0].replace('_', '-')} is for --method auto, not for {values['method']}."
            )
        return names == ["auto"]
    if own:
        return True
    backbone = values.get("backbone")
    encoder = {"backbone"} if isinstance(backbone, str) and is_hub_name(backbone) else set()
    if said := sorted(values.keys() - {*ABOUT_THE_DATA, *encoder, "precision", "compile"}):
        if "recipe" not in said:
            log.info(
                f"Training plain ERM in place of the default, since you set {', '.join(said)}. "
                "To keep the default, add --method auto."
            )
        return False
    return True
