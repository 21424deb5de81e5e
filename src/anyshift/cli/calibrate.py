from pathlib import Path
from typing import Annotated

from typer import Option

from anyshift.cli import options
from anyshift.cli.output import echo, interval, print_class_report, print_json
from anyshift.core.errors import UserError


@options.with_manifest_flags("images")
def calibrate(
    run: options.Run,
    images: options.Images,
    labels: Annotated[
        list[Path],
        Option(
            metavar="FILE.csv",
            help="A random sample of the images, labelled. Repeat it to add images that were "
            "collected by class, in a folder for each class or in a label file.",
        ),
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
    if record["by_class"]["uneven"]:
        echo("Under the new rule, where an image that goes to a person is not missed:")
        print_class_report(record["by_class"])
        echo()
    alarms, collected = record["false_alarms"], record["collected"]
    basis = f"{record['labelled']} labels" + f" and {collected} collected images" * bool(collected)
    echo(
        *record["rule"]["guarantees"],
        f"This holds with {record['level']:.0%} confidence, from {basis}, for as long as the "
        "images stay like these.",
        *["It assumes that the collected images are as hard as the field's."] * bool(collected),
        f"False alarms: {alarms['rejected']} of the sample's {alarms['images']} images of "
        f"'{alarms['class']}' get another label, which is {alarms['share']:.0%} "
        f"({interval(alarms)}).",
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
