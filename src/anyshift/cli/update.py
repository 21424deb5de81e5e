from pathlib import Path
from typing import Annotated, Any

from typer import Option

from anyshift.cli import options
from anyshift.cli.output import echo, percent, print_class_report, print_json, print_table


@options.with_manifest_flags("images")
def update(
    run: options.Run,
    images: options.Images,
    labels: Annotated[
        list[Path],
        Option(
            metavar="FILE.csv",
            help="A file as `label` writes it, or a folder of class folders. May be repeated.",
        ),
    ],
    out: options.NewRun,
    site: options.NewSite = None,
    marks: options.Marks = None,
    max_false_alarms: Annotated[
        float | None,
        Option(
            metavar="X",
            help="The share of the commonest class that may be flagged, as 0.02. The site keeps "
            "it for later updates; 1 drops it.",
        ),
    ] = None,
    class_map: options.ClassMap = None,
    seed: options.StreamSeed = 0,
    device: options.Device = "auto",
    strict: options.Strict = False,
    overwrite: options.OverwriteRun = False,
    json: options.Json = False,
) -> None:
    """Mend a model with a few labelled images from the field, and save it as a new model."""
    import anyshift

    model = anyshift.update(
        run,
        *images,
        labels=labels,
        out=out,
        site=site,
        marks=marks,
        max_false_alarms=max_false_alarms,
        map=class_map,
        seed=seed,
        device=device,
        strict=strict,
        overwrite=overwrite,
    )
    record = model.info["updates"][-1]
    return print_json(record) if json else _print(record)


def _print(record: dict[str, Any]) -> None:
    if (report := record["by_class"])["uneven"]:
        print_class_report(report)
        if (share := record["false_alarms"]) is not None:
            echo(f"In the whole field, about {share:.0%} of '{report['commonest']}' are flagged.")
        echo("")
    echo(record["decision"])
    if record["new_classes"]:
        echo(f"New classes: {', '.join(record['new_classes'])}")
    if record["forgotten"]:
        echo(f"Forgot {record['forgotten']} earlier labels, which were corrected or cleared.")
    if record["dropped_classes"]:
        echo(f"Dropped classes, which have no label left: {', '.join(record['dropped_classes'])}")
    echo(f"{record['changed']} of the {record['images']} field images get another answer.", "")
    before, after = record["before"], record["after"]
    rows = [
        [name, count, percent(before["recall"][name]), percent(after["recall"][name])]
        for name, count in record["labels"].items()
    ]
    means = (percent(side["balanced_accuracy"]) for side in (before, after))
    rows.append(["mean of the classes", record["labelled"], *means])
    print_table(["class", "labels", "right before", "right after"], rows)
    echo("", record["caveat"])
