"""A study of a few seconds, and ways to look at what it leaves."""

import json

from anyshift.studies.results import read_results

TINY = {"backbone": "test_resnet", "weights": "none", "size": 32, "epochs": 1}


def write_study(path, **keys):
    """ERM on the miniature PACS from photo, unless `keys` say otherwise."""
    benchmark = {"name": "pacs", "sources": ["photo"], "targets": ["cartoon", "sketch"]}
    usual = {"benchmarks": [benchmark], "rows": ["erm"], "seeds": [0], "settings": TINY}
    path.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in (usual | keys).items()))
    return path


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value)


def outcome(folder):
    """All that a study computed, down to the bytes of the weights, without its timings."""
    results = read_results(folder)
    return {
        "metrics": {
            key: [line | {"seconds": 0, "step_seconds": 0} for line in run.metrics]
            for key, run in results.trainings.items()
        },
        "scores": results.scores,
        "errors": results.errors,
        "weights": {p.parent.name: p.read_bytes() for p in folder.glob("runs/*/model.safetensors")},
        "tables": {path.name: path.read_bytes() for path in folder.glob("tables/[!.]*")},
    }


def column(table, name):
    return [row[table.header.index(name)] for row in table.rows]


def run_keys(folder):
    return set(read_results(folder).trainings)
