"""The chart of the race."""

from pathlib import Path

from matplotlib.figure import Figure
from pages import Row


def draw(table: list[Row], out: Path) -> None:
    """Two bars for each task: fulltilt, and the fastest peer with its published settings."""
    tasks: dict[str, dict[str, str]] = {}
    for title, who, _, median, *_ in table:
        if who == "fulltilt" or not who.endswith(("cache", "our recipe")):
            tasks.setdefault(title, {})[who] = median
    tasks = {title: medians for title, medians in tasks.items() if len(medians) > 1}
    if not tasks:
        return

    def seconds(median: str) -> float:
        return float(median.removeprefix("over "))

    figure = Figure(figsize=(7.5, 0.5 * len(tasks) + 0.6), layout="constrained")
    axes = figure.subplots()
    for row, medians in enumerate(tasks.values()):
        peer = min(medians.keys() - {"fulltilt"}, key=lambda who: seconds(medians[who]))
        longest = max(seconds(medians[who]) for who in ("fulltilt", peer))
        for who, offset, colour in (("fulltilt", -0.2, "#d9480f"), (peer, 0.2, "0.65")):
            bar = axes.barh(row + offset, seconds(medians[who]) / longest, 0.36, color=colour)
            axes.bar_label(bar, [f"{medians[who]} s, {who}"], padding=5, fontsize=9)
    machines = "; ".join(sorted({row[-1] for row in table if row[-1]}))
    axes.set_title(f"Wall time to the return ({machines})", loc="left", fontsize=10)
    axes.set_yticks(range(len(tasks)), list(tasks))
    axes.set(xticks=[], xlim=(0, 1.6), ylim=(len(tasks) - 0.5, -0.5))
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)
    figure.savefig(out, dpi=120)
