"""Provenance names the code, libraries and hardware behind a result. It is no part of a key."""

import os
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from anyshift.encoders.devices import pick_device
from anyshift.training.train import LIBRARIES


def provenance(device: str, known_commit: str | None = None) -> dict[str, Any]:
    where = pick_device(device)
    hardware = {"device": where.type, "cpu": _processor()}
    if where.type == "cuda":
        hardware["gpu"] = torch.cuda.get_device_name(where)
    return {
        "commit": commit() or known_commit,
        "versions": {"python": platform.python_version()} | {x: version(x) for x in LIBRARIES},
        "hardware": hardware,
        "threads": torch.get_num_threads(),
    }


def commit() -> str | None:
    """Return `$ANYSHIFT_COMMIT`, or else the checkout's commit, with `-dirty` if it has changes."""
    return os.environ.get("ANYSHIFT_COMMIT") or _checkout()


@cache
def _checkout() -> str | None:
    def git(*words: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(Path(__file__).parents[1]), *words]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        # An installed copy may lie inside somebody else's repository.
        git("ls-files", "--error-unmatch", "__init__.py")
        return git("rev-parse", "HEAD") + ("-dirty" if git("status", "--porcelain", ".") else "")
    except (OSError, subprocess.CalledProcessError):
        return None


def _processor() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
