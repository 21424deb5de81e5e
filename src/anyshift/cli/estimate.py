import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from anyshift.cli import options
from anyshift.cli.output import echo, interval, percent, print_class_report, print_json, print_table

if TYPE_CHECKING:
    from anyshift import Estimate

MOST_SOURCES = 3  # that a suggested command spells out


@options.with_manifest_flags("images")
def estimate(
    run: options.Run,
    images: Annotated[
        list[str], typer.Argument(metavar="IMAGES...", help="Field images; labels are ignored.")
    ],
    site: options.Site = None,
    adapt: options.Adapt = None,
    shares: Annotated[
        str | None,
        Option(
            "--shares",
            metavar="SHARES",
            help="Each class's share of the images, which improves the estimate: even, source, or "
            "a list such as good=0.95,scratch=0.05.",
        ),
    ] = None,
    pairs: options.AdapterSettings = None,
    sample: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Write a random sample to label.")
    ] = None,
    sample_size: Annotated[int, Option(min=1, help="Images in that sample.")] = 50,
    labels: Annotated[
        Path | None, Option(metavar="FILE.csv", help="The labelled sample, for an exact interval.")
    ] = None,
    class_map: options.ClassMap = None,
    source: Annotated[
        list[str] | None,
        Option(metavar="DATA", help="Source images, if the model remembers none. Repeatable."),
    ] = None,
    batch_size: options.StreamBatch = 32,
    seed: Annotated[int, Option(min=0, help="The seed of the order and the sample.")] = 0,
    device: options.Device = "auto",
    strict: options.Strict = False,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Say how far unlabelled images have shifted, and what accuracy to expect."""
    import anyshift
    from anyshift.core.settings import parse_pairs
    from anyshift.field.estimate import LOW_ACCURACY

    result = anyshift.estimate(
        run,
        *images,
        sample=sample,
        sample_size=sample_size,
        labels=labels,
        map=class_map,
        source=source or None,
        site=site,
        adapt=adapt,
        shares=shares,
        adapter_settings=parse_pairs(pairs or []),
        batch_size=batch_size,
        seed=seed,
        device=device,
        strict=strict,
        overwrite=overwrite,
    )
    if json:
        print_json(result.to_dict())
        return
    sources = map(str, images) if len(images) <= MOST_SOURCES else ["IMAGES"]
    given = [str(run), *sources, *(["--site", site] if site else [])]
    draw = shlex.join(["anyshift", "estimate", *given, "--sample", "sample.csv"])
    if result.needs_labels:
        step = f"Fill in {sample}" if sample else f"Run `{draw}`, fill in that file"
        echo(f"Only labels can tell the accuracy here. {step}, and give it as --labels.")
    if result.by_class and result.by_class.uneven:
        print_class_report(result.by_class.to_dict())
        echo()
    _print(result)
    if not (labels or sample or result.needs_labels):
        echo("For an exact interval and each class's recall, add --sample FILE.csv, and label it.")
    recalls = result.by_class.recall.values() if result.by_class and result.by_class.uneven else []
    lowest = min([result.accuracy or 0, *(x.recall for x in recalls if x.recall is not None)])
    if lowest < LOW_ACCURACY:
        start = shlex.join(["anyshift", "label", *given])
        echo(f"A few labels may mend the model. To start, run: {start} --labels labels.csv")


def _print(result: "Estimate") -> None:
    span = f"{result.level:.0%} interval {interval(vars(result))}"
    if result.accuracy is None:
        echo(f"Accuracy: cannot tell, because {result.reason}.")
    elif result.needs_labels:
        echo(f"Accuracy: too uncertain to be useful without labels ({span}).")
    else:
        basis = f"from {result.labelled} labels" if result.labelled else "without labels"
        echo(f"Accuracy: about {result.accuracy:.0%} ({span}), {basis}")
    if round(result.least_error or 0, 2):
        echo(f"If the stated shares are right, at least {result.least_error:.0%} are wrong.")
    if result.abstained:
        rest = result.answered_accuracy
        echo(
            f"The rule leaves {result.abstained} of {result.images} images to a person, which this "
            "scores by their guess."
            + ("" if rest is None else f" Of the other labelled ones, {rest:.0%} are right.")
        )
    if result.by_class and not result.by_class.uneven:
        print_class_report(result.by_class.to_dict())
    if result.unknown_labelled:
        known = result.labelled - result.unknown_labelled
        echo(f"On the {known} whose class the model has: {result.known_class_accuracy:.0%}")
    if result.source_accuracy is not None:
        echo(f"On source images that it did not learn from: {result.source_accuracy:.0%}")
    if result.shift is not None:
        echo(
            f"Shift: {result.shift:.2f} on a scale of 0 to 1. Of {result.images} images, "
            f"{result.unfamiliar:.0%} are unfamiliar; without a shift 5% would be.\n"
        )
        rows = [
            [
                image["path"],
                image["label"],
                percent(image["confidence"]),
                f"{image['distance']:.1f}",
            ]
            for image in result.least_familiar
        ]
        print_table(["least familiar", "answer", "confidence", "distance"], rows, text_columns=2)
    if result.caveat:
        echo(f"\n{result.caveat}")
