"""Errors of the Hugging Face Hub's client, put so that the user knows what to do."""

from anyshift.core.errors import UserError

_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


def root_cause(error: BaseException) -> BaseException:
    """Unwrap our own errors, and the one about its cache in which the client reports most."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    while isinstance(error, LocalEntryNotFoundError | UserError) and error.__cause__:
        error = error.__cause__
    return error


def is_missing_file(error: BaseException) -> bool:
    """Return whether the Hub said that the file is not there. A mirror sends a bare 404."""
    from huggingface_hub import errors

    error = root_cause(error)
    wrong_name = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    not_found = isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
    return not_found and not wrong_name


def is_temporary(error: BaseException) -> bool:
    """Return whether the Hub answered that it is busy, so that the same request may yet work."""
    from huggingface_hub.errors import HfHubHTTPError

    error = root_cause(error)
    status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
    return status == 429 or status >= 500


def hub_failure_reason(error: BaseException) -> str:
    """Return the reason for a failed request as one line, without a full stop."""
    from huggingface_hub import errors

    error = root_cause(error)
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated, so accept its terms on its page at huggingface.co, then {_LOG_IN}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the repository was not found; if it is private, {_LOG_IN}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "it is not in the cache, and HF_HUB_OFFLINE forbids downloads"
    # The first line of an HTTP error holds only the status; the server's reason comes after it.
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
