import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from anyshift.cli import options
from anyshift.cli.output import (
    MOST_ROWS,
    echo,
    percent,
    print_class_report,
    print_json,
    print_table,
)

if TYPE_CHECKING:
    from anyshift import Evaluation

MOST_TARGETS = 6  # that are broken down; --json has them all


@options.with_manifest_flags("data")
def evaluate(
    run: options.Run,
    data: Annotated[
        list[str], typer.Argument(metavar="DATA...", help="Labelled targets, scored one by one.")
    ],
    site: options.Site = None,
    adapt: options.Adapt = None,
    shares: options.Shares = None,
    pairs: options.AdapterSettings = None,
    order: Annotated[
        str | None,
        typer.Option(
            help="Make each target a stream: shuffled, sorted by class, dirichlet "
            "(runs of a class) or skewed (a subsample, 90% one class). Or one stream of all "
            "targets: mixed (shuffled together) or continual (in sequence). Without it, the "
            "adapter may look at a whole target before it answers."
        ),
    ] = None,
    batch_size: options.StreamBatch = 32,
    seed: options.StreamSeed = 0,
    class_map: options.ClassMap = None,
    corrupt: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[:LEVEL]", help="Score corrupted copies: fog:3, all. Repeatable."
        ),
    ] = None,
    frost: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Photographs of frost, for --corrupt.")
    ] = None,
    device: options.Device = "auto",
    strict: options.Strict = False,
    json: options.Json = False,
) -> None:
    """Score a model on labelled images."""
    import anyshift
    from anyshift.core.settings import parse_pairs

    result = anyshift.evaluate(
        run,
        *data,
        site=site,
        adapt=adapt,
        shares=shares,
        adapter_settings=parse_pairs(pairs or []),
        order=order,
        batch_size=batch_size,
        seed=seed,
        map=class_map,
        corrupt=corrupt or (),
        frost=frost,
        device=device,
        strict=strict,
    )
    if json:
        print_json(result.to_dict())
    else:
        _print(result, run)


def _print(result: "Evaluation", run: Path) -> None:
    targets, published = result.targets, result.with_published_adapter
    feeding = "each target seen whole" if result.surveyed else f"{result.order} order"
    adapter = f"adapter {result.adapter}, {feeding}, batches of {result.batch_size}"
    echo(f"Site {result.site}, {'no adapter' if result.adapter == 'none' else adapter}\n")
    for t in targets:
        if t.learnt:
            echo(f"{t.name} is the model's training data, so it cannot test the model.\n")
        elif t.left_out:
            echo(f"{t.name}: left out {t.left_out} images that the model learnt from.\n")
    uneven = [t for t in targets if t.by_class.uneven and len(targets) <= MOST_TARGETS]
    for t in uneven:
        echo(f"{t.name} has uneven classes, so its accuracy hides the rare ones:")
        print_class_report(t.by_class.to_dict())
        echo()
    columns = {"accuracy": "accuracy"}
    if any(target.unknown_classes for target in targets):
        columns["on known classes"] = "known_class_accuracy"
    columns["balanced"] = "balanced_accuracy"
    if any(target.worst_group_accuracy is not None for target in targets):
        columns["worst group"] = "worst_group_accuracy"

    def rows(found: "Evaluation", suffix: str = "") -> list[list[Any]]:
        named: list[Any] = [(t.name, t.images, t) for t in found.targets]
        named += [("mean", "", found)] * (len(targets) > 1)
        return [
            [name + suffix, count, *(percent(getattr(x, key, None)) for key in columns.values())]
            for name, count, x in named
        ]

    adapted = rows(published, f", with {published.adapter}") if published else []
    print_table(["target", "images", *columns], rows(result) + adapted)
    if published:
        command = f"anyshift adapt {shlex.quote(str(run))} IMAGES --adapt {published.adapter}"
        echo(
            f"\nThis method's paper adapts with {published.adapter}, which `predict` does not do. "
            f"To build that in for images whose classes are well mixed, run: {command} --out RUN2"
        )
    for t in targets:
        if t.abstained:
            echo(
                f"\n{t.name}: the rule leaves {t.abstained} of {t.images} images to a person, "
                "which the table scores by their guess. Of the other answers, "
                f"{percent(t.answered_accuracy)} are right."
            )
    if decisions := [f"{t.name}: {t.decision}" for t in targets if t.decision]:
        echo("", *decisions)

    breakdowns = {} if uneven == targets else {"recall": [target.recall for target in targets]}
    for column in dict.fromkeys(column for target in targets for column in target.by):
        breakdowns[column] = [target.by.get(column, {}) for target in targets]
    for title, tables in breakdowns.items():
        keys = list(dict.fromkeys(key for table in tables for key in table))
        echo()
        if len(keys) > MOST_ROWS or len(targets) > MOST_TARGETS:
            echo(f"For {title}, add --json.")
            continue
        cells = [[key, *(percent(table.get(key)) for table in tables)] for key in keys]
        print_table([title, *(target.name for target in targets)], cells)
