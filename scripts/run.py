"""Run a command from this checkout's own environment, creating it first if need be.

python3 scripts/run.py anyshift demo
python3 scripts/run.py pytest

On Linux, PyTorch comes with about 5 GB of CUDA libraries. Without an NVIDIA GPU, put --cpu first:

python3 scripts/run.py --cpu anyshift demo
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
CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def install(target: str, cpu: bool) -> None:
    """Install `target`, unless that was done for the `pyproject.toml` as it stands."""
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    stamp = ENVIRONMENT / "installed.txt"
    if stamp.exists() and stamp.read_text() in (f"{digest} {target}", f"{digest} .[dev]"):
        return
    print(f"Installing into {ENVIRONMENT}; the first time takes a few minutes.", file=sys.stderr)
    if not any(PROGRAMS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True)
    if cpu:
        pip_install("--index-url", CPU_INDEX, "torch", "torchvision")
    elif sys.platform == "linux" and not any(ENVIRONMENT.glob("lib/*/site-packages/torch")):
        print(
            "PyTorch brings about 5 GB of CUDA libraries. If you have no NVIDIA GPU, press Ctrl+C "
            "and start again with: python3 scripts/run.py --cpu ...",
            file=sys.stderr,
        )
    pip_install("--editable", target)
    stamp.write_text(f"{digest} {target}")


def pip_install(*words: str) -> None:
    pip = [str(PROGRAMS / "python"), "-m", "pip", "install", "--quiet", *words]
    if subprocess.call(pip, cwd=ROOT, stdout=sys.stderr):
        sys.exit("The installation failed; pip's message is above.")


def main(command: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("anyshift needs Python 3.11 or newer.")
    if cpu := command[:1] == ["--cpu"]:
        command = command[1:]
    if not command:
        sys.exit(__doc__)
    install("." if command[0] == "anyshift" else ".[dev]", cpu)
    program = str(PROGRAMS / command[0])
    if os.name != "nt":  # become the program, so that Ctrl-C and SIGTERM reach it alone
        os.execv(program, [program, *command[1:]])
    return subprocess.call([program, *command[1:]])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
