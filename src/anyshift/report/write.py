"""From a folder to a page."""

import re
from collections.abc import Mapping
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from torch import nn

from anyshift.core.errors import UserError
from anyshift.core.files import write_text
from anyshift.core.outputs import check_output, ends_with_mark
from anyshift.core.progress import duration
from anyshift.core.style import style_sheet
from anyshift.data.class_map import ClassMap, read_class_map
from anyshift.encoders.embed import BATCH_SIZE
from anyshift.model.foreign import refuse_foreign
from anyshift.model.model import Model, Run
from anyshift.model.remote import model_folder
from anyshift.model.shares import Shares
from anyshift.report.answered import Scoring
from anyshift.report.run import is_run, open_run, run_page
from anyshift.report.study import study_page
from anyshift.studies.results import is_study_folder


def write_report(
    source: Run,
    out: str | PathLike[str],
    *targets: Any,
    site: str | None = None,
    adapt: str | None = None,
    shares: Shares = None,
    adapter_settings: Mapping[str, Any] | None = None,
    batch_size: int = BATCH_SIZE,
    seed: int = 0,
    map: ClassMap = None,
    device: str = "auto",
    backbone: nn.Module | None = None,
    overwrite: bool = False,
) -> Path:
    """Write one self-contained HTML page about a run or a study.

    Parameters
    ----------
    source
        A model, or the folder of a run or of a study.
    out
        The `.html` file to write.
    overwrite
        Whether `out` may replace anything but an earlier report.
    *targets
        Field images on which to judge a run. All, some or none of them may have labels.
    site
        The site that answers. By default, it is the one that was written last.
    adapt
        A test-time adapter, as for `anyshift.predict`.
    adapter_settings
        The adapter's settings.
    batch_size
        How many images the adapter sees at once.
    seed
        The seed of the order in which the adapter sees the images.
    map
        The model's class for each label that is named otherwise, as for `evaluate`.
    device
        `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
    shares
        As for `estimate`.
    backbone
        As for `load`.

    Returns
    -------
    pathlib.Path
        The page.

    Examples
    --------
    >>> anyshift.write_report("model", "report.html", "paintings", "sketches")
    """
    is_own = ends_with_mark(b"<footer>Written by anyshift")
    path = check_output(out, "report.html", is_own, overwrite, suffixes=(".html", ".htm"))
    source = source if isinstance(source, Model) else model_folder(source)
    if isinstance(source, Model) or is_run(Path(source)):
        scoring = Scoring(
            adapt, adapter_settings, batch_size, seed, device, read_class_map(map), shares
        )
        run = open_run(source, site, backbone, needs_model=bool(targets or adapt))
        page = render("run.html", run_page(run, targets, scoring))
    elif is_study_folder(source):
        if targets or adapt or adapter_settings or site or shares:
            raise UserError(
                f"{source} is a study, whose report shows what the study scored. "
                "--data, --site, --adapt, --shares and --set are for a run."
            )
        page = render("study.html", study_page(Path(source)))
    elif Path(source).exists():
        refuse_foreign(Path(source))
        raise UserError(f"{source}: not a folder that `anyshift train` or `anyshift study` wrote.")
    else:
        raise UserError(f"{source}: there is no such folder.")
    write_text(path, page)
    return Path(out).expanduser()


def render(template: str, values: Mapping[str, Any]) -> str:
    environment = Environment(
        loader=PackageLoader("anyshift.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda share: "–" if share is None else f"{share:.1%}",
        "interval": lambda ends: "–" if ends is None else "{:.0%} to {:.0%}".format(*ends),
        "thousands": "{:,}".format,
        "duration": duration,
        # A name may wrap after these marks, and so need not break in the middle of a word.
        "breakable": lambda name: Markup("<wbr>").join(re.split(r"(?<=[_/\\])", name)),
    }
    shared = {"version": version("anyshift"), "style_sheet": Markup(style_sheet())}
    return environment.get_template(template).render(values, **shared)
