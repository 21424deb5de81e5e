from pathlib import Path
from typing import Annotated

from typer import Option

from anyshift.cli import options
from anyshift.cli.output import echo, print_json
from anyshift.core.errors import UserError


@options.with_manifest_flags("images")
def calibrate(
    run: options.Run,
    images: options.Images,
    labels: Annotated[
        Path, Option(metavar="FILE.csv", help="A random sample of the images, labelled.")
    ],
    out: options.NewRun,
    site: options.NewSite = None,
    max_error: Annotated[
        float | None,
        Option(metavar="0..1", help="The largest share of wrong answers. [default: 0.05]"),
    ] = None,
    min_recall: Annotated[
        list[str] | None,
        Option(metavar="CLASS=0..1", help="The least recall of a class. Repeatable."),
    ] = None,
    class_map: options.ClassMap = None,
    seed: options.StreamSeed = 0,
    device: options.Device = "auto",
    strict: options.Strict = False,
    overwrite: options.OverwriteRun = False,
    json: options.Json = False,
) -> None:
    """Save a model with a guarantee on its errors or its recall, from a random labelled sample."""
    import anyshift

    model = anyshift.calibrate(
        run,
        *images,
        labels=labels,
        out=out,
        site=site,
        max_error=max_error,
        min_recall=dict(map(_recall, min_recall or ())),
        map=class_map,
        seed=seed,
        device=device,
        strict=strict,
        overwrite=overwrite,
    )
    record = model.info["calibration"]
    if json:
        return print_json(record)
    echo(
        *record["rule"]["guarantees"],
        f"This holds with {record['level']:.0%} confidence, from {record['labelled']} labels, for "
        "as long as the images stay like these.",
        f"{record['abstained']} of these {record['images']} images "
        f"({record['abstained_share']:.0%}) will go to a person.",
    )
    if record["relabelled"]:
        echo(
            f"To reach the recall, {record['relabelled']} get a class that is not their likeliest."
        )


def _recall(pair: str) -> tuple[str, float]:
    name, _, share = pair.rpartition("=")
    try:
        return name.strip(), float(share if name else "")
    except ValueError:
        raise UserError(f"Write --min-recall as CLASS=0.95, not '{pair}'.") from None
