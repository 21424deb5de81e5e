"""Run a command from this checkout's own environment, creating it first if need be.

python3 scripts/run.py anyshift demo
python3 scripts/run.py pytest
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv"
PROGRAMS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")


def install(target: str) -> None:
    """Install `target`, unless that was done for the `pyproject.toml` as it stands."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = ENVIRONMENT / "installed.txt"
    if stamp.exists() and stamp.read_text() in (f"{digest} {target}", f"{digest} .[dev]"):
        return
    print(f"Installing into {ENVIRONMENT}; the first time takes a few minutes.", file=sys.stderr)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True)
    pip = [str(PROGRAMS / "python"), "-m", "pip", "install", "--quiet", "--editable", target]
    if subprocess.call(pip, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(f"{digest} {target}")


def main(command: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("anyshift needs Python 3.11 or newer.")
    if not command:
        sys.exit(__doc__)
    install("." if command[0] == "anyshift" else ".[dev]")
    program = str(PROGRAMS / command[0])
    if os.name != "nt":  # become the program, so that Ctrl-C and SIGTERM reach it alone
        os.execv(program, [program, *command[1:]])
    return subprocess.call([program, *command[1:]])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
