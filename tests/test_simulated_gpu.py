"""Every command and method on a simulated GPU."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import typer
import uvicorn
from fastapi.testclient import TestClient

import anyshift
from anyshift.cli import app
from anyshift.demos import comparison, line, tour
from anyshift.demos.digits import digits
from anyshift.methods import METHODS
from anyshift.testing import stripes
from anyshift.training.distillation import students
from tests.cli.test_wrap import save_timm
from tests.frames import write_frames
from tests.planning import set_planner, small_world, tints  # noqa: F401
from tests.simulated_gpu import DeviceFault, simulated_gpu
from tests.sites import fill, write_site
from tests.tiny import QUICK, write_folders

COMMANDS = typer.main.get_command(app).commands
TINY = "--backbone test_resnet --size 32 --epochs 1 --set weights=none"
DEMO = "demo --out new"  # it is slow and only calls other commands, so one device is enough
# `model` is a default model, `tiled` has a patch head, and `network` has batch norm.
CASES = [
    "adapt model field --shares even --out new",
    "adapt network field --adapt ttbn --out new",
    "cache list",
    "calibrate model field --labels sample.csv --min-recall c2=0.5 --out new",
    "compare model network --data photos",
    DEMO,
    "distill model field --out new",
    "distill model field --out new --min-speed 0.01",
    f"distill model field --out new {TINY}",
    "embed model field --out new.npz",
    "estimate model field",
    "estimate network field --labels sample.csv",
    "evaluate model photos --corrupt fog:1",
    "evaluate network photos --adapt tent",
    "export model --out new.onnx",
    "fetch digits --data sets",
    "inspect photos",
    "label model field --labels new.csv --count 6 --no-page",
    "list methods",
    "predict model field --out new.csv --details --maps maps",
    "predict network few --out new.csv --maps maps",
    "predict network field --out new.csv --adapt auto --shares even",
    "report model --data few --out new.html",
    "report network --data few --adapt ttbn --out new.html",
    "serve model --port 0 --collect kept",
    "serve network --port 0 --adapt tent --state state",
    "study compare --data domains --out new --method erm --seed 0 --set backbone=test_resnet "
    "--set weights=none --set size=32 --set epochs=1",
    "train photos --out new",
    "train photos --out new --min-speed 0.01",
    "train photos --out new --field field --shares even",
    f"train photos --out new --method l2gp {TINY} --set select=augmented",
    "train frames --marks frames.csv --out new",
    "train good --out new",
    "adapt tiled frames --shares even --out new",
    "label tiled frames --labels new.csv --count 2 --no-page",
    "report tiled --data frames --out new.html",
    "serve tiled --port 0",
    "update tiled frames --labels frames --out new",
    "predict tiled frames --out new.csv --details --maps maps",
    "update model field --labels sample.csv --out new",
    "update network field --labels sample.csv --out new",
    "wrap checkpoint --classes c0,c1,c2 --source photos --out new",
]
on_both = pytest.mark.parametrize("kind", ["cuda", "mps"])


@pytest.fixture(scope="module")
def files(tmp_path_factory, tiny_siglip, tiny_vit):
    root = tmp_path_factory.mktemp("gpu")
    for seed, name in enumerate(("photos", "domains/a", "domains/b")):
        write_folders(tints(36, seed), root / name)
    for name in ("few", "sets/digits/mnist", "sets/digits/usps"):
        write_folders(tints(3, 3), root / name)
    save_timm(root / "checkpoint")
    field = write_site(root / "field", 66)
    write_frames(root / "good", {"ok": 5}, size=(64, 32))
    with contextlib.chdir(root), pytest.MonkeyPatch.context() as patch:
        set_planner(patch, encoders=(tiny_siglip, tiny_vit), simple_enough=2)
        write_frames(Path("frames"), {"ok": 5, "pit": 5}, size=(64, 32))
        anyshift.train("frames", "tiled", tile=32, device="cpu")
        anyshift.train(root / "photos", root / "model", device="cpu")
    anyshift.train(root / "photos", root / "network", settings=QUICK, device="cpu")
    anyshift.label(root / "model", field, labels=root / "sample.csv", random=True, page=False)
    fill(root / "sample.csv")
    return root


def answer_requests(server, *_):
    files = [("images", (x.name, x.read_bytes())) for x in sorted(Path("field").iterdir())[::8]]
    with TestClient(server.config.app, base_url="http://127.0.0.1") as client:
        for query in ("", "?stream=a", "?stream=a"):
            assert client.post(f"/predict{query}", files=files).status_code == 200


def shorten_demo(patch):
    patch.setitem(comparison.SETTINGS, "epochs", 1)
    patch.setitem(tour.SMALL_NETWORK, "epochs", 1)
    patch.setattr(comparison, "digits", lambda seed: [x[:60] for x in digits(seed)])
    patch.setattr(comparison, "TRAINING_IMAGES", 40)
    patch.setattr(tour, "COUNTS", {"photos": 100, "field": 70, "field-test": 2})
    patch.setattr(line, "SETS", {"photos": (40, 20), "field": (70, 30), "field-test": (4, 2)})


def takes_device(case):
    return any(option.name == "device" for option in COMMANDS[case.split()[0]].params)


def test_every_command_has_a_case():
    assert {case.split()[0] for case in CASES} == set(COMMANDS)


@pytest.mark.parametrize(
    ("kind", "case"),
    # The simulated MPS is the stricter of the two, so it takes every command.
    [("mps", case) for case in CASES]
    + [("cuda", case) for case in CASES if case.startswith(("train", "serve", "distill"))],
)
@pytest.mark.usefixtures("small_world")
def test_a_command_runs_on_the_device(kind, case, files, tmp_path, monkeypatch, command):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    monkeypatch.setenv("ANYSHIFT_CACHE", str(tmp_path / "cache"))  # or no encoder would run
    monkeypatch.setattr(uvicorn.Server, "run", answer_requests)
    monkeypatch.setattr(students, "SIZES", (32,))
    for student in ("SMALL", "LARGE"):
        monkeypatch.setattr(students, student, str(files / "checkpoint"))
    shorten_demo(monkeypatch)
    with simulated_gpu(kind) as gpu:
        code, _, said = command(*case.split())
    assert code == 0, said
    assert bool(gpu.calls) == takes_device(case)


@on_both
@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.ones(3)[x.long()],
        lambda x: x[:2].numpy(),
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: torch.rand(3, device=x.device, generator=torch.Generator()),
    ],
)
def test_the_simulation_refuses_what_a_device_would(kind, mistake):
    with pytest.raises(DeviceFault), simulated_gpu(kind):
        mistake(torch.ones(3).to(kind))


def differentiate_twice(x):
    torch.autograd.grad(F.max_pool2d(x.requires_grad_(), 2).sum(), x, create_graph=True)


@pytest.mark.parametrize(
    "use", [torch.Tensor.double, lambda x: F.adaptive_avg_pool2d(x, 3), differentiate_twice]
)
def test_only_the_simulated_mps_has_its_gaps(use):
    with simulated_gpu("cuda"):
        use(torch.ones(1, 1, 4, 4, device="cuda"))
    with simulated_gpu("mps"):
        use(torch.ones(1, 1, 4, 4, device="mps").cpu())
    with pytest.raises(DeviceFault, match="MPS"), simulated_gpu("mps"):
        use(torch.ones(1, 1, 4, 4, device="mps"))


@on_both
@pytest.mark.parametrize("method", list(METHODS))
def test_a_method_trains_on_the_device(kind, method, tmp_path):
    settings = QUICK | ({"probe.penalty": 1} if method == "probe" else {})
    with simulated_gpu(kind) as gpu:
        anyshift.train(stripes(18), tmp_path, settings=settings, method=method)
    assert gpu.calls
