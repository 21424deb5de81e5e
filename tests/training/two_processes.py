"""Run under torchrun by test_team.py: saves each method's averaged gradients, then trains."""

import sys
from pathlib import Path

import torch

import anyshift
from anyshift.encoders.tensors import write_tensors
from anyshift.testing import stripes
from anyshift.training.loop import Loop
from anyshift.training.team import Team, join
from tests.tiny import MIDWAY, QUICK, tiny_batch, tiny_learner, tiny_optimizers

METHODS = ["erm", "l2gp", "iai"]


def gradients(method, team, shard):
    """Of every update of one step, at the initial weights."""
    learner = tiny_learner(method).double()
    optimizers, found = tiny_optimizers(learner, team), {}
    torch.manual_seed(shard)
    for update in learner.step(tiny_batch(seed=shard, dtype=torch.float64), MIDWAY):
        for group, values in optimizers.gradients(update).items():
            found |= {f"{group}.{i}": v for i, v in enumerate(values) if v is not None}
    return found


def main(folder):
    run = Loop.run

    def run_and_save(loop):
        run(loop)
        write_tensors(folder / f"weights-{loop.team.rank}", dict(loop.learner.named_parameters()))

    Loop.run = run_and_save
    with join(torch.device("cpu")) as team:
        assert team == Team(team.rank, 2)
        for method in METHODS:
            write_tensors(folder / f"{method}-{team.rank}", gradients(method, team, team.rank))
        settings = QUICK | {"method": "l2gp", "select": "last", "device": "cpu"}
        anyshift.train(stripes(36), folder / "run", **settings)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
