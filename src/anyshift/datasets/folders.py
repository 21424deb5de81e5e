"""A benchmark on the user's own `<domain>/<class>/` folders."""

import logging
from dataclasses import replace
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np

from anyshift.core.errors import UserError
from anyshift.data.names import composed, format_list
from anyshift.data.readers.folders import read_folder
from anyshift.data.readers.scan import scan
from anyshift.datasets.base import BENCHMARKS, subfolders
from anyshift.datasets.domains import DomainBenchmark, DomainSettings
from anyshift.datasets.files import Files

log = logging.getLogger(__name__)


@BENCHMARKS.register
class Folders(DomainBenchmark):
    name = "folders"
    summary = "Your own domains: a folder of <domain>/<class>/ folders"

    class Settings(DomainSettings):
        folder: Path = Path()
        """The folder of domains, if it is not the data root. It may be relative to the root."""
        folders: tuple[Path, ...] = ()
        """Several folders in its place, each of which is one domain or a folder of domains."""

    @property
    def folders(self) -> list[Path]:
        named = self.settings.folders or [self.settings.folder]
        return [self.root / folder.expanduser() for folder in named]

    def read_domains(self) -> dict[str, Files]:
        folders = self.folders
        if absent := [folder for folder in folders if not folder.is_dir()]:
            raise UserError(f"{absent[0]}: no such folder.")
        paths = _several(folders) if len(folders) > 1 else _domains_in(folders[0])
        if len(paths) < 2:
            raise UserError(
                f"{folders[0]}: needs at least two domains laid out as <domain>/<class>/<images>, "
                f"and has {len(paths)}. You can also give each domain's folder as its own --data."
            )
        return {name: Files.in_class_folders(name, path) for name, path in _named(paths).items()}

    def describe(self) -> dict[str, Any]:
        return {"dataset": self.name}

    def as_source(self, domain: Files) -> Files:
        splits = _splits(domain)
        if "train" in splits:
            domain = domain.take(np.isin(splits, ("train", "val")))
        # Training takes the validation rows if there are any, and draws its own if not.
        return domain if {"train", "val"} <= set(splits) else replace(domain, columns={})

    def as_target(self, domain: Files) -> Files:
        tested = _splits(domain) == "test"
        return replace(domain.take(tested) if tested.any() else domain, columns={})


def _domains_in(folder: Path) -> list[Path]:
    with_classes = {parts[0] for parts in scan(folder).images if len(parts) > 1}
    for path in subfolders(folder):
        if path.name not in with_classes:
            log.warning(f"{path}: not taken as a domain, as it has no class folders of images.")
    return [path for path in subfolders(folder) if path.name in with_classes]


def _several(folders: list[Path]) -> list[Path]:
    """Return the domains of several folders, in an order that does not depend on theirs."""
    folders = sorted(folder.resolve() for folder in folders)
    for outer, inner in permutations(folders, 2):
        if inner.is_relative_to(outer):
            raise UserError(f"{inner} is given twice, or within {outer}. Give each image once.")
    listings = {x: read_folder(x, x.name, scan(x), None) for x in folders}
    domains = []
    for folder, listing in listings.items():
        others = {label for x in folders if x != folder for label in listings[x].labels}
        if not others & {*listing.labels} - {""}:
            raise UserError(f"{folder}: has no class folder that another --data folder has too.")
        nested = {*listing.columns.get("domain", ())} & {
            composed(x.name) for x in subfolders(folder)
        }
        domains += _domains_in(folder) if nested else [folder]
    return domains


def _named(paths: list[Path]) -> dict[str, Path]:
    """Name each domain by its folder, and by as many parents as it takes to tell them apart."""
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        named = {composed("-".join(path.parts[1:][-depth:])): path for path in paths}
        if len(named) == len(paths):
            return named
    raise UserError(f"Two domains would have the same name. Rename one of: {format_list(named)}.")


def _splits(domain: Files) -> np.ndarray:
    return domain.columns.get("split", np.full(len(domain), ""))
