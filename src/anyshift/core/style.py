"""The style sheet that the report, the labelling page and the server's page share."""

from importlib.resources import files


def style_sheet() -> str:
    """Return the text of `style.css`: colours for both themes, type, controls and messages."""
    return files(__package__).joinpath("style.css").read_text(encoding="utf-8")
