"""Every executor leaves what one undisturbed process does, whatever is killed on the way."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from anyshift import UserError
from anyshift.studies import study
from anyshift.studies.executors import local
from tests.studies.small import TINY, outcome, write_study

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="finds processes through /proc")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    keys = {"rows": ["erm", "l2gp", "iai"], "adapters": ["none", "ttbn"]}
    settings = TINY | {"epochs": 12, "batch_size": 8}
    return write_study(tmp_path_factory.mktemp("file") / "three.toml", settings=settings, **keys)


@pytest.fixture(scope="module")
def expected(file, root, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    assert study(file, out, data=root).failed == {}
    return outcome(out)


def wait_for(find, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := find()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found


def training_processes(out):
    """Those that hold the lock of a run in `out` that has a checkpoint, and so is under way."""
    locks = {str(path.with_name(".lock")) for path in out.glob("runs/*/checkpoint.safetensors")}
    found = []
    for link in Path("/proc").glob("[0-9]*/fd") if locks else ():
        with suppress(OSError):
            found += [int(link.parent.name) for fd in link.iterdir() if str(fd.readlink()) in locks]
    return found


def disturbed(out, signals, file, **options):
    """Run a study, and send `signals` to one of its workers in the middle of a training."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(study, file, out, **options)
        victims = wait_for(lambda: training_processes(out) or running.done())
        assert victims is not True, f"it ended undisturbed: {running.result().failed}"
        for number in signals:
            os.kill(victims[0], number)
            time.sleep(0.1)
        return running.result()


def test_workers_share_the_cores_the_memory_or_the_gpus(monkeypatch):
    monkeypatch.setattr(local, "_cores", lambda: 8)
    monkeypatch.setattr(local, "_memory", lambda: 3 * local.WORKER_MEMORY)
    assert local.Local("cpu").devices() == ["cpu"] * 3
    assert local.Local("cpu", threads=4).devices() == ["cpu"] * 2
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.get_arch_list", list)
    assert local.Local().devices() == ["cuda:0", "cuda:1"]
    assert local.Local(workers=3).devices() == ["cuda:0", "cuda:1", "cuda:0"]
    assert local.Local("cuda:1").devices() == ["cuda:1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"cluster": "local", "partitoin": "x"}, "partitoin"), ({"cluster": "moon"}, "moon")],
)
def test_bad_slurm_options_are_refused(file, root, tmp_path, options, message):
    pytest.importorskip("submitit")
    with pytest.raises(UserError, match=message):
        study(file, tmp_path / "out", data=root, executor="slurm", executor_options=options)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_two_workers_agree_with_one(root, tmp_path):
    file = write_study(tmp_path / "short.toml", seeds=[0, 1, 2])
    for workers in 1, 2:
        assert study(file, tmp_path / str(workers), data=root, workers=workers).failed == {}
    assert outcome(tmp_path / "2") == outcome(tmp_path / "1")


@pytest.mark.slow
@on_linux
@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_killed_local_worker_is_replaced(name, file, root, tmp_path, expected):
    assert disturbed(tmp_path, [signal.Signals[name]], file, data=root, workers=2).failed == {}
    assert outcome(tmp_path) == expected


@pytest.mark.slow
@on_linux
def test_a_study_killed_at_random_moments_gives_the_same_table(file, root, tmp_path, expected):
    def progress():
        metrics = sum(len(p.read_bytes()) for p in tmp_path.glob("runs/*/metrics.jsonl"))
        return metrics, len(list(tmp_path.glob("results/[!.]*.json")))

    command = [sys.executable, "-m", "anyshift", "study", file, "--data", root, "--out", tmp_path]
    draws = random.Random(0)
    kills = [(signal.SIGKILL, 1), (signal.SIGKILL, 2), (signal.SIGINT, 2), (signal.SIGKILL, 1)]
    for number, workers in kills:
        before = progress()
        with subprocess.Popen([*command, "--workers", str(workers)]) as process:
            wait_for(lambda before=before: progress() != before or process.poll() is not None)
            time.sleep(draws.uniform(0, 0.5))
            process.send_signal(number)
        assert process.returncode == (130 if number == signal.SIGINT else -number)
        wait_for(lambda: not training_processes(tmp_path), seconds=10)  # no orphan works on
    assert outcome(tmp_path)["scores"] != expected["scores"]
    subprocess.run([*command, "--workers", "1"], check=True)
    assert outcome(tmp_path) == expected


@pytest.mark.slow
@on_linux
def test_a_preempted_slurm_job_is_requeued(file, root, tmp_path, expected):
    pytest.importorskip("submitit")
    options = {"executor": "slurm", "executor_options": {"cluster": "local"}, "data": root}
    assert disturbed(tmp_path, [signal.SIGTERM, signal.SIGUSR2], file, **options).failed == {}
    assert outcome(tmp_path) == expected
    assert any("Requeued job" in path.read_text() for path in tmp_path.glob("slurm/*.out"))


@pytest.fixture
def ray_cluster(monkeypatch, tmp_path_factory):
    """Two nodes of one CPU, kept from every address but loopback."""
    home = tmp_path_factory.mktemp("home")
    # Without this file Ray asks the clouds' metadata services, even with its statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_REPORT_URL", "nowhere")  # it reports that they are off
    # Otherwise it trades 127.0.0.1 for the address that leads to a public DNS server.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    cluster_utils = pytest.importorskip("ray.cluster_utils")
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
    cluster = cluster_utils.Cluster()
    try:
        head = cluster.add_node(include_dashboard=False, **node)
        cluster.add_node(**node)
        yield cluster
    finally:
        cluster.shutdown()
    shutil.rmtree(head.get_session_dir_path(), ignore_errors=True)


@pytest.mark.slow
@on_linux
def test_two_ray_nodes_agree_also_when_a_worker_is_killed(
    file, root, tmp_path, expected, ray_cluster
):
    options = {"executor": "ray", "executor_options": {"address": ray_cluster.address}}
    assert study(file, tmp_path / "calm", data=root, **options).failed == {}
    assert outcome(tmp_path / "calm") == expected
    out = tmp_path / "killed"
    assert disturbed(out, [signal.SIGKILL], file, data=root, **options).failed == {}
    assert outcome(out) == expected
