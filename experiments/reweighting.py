"""Does IAI's re-weighting help? `python experiments/reweighting.py DATA_ROOT [STUDY_FOLDER]`.

It scores each IAI model of PACS photos in two studies with re-weighting and without. The weights
are the same, so the two differ by nothing else. The folder must hold those weights.
"""

import argparse
from pathlib import Path

import torch
from auto_sets import PACS, pacs_sample

import anyshift
from anyshift.core.files import read_json, write_json
from anyshift.data import ImageSet
from anyshift.data.stores import batches
from anyshift.encoders.devices import pick_device, place
from anyshift.studies.aggregate import read_runs
from anyshift.studies.provenance import provenance

RESULTS = Path(__file__).parent / "results" / "reweighting.json"
STUDIES = ("side-by-side", "iai-recipe")
IMAGES = 1000  # of each target


@torch.no_grad()
def answers(model: anyshift.Model, images: ImageSet) -> dict[str, str]:
    """With the re-weighting and without, a 1 for each right answer."""
    network, right = place(model.classifier, pick_device()).eval(), {"with": "", "without": ""}
    for rows in batches(len(images), model.decoding.size):
        z = network.branch_features(network.prepare(images.pixels(rows)))
        for name, features in (("with", network.reweighted(z)), ("without", z)):
            hits = network.head(features.flatten(1)).argmax(1).cpu().numpy() == images.labels[rows]
            right[name] += "".join("01"[int(hit)] for hit in hits)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("folder", type=Path, nargs="?", default=Path(__file__).with_name("studies"))
    given = parser.parse_args()
    results = read_json(RESULTS) if RESULTS.exists() else {}
    for run in read_runs(given.folder):
        wanted = run.study.startswith(STUDIES) and (run.row, run.task) == ("IAI", "photo")
        if wanted and run.folder.name not in results:
            model = anyshift.load(run.folder)
            targets = {
                name: answers(model, pacs_sample(given.root, name, model.decoding, 0, IMAGES))
                for name in PACS[1:]
            }
            facts = {
                "seed": run.seed,
                "recipe": "recipe" in run.study,
                "provenance": provenance("auto"),
            }
            results[run.folder.name] = facts | {"targets": targets}
            write_json(RESULTS, results)


if __name__ == "__main__":
    main()
