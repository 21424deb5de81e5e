"""Small defects in large images."""

from tables import shown, stored, table

SETS = {
    "commutators": "Commutators",
    "roads": "Roads, another state",
    "frames": "Generated 2048 px frames",
    "strips": "Generated 16:1 strips",
    "kinds": "Generated, two kinds of defect",
}
ROWS = {
    "whole": "labels, whole image",
    "default": "labels",
    "points": "labels, a point on each defective image",
    "boxes": "labels, every box",
    "points, updated": "points, and 50 field labels with points",
    "boxes, updated": "boxes, and 50 field labels with boxes",
    "good": "16 good images",
}


@shown
def defect_figures() -> str:
    results, rows = stored("defects"), []
    for name, title in SETS.items():
        for row, source in ROWS.items():
            if found := results.get(f"{name}/{row}"):
                keys = "auroc", "balanced_accuracy", "false_alarms", "on_defect"
                shares = [f"{100 * found[key]:.1f}" if key in found else "" for key in keys]
                rows.append([title, source, f"{found.get('tiles', 0):.0f}", *shares])
    header = ["Set", "Learnt from", "Tiles", "AUROC", "Balanced", "False alarms", "On the defect"]
    return table(header, rows, text=2)


@shown
def defect_costs() -> str:
    results = stored("defect_costs")
    whole, *tiled = results["seconds"].items()
    rows = [["A road frame, read whole by both encoders", f"{whole[1]:.2f} s", "1.0"]]
    rows += [[f"As {name}", f"{x:.2f} s", f"{x / whole[1]:.1f}"] for name, x in tiled]
    rows += [["Peak memory of training on 1,000 frames", f"{results['megabytes']:,} MB", ""]]
    return table(["What", "Measured", "Ratio"], rows)
