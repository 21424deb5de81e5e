from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    """Plain text, never markup. The first `labels` columns hold names and the rest figures."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str] = field(default_factory=list)
    labels: int = 2


def points(gain: float, interval: tuple[float, float] | None) -> str:
    """A difference of fractions in points: `+1.2 [-0.3, +2.7]`."""
    bounds = f" [{100 * interval[0]:+.1f}, {100 * interval[1]:+.1f}]" if interval else ""
    return f"{100 * gain:+.1f}{bounds}"
