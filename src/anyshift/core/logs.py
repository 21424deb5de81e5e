"""Keeping work that is repeated from repeating its messages."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def each_message_once(prefix: str = "anyshift.data") -> Iterator[None]:
    """Within the block, the loggers under `prefix` drop what they have already said."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    names = [name for name in logging.root.manager.loggerDict if name.startswith(prefix)]
    for name in names:
        logging.getLogger(name).addFilter(is_new)
    try:
        yield
    finally:
        for name in names:
            logging.getLogger(name).removeFilter(is_new)
