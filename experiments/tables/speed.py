"""The results of experiments/speed.py, latency.py and memory.py."""

from tables import shown, stored, table


def _aim(value: float, sign: str, bound: float, unit: str = " ×") -> list[str]:
    met = value >= bound if sign == "≥" else value <= bound
    return [f"{value:.2f}{unit}", f"{sign} {bound:g}" + ("" if met else ", **missed**")]


@shown
def cpu_speed() -> str:
    results = stored("speed-cpu")
    steps = results["steps"]

    def rate(what: str, item: str, ours: str, rival: str, words: str, aim: float) -> list[str]:
        a, b = results[item][ours], results[item][rival]
        return [what, words, f"{a:.3g}/s", f"{b:.3g}/s", *_aim(a / b, "≥", aim)]

    def step(what: str, name: str, aim: float) -> list[str]:
        a, b = steps[name], steps["erm"]
        return [what, "an ERM step", f"{a:.2f} s", f"{b:.2f} s", *_aim(a / b, "≤", aim)]

    adapted, plain = (1000 / results["ttbn"][name] for name in ("ttbn", "none"))
    ttbn = [f"{adapted:.1f} ms", f"{plain:.1f} ms", *_aim(adapted / plain, "≤", 1.3)]
    start = results["start"]["help"]
    rows = [
        rate("ERM at 64 px", "training", "anyshift", "baseline", "the peers' loop", 1.2),
        rate("", "training", "anyshift", "ready-made", "ready-made tensors", 0.92),
        rate("Input pipeline at 224 px", "pipeline", "anyshift", "baseline", "their loader", 2),
        step("An exact L2GP step", "l2gp", 5.5),
        step("With `l2gp.every=4`", "l2gp-every-4", 2.5),
        step("An IAI step", "iai", round(1.15 * steps["iai-arithmetic"], 2)),
        ["TTBN, an image", "unfused batch norm", *ttbn],
        rate("SigLIP's features in int8", "features", "int8", "float32", "eager float32", 1.6),
        ["`anyshift --help`", "", f"{start:.2f} s", "", "", _aim(start, "≤", 0.3)[1]],
    ]
    return table(["What", "Beside", "anyshift", "Baseline", "Ratio", "Aim"], rows, text=2)


@shown
def latency() -> str:
    seconds = stored("latency")

    def row(what: str, name: str, rival: str, aim: float) -> list[str]:
        ours, theirs = seconds[name], seconds[rival]
        return [what, f"{ours:.3g} s", f"{theirs:.3g} s", *_aim(ours / theirs, "≤", aim)]

    rows = [
        row("`model.predict` on a PIL image", "picture", "forward", 1.15),
        row("`model.predict` on a file, which it caches", "file", "forward", 1.15),
        row("A request to the server", "request", "forward", 1.15),
        row("A request on a named stream", "stream", "forward", 1.15),
        row("`anyshift predict` on 300 cached images", "predict", "import", 2),
    ]
    return table(["What", "anyshift", "Baseline", "Ratio", "Aim"], rows)


@shown
def training_memory() -> str:
    peaks = stored("memory")["training"]
    cases = sorted((int(key.split()[1]), peak, key.split()[0]) for key, peak in peaks.items())
    rows = [
        [f"`{name}`", size, f"{peak:,}", f"{peak / peaks[f'erm {size}']:.1f}"]
        for size, peak, name in cases
    ]
    return table(["Method", "Pixels", "MB", "× ERM"], rows)


@shown
def predicting_memory() -> str:
    peaks = stored("memory")["predicting"]
    rows = [[f"{int(n):,}" for n in (*key.split(), peak)] for key, peak in peaks.items()]
    return table(["Images", "Pixels", "MB"], rows, text=0)
