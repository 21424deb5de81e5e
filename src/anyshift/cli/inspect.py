"""`anyshift inspect`."""

from typing import TYPE_CHECKING, Annotated

import typer

from anyshift.cli.options import Bands, Json, Strict, with_manifest_flags
from anyshift.cli.output import echo, percent, print_json, print_table

if TYPE_CHECKING:
    from anyshift.data.audit import Copies, Inspection

_SHOWN = 10


@with_manifest_flags("data")
def inspect(
    data: Annotated[
        list[str],
        typer.Argument(metavar="DATA...", help="Give several to find the images they share."),
    ],
    strict: Strict = False,
    json: Json = False,
    bands: Bands = None,
) -> None:
    """Count a data set's images, and find unreadable files, duplicates and leaks."""
    from anyshift.data import audit

    result = audit.inspect(data, strict=strict, bands=bands)
    if json:
        print_json(result.to_dict())
    else:
        _print_counts(result)
        _print_findings(result)


def _print_counts(result: "Inspection") -> None:
    echo(f"{result.name}: {result.images} images, {len(result.classes)} classes")
    tallies = {"class": result.classes, "split": result.splits, "domain": result.domains}
    for kind, counts in tallies.items():
        if counts:
            echo()
            rows = [(name, n, percent(n / result.images)) for name, n in counts.items()]
            print_table([kind, "images", "share"], rows)
    echo()
    if result.unlabelled:
        echo(f"Unlabelled: {result.unlabelled}")
    if result.groups:
        basis = f", going by {' and '.join(result.grouped_by)}" if result.grouped_by else ""
        echo(f"Groups: {result.groups}{basis}")
    if result.imbalance:
        echo(f"Imbalance: {result.imbalance:.1f} to 1")
    if result.sizes:
        echo("Sizes:", ", ".join(f"{word} {w}x{h}" for word, (w, h) in result.sizes.items()))


def _print_findings(result: "Inspection") -> None:
    findings = {
        "Skipped files": [f"{skip.path}: {skip.cause}" for skip in result.skipped],
        "Sets of exact duplicates": [_line(c) for c in result.duplicates if c.exact],
        "Sets of near duplicates": [_line(c) for c in result.duplicates if not c.exact],
        "Pictures under two labels": [_line(c, labels=True) for c in result.conflicts],
        "Pictures in two splits or sources": [_line(c) for c in result.leaks],
    }
    if result.groups:
        findings["Groups in two splits or sources"] = result.leaked_groups
    for title, lines in findings.items():
        echo(f"{title}: {len(lines)}")
        for line in lines[:_SHOWN]:
            echo(f"  {line}")
        if len(lines) > _SHOWN:
            echo(f"  and {len(lines) - _SHOWN} more; --json lists them all")


def _line(copies: "Copies", labels: bool = False) -> str:
    from anyshift.data.names import format_list

    pairs = zip(copies.paths, copies.labels, strict=True)
    return format_list((f"{path} ({label})" if labels else path for path, label in pairs), 4)
