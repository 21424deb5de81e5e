"""From files to an image set: readers, decoding, the cache, splits and the audit."""

from anyshift.data.archives import extract_archive
from anyshift.data.audit import Inspection, inspect
from anyshift.data.cache import clear_cache, list_cache
from anyshift.data.decoding import Decoding, UnreadableImage, decode
from anyshift.data.groups import all_group_ids
from anyshift.data.imageset import ImageSet, Skipped, concatenate
from anyshift.data.loading import load_images, require_readable
from anyshift.data.manifest import Manifest
from anyshift.data.materialize import derive
from anyshift.data.names import match_classes
from anyshift.data.splitting import fold_numbers, related_units, split_validation
from anyshift.data.spreadsheets import write_csv

__all__ = [
    "Decoding",
    "ImageSet",
    "Inspection",
    "Manifest",
    "Skipped",
    "UnreadableImage",
    "all_group_ids",
    "clear_cache",
    "concatenate",
    "decode",
    "derive",
    "extract_archive",
    "fold_numbers",
    "inspect",
    "list_cache",
    "load_images",
    "match_classes",
    "related_units",
    "require_readable",
    "split_validation",
    "write_csv",
]
