"""Parquet files as Hugging Face writes them: encoded images, and class names in the schema."""

import json
import logging
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from anyshift.core.errors import UserError
from anyshift.data.decoding import UnreadableImage
from anyshift.data.listing import Listing, file_stamp
from anyshift.data.manifest import Manifest
from anyshift.data.names import composed, format_list, natural, split_within
from anyshift.data.readers.cells import split_values
from anyshift.data.readers.columns import OPTIONAL_COLUMNS, guess_columns, named_column
from anyshift.data.readers.memory import IMAGE_KEYS, LABEL_KEYS, label_names
from anyshift.data.readers.several_labels import several_labels

log = logging.getLogger(__name__)


def holds_images(file: Path) -> bool:
    """Tell whether a Parquet file has encoded images. If not, it may list image files."""
    with _opened(file) as parquet:
        return bool(_binary_columns(parquet.schema_arrow))


def read_records(file: Path) -> list[dict[str, Any]]:
    """Read the rows of a file without images, with class numbers replaced by their names."""
    with _opened(file) as parquet:
        if _binary_columns(parquet.schema_arrow):
            raise UserError(f"{file}: holds images of its own. To read it, name that file.")
        records, names = parquet.read().to_pylist(), _class_names(parquet.schema_arrow)
    for column, classes in names.items():
        values = label_names(str(file), [record[column] for record in records], classes, None)
        for record, value in zip(records, values, strict=True):
            record[column] = value
    return records


def read_parquet(
    manifest: Manifest, name: str, files: list[Path], hint: Sequence[str] | None
) -> Listing:
    """Read one file, or a folder's shards, whose names give their splits."""
    source, chosen_column = Path(manifest), manifest.path_column
    shards = [_read_columns(file, manifest, hint) for file in files]
    if source.is_dir():
        _add_splits(source, name, files, shards)
    counts = [len(shard["label"]) for shard in shards]
    starts = [0, *accumulate(counts)]
    stamps = [f"{file.name}:{file_stamp(file)}{chosen_column or ''}" for file in files]
    columns = {
        key: [
            value
            for shard, count in zip(shards, counts, strict=True)
            for value in shard.get(key, [""] * count)
        ]
        for key in dict.fromkeys(key for shard in shards for key in shard)
    }

    def fetch(indices: Sequence[int]) -> Iterator[Any]:
        for file, (start, end) in zip(files, pairwise(starts), strict=True):
            if chosen := indices[bisect_left(indices, start) : bisect_left(indices, end)]:
                yield from _read_images(file, chosen_column, {index - start for index in chosen})

    def stamp(index: int) -> str:
        shard = bisect_right(starts, index) - 1
        return f"{stamps[shard]}:{index - starts[shard]}"

    paths = [f"{file}[{row}]" for file, n in zip(files, counts, strict=True) for row in range(n)]
    labels = columns.pop("label")
    listing = Listing(
        name, paths, labels, fetch, columns, origin=str(source.resolve()), stamp=stamp
    )
    listing.label_error = several_labels(name, paths, labels, hint)
    return listing


def _add_splits(
    root: Path, name: str, files: list[Path], shards: list[dict[str, list[str]]]
) -> None:
    variants = set()
    for file, shard in zip(files, shards, strict=True):
        folders = file.relative_to(root).parts[:-1]
        variants.add("/".join(part for part in folders if not split_within(part)))
        if split := next(filter(None, map(split_within, (file.stem, *folders[::-1]))), None):
            shard.setdefault("split", [split] * len(shard["label"]))
    if len(variants) > 1:
        choices = format_list(variant or "." for variant in natural(variants))
        raise UserError(f"{name}: holds several data sets ({choices}). Add one to the path.")


@contextmanager
def _opened(file: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Without a buffer size, a whole row group is read at once.
        with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as parquet:
            yield parquet
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{file}: not a readable Parquet file ({error}).") from error


def _read_columns(
    file: Path, manifest: Manifest, hint: Sequence[str] | None
) -> dict[str, list[str]]:
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        _image_column(file, schema, manifest.path_column)
        present = {column.lower(): column for column in schema.names}
        names = _class_names(schema)
        label = next((present[key] for key in LABEL_KEYS if key in present), None)
        named = [column for column in names if column.lower() not in OPTIONAL_COLUMNS]
        label = label or (named[0] if len(named) == 1 else None)
        if manifest.label_column:
            label = schema.names[named_column(schema.names, manifest.label_column, str(file))]
        images = _binary_columns(schema)
        others = [c for c in schema.names if c not in images and c.lower() not in OPTIONAL_COLUMNS]
        if others and not label:
            log.warning(
                f"{file}: read as unlabelled. If one of {format_list(others, 8)} holds the labels, "
                "name it with --label-column."
            )
        columns = {"label": [""] * parquet.metadata.num_rows}
        if label:
            values = parquet.read([label])[label].to_pylist()
            columns["label"] = label_names(str(file), values, names.get(label), hint)
        header = [f.name for f in schema if not (pa.types.is_nested(f.type) or f.name == label)]
        places = {
            key: header.index(present[key])
            for key in OPTIONAL_COLUMNS
            if present.get(key) in header
        }
        for key, chosen in manifest.optional_columns.items():
            places[key] = named_column(header, chosen, str(file))
        for key, at in (places | guess_columns(header, places, manifest)).items():
            values = parquet.read([header[at]])[header[at]].to_pylist()
            words = dict(enumerate(names.get(header[at], ()))) | {None: ""}
            columns[key] = [composed(str(words.get(value, value))) for value in values]
    if "split" in columns:
        columns["split"] = split_values(columns["split"], str(file))
    return columns


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            column: feature["names"]
            for column, feature in features.items()
            if "names" in feature and column in schema.names
        }
    except (KeyError, ValueError, TypeError, AttributeError, RecursionError):
        return {}


def _binary_columns(schema: pa.Schema) -> list[str]:
    return [
        field.name
        for field in schema
        if pa.types.is_binary(field.type)
        or pa.types.is_large_binary(field.type)
        or (pa.types.is_struct(field.type) and field.type.get_field_index("bytes") >= 0)
    ]


def _image_column(file: Path, schema: pa.Schema, chosen: str | None) -> str:
    found = _binary_columns(schema)
    if found and chosen:
        return found[named_column(found, chosen, str(file))]
    found = [column for column in found if column.lower() in IMAGE_KEYS] or found
    if len(found) != 1:
        raise UserError(
            f"{file}: needs one column of encoded images, such as 'image'. "
            f"Its columns are {format_list(schema.names, 10)}."
            + (" Choose one with --path-column." if found else "")
        )
    return found[0]


def _read_images(file: Path, chosen: str | None, rows: set[int]) -> Iterator[Any]:
    with _opened(file) as parquet:
        column = _image_column(file, parquet.schema_arrow, chosen)
        batches = parquet.iter_batches(batch_size=64, columns=[column], use_threads=False)
        for row, cell in enumerate(cell for batch in batches for cell in batch[column].to_pylist()):
            if row not in rows:
                continue
            if isinstance(cell, dict):
                cell = cell["bytes"] or (cell.get("path") and file.parent / cell["path"])
            yield cell or UnreadableImage("the row has no image")
