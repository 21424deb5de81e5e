"""The scripts beside the package: the installer, and the queue for a GPU."""

import runpy
from pathlib import Path

import pytest

from anyshift.studies.spec import read_study

ROOT = Path(__file__).parents[1]
GPU = runpy.run_path(str(ROOT / "experiments" / "gpu.py"))


def test_every_run_on_the_gpus_list_is_a_row_of_its_study(monkeypatch):
    monkeypatch.chdir(ROOT)
    asked = {(study, row) for study, _, row, *_ in GPU["study_runs"]()}
    for study in {study for study, _ in asked}:
        labels = {row.label for row in read_study(study, "paper").spec.rows}
        assert {row for name, row in asked if name == study} <= labels


def test_the_gpu_queue_stops_at_its_limit_and_repeats_only_what_is_unfinished(tmp_path):
    once = ["-c", f"open({str(tmp_path / 'made')!r}, 'x')"]  # this fails if it runs twice
    broken, endless = ["-c", "1 / 0"], ["-c", "import time; time.sleep(600)"]
    for _ in range(2):
        queue = GPU["Queue"](tmp_path, 600)
        assert [queue.run(once), queue.run(broken)] == ["finished", "failed"]
    queue = GPU["Queue"](tmp_path, 0.2)
    assert [queue.run(x) for x in (endless, broken, once)] == ["left", "left", "finished"]
    assert "ZeroDivisionError" in (tmp_path / "output.log").read_text()


@pytest.mark.parametrize("cpu", [False, True])
def test_the_installer_takes_torch_for_the_cpu_only_if_asked(cpu, tmp_path, monkeypatch, capsys):
    script, calls = runpy.run_path(str(ROOT / "scripts" / "run.py")), []
    (tmp_path / "pip").touch()
    script["main"].__globals__.update(ENVIRONMENT=tmp_path, PROGRAMS=tmp_path)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("subprocess.call", lambda words, **_: calls.append(words))
    monkeypatch.setattr("os.execv", lambda _, words: calls.append(words))
    script["main"](["--cpu"] * cpu + ["anyshift", "demo"])
    assert (script["CPU_INDEX"] in calls[0], calls[-1][1:]) == (cpu, ["demo"])
    assert ("5 GB" in capsys.readouterr().err) != cpu
