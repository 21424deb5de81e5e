from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from anyshift.cli.options import (
    Adapt,
    Device,
    Json,
    Shares,
    Site,
    Strict,
    TrainingSettings,
    with_manifest_flags,
)
from anyshift.cli.output import echo, interval, percent, print_json, print_table, resumable


@with_manifest_flags("images")
def distill(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of the teacher model.")],
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGES...", help="Unlabelled images from the field.")
    ],
    out: Annotated[Path, Option(metavar="RUN2", help="The folder for the student.")],
    min_speed: Annotated[
        float | None, Option(metavar="N", help="Choose a student that does N images a second here.")
    ] = None,
    sample: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE.csv",
            help="A random sample that the student must not learn. Repeatable. "
            "[default: the one that calibrated the teacher]",
        ),
    ] = None,
    method: Annotated[
        str | None, Option(help="Fine-tune the student with this method first. [default: none]")
    ] = None,
    backbone: Annotated[
        str | None, Option(help="The student's backbone. [default: MobileNetV4 Small]")
    ] = None,
    size: Annotated[int | None, Option(help="The student's image size. [default: 224]")] = None,
    epochs: Annotated[int | None, Option(help="Of fine-tuning. [default: 10]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
    site: Site = None,
    adapt: Adapt = None,
    shares: Shares = None,
    pairs: TrainingSettings = None,
    device: Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in RUN2.")] = False,
    strict: Strict = False,
    json: Json = False,
) -> None:
    """Teach a small, fast model from a robust one. Run the same command again to resume."""
    import anyshift
    from anyshift.core.settings import merge, parse_pairs

    flags = {"method": method, "backbone": backbone, "size": size, "epochs": epochs, "seed": seed}
    given = {key: value for key, value in flags.items() if value is not None}
    with resumable():
        student = anyshift.distill(
            run,
            *images,
            out=out,
            min_speed=min_speed,
            sample=sample or (),
            site=site,
            adapt=adapt,
            shares=shares,
            settings=merge(given, parse_pairs(pairs or [])),
            device=device,
            strict=strict,
            overwrite=overwrite,
        )
    record = student.info["distilled"]
    if json:
        return print_json(record)
    if record["by_class"]:
        rows = [
            [name, x["images"], percent(x["recall"]), interval(x)]
            for name, x in record["by_class"].items()
        ]
        print_table(["teacher's answer", "images", "student agrees", "interval"], rows)
        echo(
            f"They agree on {percent(record['agreement'])} of the {record['held_out_images']} "
            "images that the student did not learn. That is not its accuracy."
        )
