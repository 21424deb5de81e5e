import os
import socket
import subprocess
import sys

import pytest
from torch.testing import assert_close

import anyshift
from anyshift.encoders.tensors import read_tensors
from anyshift.training.team import Team
from tests.training import two_processes


@pytest.fixture(scope="module")
def saved(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("torchrun")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *launch,
            "-m",
            two_processes.__name__,
            folder,
        ],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        check=True,
        timeout=600,
    )
    return folder


@pytest.mark.parametrize("method", two_processes.METHODS)
def test_two_processes_equal_one_that_averages_both_shards(saved, method):
    first, second = (two_processes.gradients(method, Team(), shard) for shard in (0, 1))
    expected = {key: (first[key] + second[key]) / 2 for key in first}
    assert not first["network.0"].allclose(second["network.0"])
    for rank in (0, 1):
        assert_close(read_tensors(saved / f"{method}-{rank}")[0], expected)


def test_a_run_on_two_processes_keeps_them_in_step(saved):
    assert_close(*(read_tensors(saved / f"weights-{rank}")[0] for rank in (0, 1)), rtol=0, atol=0)
    assert anyshift.load(saved / "run").info["epoch"] == 2
