"""A source together with the options that say how to read its label file."""

import os
from dataclasses import KW_ONLY, asdict, dataclass, replace
from pathlib import Path

from anyshift.core.errors import UserError

NO_GUESS = "none"


@dataclass(frozen=True)
class Manifest(os.PathLike[str]):
    """A label file and how to read it. It is accepted wherever a source's path is.

    Parameters
    ----------
    path
        The label file. For a folder or an archive, the options apply to the label files inside it.
    path_column
        The column of images, by name or by number from 1.
    label_column
        The column of true labels, by name or by number from 1.
    group_column
        The column of patients, lots or the like, each of which stays on one side of every split.
        By default, groups are inferred from columns, folders and file names. `none` infers none.
    domain_column
        The column that says where each image comes from. By default, it is `domain`, or else one
        such as `site`. `none` takes only `domain`.
    images
        The folder that holds the images. By default, they are looked for near the file.
    encoding
        The file's encoding, such as `cp1251`.

    Examples
    --------
    >>> data = anyshift.Manifest("lesions.xlsx", label_column="dx", images="photos")
    >>> model = anyshift.train(data, "model")
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    path_column: str | None = None
    label_column: str | None = None
    group_column: str | None = None
    domain_column: str | None = None
    images: str | os.PathLike[str] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for field, value in vars(self).copy().items():
            if value is not None:  # as plain text, equal manifests compare equal and fit in JSON
                text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
                object.__setattr__(self, field, text)
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise UserError(
                f"'{self.encoding}' is not a text encoding. Give --encoding a name such as utf-8, "
                "cp1251, cp932 or gb18030."
            ) from None

    @property
    def optional_columns(self) -> dict[str, str]:
        """These are the columns that were chosen as the `group` and the `domain`."""
        chosen = {"group": self.group_column, "domain": self.domain_column}
        return {role: name for role, name in chosen.items() if name and name != NO_GUESS}

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __str__(self) -> str:
        return os.fspath(self.path)


def to_record(source: str | os.PathLike[str]) -> str | dict[str, str]:
    """Describe a source in JSON, so that `from_record` finds it from any working folder."""
    path = str(Path(source).absolute())
    if not isinstance(source, Manifest):
        return path
    images = source.images and Path(source.images).expanduser().absolute()
    fields = asdict(replace(source, path=path, images=images))
    return {key: value for key, value in fields.items() if value is not None}


def from_record(record: str | dict[str, str]) -> str | Manifest:
    """Return the source that `to_record` described."""
    return record if isinstance(record, str) else Manifest(**record)
