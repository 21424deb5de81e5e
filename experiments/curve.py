"""How do PACS's targets fare as training goes on? `python experiments/curve.py DATA_ROOT RUN`.

Start this beside a study, with the folder of a run that it is training. It keeps the network of
every fifth epoch, and scores them all once the run has finished. The curve selects nothing. It
shows how much a choice of the epoch on the targets would have added.
"""

import argparse
import json
import time
from pathlib import Path

from safetensors import safe_open
from safetensors.numpy import save_file

EVERY = 5  # epochs
IMAGES = 500  # of each target
NETWORK = "learner/method.network."


def keep_networks(run: Path, kept: Path) -> None:
    """Until the run has finished, copy the first whole epoch that is seen of each five."""
    kept.mkdir(exist_ok=True)
    while not (run / "model.json").exists():
        time.sleep(2)
        try:
            checkpoint = safe_open(run / "checkpoint.safetensors", "numpy")
        except FileNotFoundError:
            continue
        state = json.loads(checkpoint.metadata()["state"])
        seen = {0} | {int(file.stem) // EVERY for file in kept.iterdir()}
        if state["position"] == 0 and state["epoch"] // EVERY not in seen:
            names = [name for name in checkpoint.keys() if name.startswith(NETWORK)]  # noqa: SIM118
            tensors = {name.removeprefix(NETWORK): checkpoint.get_tensor(name) for name in names}
            save_file(tensors, kept / f"{state['epoch']}.safetensors")


def score_networks(root: Path, run: Path, kept: Path) -> None:
    from auto_sets import PACS, pacs_sample
    from real_pairs import store
    from safetensors.torch import load_file

    import anyshift
    from anyshift.encoders.embed import Embedder
    from anyshift.training.run_folder import RunFolder

    model, lines = anyshift.load(run), RunFolder(run).read_metrics()
    network, chosen = model.classifier, model.info["epoch"]
    targets = {name: pacs_sample(root, name, model.decoding, 0, IMAGES) for name in PACS[1:]}

    def scores(epoch: int) -> dict[str, float]:
        found = {"validation": lines[epoch - 1]["validation"]["accuracy"]}
        for name, images in targets.items():
            answers = network.head(Embedder(network)(images)).argmax(1).numpy()
            found[name] = float((answers == images.labels).mean())
        return found

    epochs = {chosen: scores(chosen)}
    for file in kept.iterdir():
        network.load_state_dict(load_file(file))
        epochs[int(file.stem)] = scores(int(file.stem))
    settings = model.info["settings"]
    name = f"{settings['method']} {settings['size']} {settings['seed']}"
    store("curve", name, {"chosen": chosen, "epochs": dict(sorted(epochs.items()))}, kept.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, metavar="DATA_ROOT")
    parser.add_argument("run", type=Path, metavar="RUN")
    given = parser.parse_args()
    kept = given.run.with_name(f"{given.run.name}-epochs")
    keep_networks(given.run, kept)
    score_networks(given.root, given.run, kept)


if __name__ == "__main__":
    main()
