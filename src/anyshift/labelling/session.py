"""One sitting of labelling: which images are listed, which come next, and the answers so far."""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel

from anyshift.core.errors import UserError
from anyshift.data import ImageSet, load_images, match_classes, require_readable
from anyshift.data.duplicates import CopyFilter
from anyshift.data.listing import list_files
from anyshift.data.names import composed
from anyshift.data.picture_ids import PICTURE_ID, find_pictures, id_in, mark_replaced, picture_id
from anyshift.data.readers.boxes import SIDES, parse_marks
from anyshift.data.readers.cells import label_values
from anyshift.data.readers.locate import locate
from anyshift.field.choose import Chooser
from anyshift.field.refit import Examples
from anyshift.field.samples import as_file, sample_order
from anyshift.field.sheet import CHOSEN, RANDOM, SAMPLING, SKIPPED, Sheet
from anyshift.field.update import field_space, rows_in_field
from anyshift.labelling.keys import assign_keys
from anyshift.labelling.pictures import Size, read_picture
from anyshift.model.model import Model, read_inputs
from anyshift.model.predictor import Predictor
from anyshift.model.rows import Learnt, image_ids
from anyshift.model.tiled import knows_no_defect

LONGEST_NAME = 100  # characters, of a new class


class Answer(BaseModel):
    """What a person says of an image. Without a label or a skip, it is open again."""

    id: int
    label: str = ""
    skipped: bool = False
    mark: tuple[float, float, float, float] | None = None  # unless it is given, the row's stays
    was: str | None = None  # the label that the person saw; any other is not overwritten


class Item(NamedTuple):
    """The image that a row of the sheet names."""

    id: int  # by its pixels, so that a page which outlives its server still means the same image
    images: ImageSet
    row: int
    file: str
    picture_id: str

    @property
    def size(self) -> tuple[int, int]:
        return self.images.records[self.row].tolist()[1:]


class Listed(NamedTuple):
    """An image, and what the sheet says of it."""

    item: Item
    rows: list[int]
    label: str
    skipped: bool
    sampling: str
    mark: Sequence[float] | None


class Session:
    """Its methods may be called from several threads."""

    def __init__(
        self,
        model: Model,
        images: Sequence[Any],
        sheet: Sheet,
        names: Mapping[str, str],
        seed: int,
        device: str,
        strict: bool,
    ) -> None:
        if not images:
            raise UserError("Name the field images to choose from.")
        self.model, self.sheet, self.names, self.seed = model, sheet, names, seed
        self.field = read_inputs(model, images, strict)
        require_readable(self.field)
        self._ids, self._device = image_ids(self.field), device
        self._items: dict[tuple[str, str], Item | None] = {}  # by a row's path and picture id
        self._row_keys: list[tuple[str, str]] = []
        self._copies, self._vectors = CopyFilter(), dict[int, np.ndarray]()
        self._version, self._listed, self._keys = "", dict[int, Listed](), sheet.last_keys()
        self._lock, self._choosing = threading.RLock(), threading.Lock()
        self._reading = threading.Lock()  # a source's reader need not be safe across threads
        self.listed()

    def add(self, count: int, random: bool) -> list[str]:
        """List up to `count` more images in the sheet, and return their files."""
        with self._choosing:  # answers are saved meanwhile
            before = self.listed()
            rows = self._draw(count, before) if random else self._choose(count, before)
            with self._reading:
                files = [as_file(self.field, row, self.sheet.path) for row in rows]
            items = [
                Item(int(self._ids[row]), self.field, row, file, picture_id(file))
                for file, row in zip(files, rows, strict=True)
            ]
            with self._lock, self.sheet.changing():
                others = self.listed().keys() - before.keys()  # which another user has just added
                items = [item for item in items if item.id not in others]
                keys = [(item.file, item.picture_id) for item in items]
                self._items |= zip(keys, items, strict=True)
                self.sheet.add(keys, RANDOM if random else CHOSEN)
            return files

    def answer(self, answers: Sequence[Answer]) -> list[int]:
        """Save answers, and return the images that are left out for having another label now."""
        with self._lock, self.sheet.changing():
            listed, cells, refused = self.listed(), dict[int, dict[str, str]](), []
            if not (ids := {answer.id for answer in answers}) <= listed.keys():
                raise UserError(f"{self.sheet.path} no longer lists this image.")
            # A class can be spelled anew if all of its labels are.
            classes = self._classes([x for key, x in listed.items() if key not in ids])
            names = {x: x and self._class_name(x, classes) for x in {x.label for x in answers}}
            for answer in answers:
                label, (item, rows, current, *_) = names[answer.label], listed[answer.id]
                seen = current if answer.was is None else self._spelled(answer.was, [current])
                if current not in (answer.was, seen, label):
                    refused.append(answer.id)
                    continue
                given = {"label": label, SKIPPED: "yes" * (answer.skipped and not label)}
                if "mark" in answer.model_fields_set:
                    given |= _mark_cells(answer.mark, item.size)
                cells |= {row: given | {PICTURE_ID: self._picture_id(row)} for row in rows}
            if cells:
                used = dict.fromkeys([*classes, *filter(None, names.values())])
                self.sheet.answer(cells, assign_keys(list(used), self._keys))
            return refused

    def classes(self) -> dict[str, str]:
        """Return each class with its key, if it has one. The model's come first."""
        with self._lock:
            names = self._classes(list(self.listed().values()))
            self._keys = assign_keys(names, self._keys)
            return {name: self._keys.get(name, "") for name in names}

    def listed(self) -> dict[int, Listed]:
        """Return each readable image of the sheet once, by its id."""
        with self._lock:
            self.sheet.refresh()
            if self._version != self.sheet.version:
                self._listed, self._version = self._read_rows(), self.sheet.version
            return self._listed

    def rows(self) -> list[dict[str, Any]]:
        """Describe each listed image for the page. The model's guess is left out on purpose."""
        return [
            {"id": str(key), "name": _short(x.item), "size": x.item.size}
            | {"label": x.label, "skipped": x.skipped, "mark": x.mark}
            for key, x in self.listed().items()
        ]

    def picture(self, image: int, size: Size) -> Image.Image:
        if image not in (listed := self.listed()):
            raise UserError(f"{self.sheet.path} no longer lists this image.")
        item = listed[image].item
        if mark_replaced([item.file], [item.picture_id]) != [item.file]:
            raise UserError(f"{item.file}: another picture has taken its name.")
        with self._reading:
            return read_picture(item.images, item.row, size)

    def _draw(self, count: int, before: Mapping[int, Listed]) -> list[int]:
        """Go on with the random order. A picture is drawn once for each file that holds it."""
        listed = Counter({key: len(x.rows) for key, x in before.items()})
        rows = []
        for row, key in zip(self._order.tolist(), self._ids[self._order].tolist(), strict=True):
            listed[key] -= 1
            if listed[key] < 0:
                rows.append(row)
        return rows[:count]

    @cached_property
    def _order(self) -> np.ndarray:
        return sample_order(self.field, self.seed, self.model.learnt)

    def _choose(self, count: int, listed: Mapping[int, Listed]) -> list[int]:
        memory, images = self.model.active_site.field, self.field
        classes = self._classes(list(listed.values()))
        taken = self.model.learnt | Learnt(torch.tensor(list(listed), dtype=torch.long))
        known = {
            int(key): (z, int(label))
            for key, z, label in zip(
                memory.ids, memory.features.numpy(), memory.labels, strict=True
            )
            if label >= 0
        }
        for item, _, label, *_ in listed.values():
            self._copies.add(item.images, item.row)
            if label in classes or item.id not in known:
                known[item.id] = (
                    self._vector(item),
                    classes.index(label) if label in classes else -1,
                )

        def accept(row: int) -> bool:
            if new := not self._copies.has_copy(images, row):
                self._copies.add(images, row)
            return new

        width = self._features.shape[1]
        features = np.array([z for z, _ in known.values()], np.float32).reshape(-1, width)
        labels = np.array([label for _, label in known.values()], np.int64)
        asked, free = Examples(features, labels), ~taken.includes(images)
        places = rows_in_field(known, images)
        return self._chooser.choose(count, asked, places, len(classes), free, accept)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.model, device=self._device)

    @cached_property
    def _features(self) -> np.ndarray:
        return self._predictor.embed(self.field).numpy()

    @cached_property
    def _chooser(self) -> Chooser:
        space = field_space(self.model.active_site, self._features)
        return Chooser(space, self.seed, knows_no_defect(self.model))

    def _vector(self, item: Item) -> np.ndarray:
        if item.images is self.field:
            return self._features[item.row]
        if item.id not in self._vectors:
            features = self._predictor.embed(item.images).numpy()
            self._vectors |= zip(image_ids(item.images).tolist(), features, strict=True)
        return self._vectors[item.id]

    def _classes(self, listed: Sequence[Listed]) -> list[str]:
        """Return the model's classes, and then the new ones in the order in which they came."""
        new = dict.fromkeys(x.label for x in listed if x.label)
        return list(
            dict.fromkeys([*self.model.classes, *(x for x in self._keys if x in new), *new])
        )

    def _picture_id(self, row: int) -> str:
        """Return the picture id of a listed row. One of the user's own rows gets it now."""
        item = self._items[key := self._row_keys[row]]
        assert item, "the row is listed"
        item = item._replace(picture_id=item.picture_id or picture_id(item.file))
        self._items[key[0], item.picture_id] = item
        return item.picture_id

    def _read_rows(self) -> dict[int, Listed]:
        column = self.sheet.column
        keys = self._row_keys = list(
            zip(column("path"), map(id_in, column(PICTURE_ID)), strict=True)
        )
        self._index([key for key in dict.fromkeys(keys) if key[0] and key not in self._items])
        labels, skipped, sampling = map(column, ("label", SKIPPED, SAMPLING))
        spelling = {name: name and self._spelled(name) for name in set(labels)}
        sides = list(zip(*map(column, SIDES), strict=True))
        found: dict[int, list[int]] = {}
        for row, item in enumerate(map(self._items.get, keys)):
            if item:
                found.setdefault(item.id, []).append(row)
        listed = {}
        for key, rows in found.items():
            row = next((row for row in reversed(rows) if labels[row]), rows[0])
            label, item = spelling[labels[row]], self._items[keys[row]]
            assert item, "only such rows were collected"
            passed = not label and skipped[row].lower() == "yes"
            listed[key] = Listed(item, rows, label, passed, sampling[row], _box(sides[row]))
        return listed

    def _spelled(self, name: str, classes: Sequence[str] = ()) -> str:
        """Return the class that a label means, as the model or an earlier label spells it."""
        if (index := match_classes([name], list(self.names))[0]) >= 0:
            name = list(self.names.values())[index]
        classes = classes or self.model.classes
        return classes[index] if (index := match_classes([name], classes)[0]) >= 0 else name

    def _class_name(self, typed: str, classes: Sequence[str]) -> str:
        if typed in classes or (name := self._spelled(composed(typed.strip()), classes)) in classes:
            return typed if typed in classes else name
        plain = 0 < len(name) <= LONGEST_NAME and name.isprintable()
        if not plain or not label_values([*classes, name], str(self.sheet.path))[-1]:
            raise UserError(
                f"A label file cannot hold that name. Use up to {LONGEST_NAME} plain characters, "
                "and not a spreadsheet's mark for a missing value."
            )
        return name

    def _index(self, new: Sequence[tuple[str, str]]) -> None:
        """Find the images of the sheet's new rows, among the field's or else on their own."""
        if not new:
            return
        paths, cells = [path for path, _ in new], [cell for _, cell in new]
        files = mark_replaced(locate(self.sheet.manifest, paths), cells)
        files = find_pictures(files, cells, self.field)
        listing = list_files(self.sheet.path.stem, files, [""] * len(files), self.sheet.path)
        own = load_images(listing, self.model.decoding)
        in_field = {key: (self.field, row) for row, key in enumerate(self._ids.tolist())}
        places = {
            path: (key, *in_field.get(key, (own, row)))
            for row, (path, key) in enumerate(zip(own.paths, image_ids(own).tolist(), strict=True))
        }
        for key, file in zip(new, files, strict=True):
            self._items[key] = Item(*places[file], file, key[1]) if file in places else None


def _box(cells: Sequence[str]) -> Sequence[float] | None:
    """Read a row's mark. One that cannot be read is not shown, and `update` says why."""
    with suppress(UserError):
        if any(cells) and (mark := parse_marks([cells], [""])[0]):
            return mark.box
    return None


def _mark_cells(mark: Sequence[float] | None, size: tuple[int, int]) -> dict[str, str]:
    if mark is None:
        return dict.fromkeys(SIDES, "")
    # The readers take a mark in the very first pixel for a placeholder, or for fractions.
    left, top, right, bottom = box = np.clip(mark, int(max(mark) < 2), [*size, *size])
    if not (left <= right and top <= bottom):
        raise UserError(f"The mark {mark} ends before it starts.")
    return {side: f"{value:.10g}" for side, value in zip(SIDES, box, strict=True)}


def _short(item: Item) -> str:
    """Return the file's name alone, since its folder may give away a class."""
    return PurePath(item.images.paths[item.row]).name.encode(errors="replace").decode()
