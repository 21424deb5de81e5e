"""The results of experiments/speed.py, latency.py, labelling_page.py and memory.py."""

from tables import shown, stored, table


@shown
def cpu_speed() -> str:
    results, seconds = stored("speed-cpu"), stored("latency")
    steps = results["steps"]

    def rate(what: str, item: str, ours: str, rival: str, words: str) -> list[str]:
        a, b = results[item][ours], results[item][rival]
        return [what, words, f"{a:.3g}/s", f"{b:.3g}/s", f"{a / b:.2f}"]

    def time(what: str, ours: float, theirs: float, words: str) -> list[str]:
        return [what, words, f"{ours:.3g} s", f"{theirs:.3g} s", f"{ours / theirs:.2f}"]

    def step(what: str, name: str) -> list[str]:
        return time(what, steps[name], steps["erm"], "an ERM step")

    def answer(what: str, name: str) -> list[str]:
        return time(what, seconds[name], seconds["forward"], "the bare forward pass")

    rows = [
        rate("ERM at 64 px", "training", "anyshift", "baseline", "a usual torchvision loop"),
        rate("ERM at 64 px", "training", "anyshift", "ready-made", "a loop on ready tensors"),
        rate("Input pipeline at 224 px", "pipeline", "anyshift", "baseline", "a `DataLoader`"),
        step("An L2GP step", "l2gp"),
        step("The same with `l2gp.every=4`", "l2gp-every-4"),
        step("An IAI step", "iai"),
        rate("TTBN", "ttbn", "ttbn", "none", "no adapter"),
        rate("SigLIP's features in int8", "features", "int8", "float32", "float32"),
        answer("`model.predict` on a PIL image", "picture"),
        answer("`model.predict` on a file", "file"),
        answer("A request to the server", "request"),
        answer("A request on a named stream", "stream"),
        time(
            "`anyshift predict` on 300 cached images",
            seconds["predict"],
            seconds["import"],
            "importing torch and timm",
        ),
    ]
    return table(["What", "Compared with", "anyshift", "Baseline", "Ratio"], rows, text=2)


@shown
def next_picture() -> str:
    rows = [
        [size.replace(" ", " × "), *(f"{ms:.0f} ms" for ms in times.values())]
        for size, times in stored("labelling-page")["ms"].items()
    ]
    return table(["Pixels", "Median", "95th percentile", "Longest"], rows)


@shown
def serving_load() -> str:
    found = stored("serving")
    row = [f"{found[key]:,}" for key in ("right", "refused", "wrong")]
    row += ["yes" if found["counters_agree"] else "no"]
    row += [", ".join(f"{value:.0f}" for value in found["resident_mb_by_quarter"])]
    header = ["Answered right", "Refused right", "Wrong", "Counters and log agree"]
    return table([*header, "MB in each quarter"], [row], text=0)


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
