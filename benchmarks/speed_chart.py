"""The chart of speed beside the peers."""

from pathlib import Path

from matplotlib.figure import Figure
from pages import Row


def draw(table: list[Row], out: Path) -> None:
    workloads: dict[str, dict[str, float]] = {}
    for title, who, rate, *_ in table:
        workloads.setdefault(title, {})[who] = float(rate.split()[0].replace(",", ""))
    heights = [len(rates) for rates in workloads.values()]
    figure = Figure(figsize=(7.5, 0.27 * sum(heights) + 0.4 * len(heights)), layout="constrained")
    panels = figure.subplots(len(workloads), height_ratios=heights, squeeze=False)[:, 0]
    for axes, (title, rates) in zip(panels, workloads.items(), strict=True):
        colours = [
            "#d9480f" if who == "fulltilt" else "#f4a582" if "fulltilt" in who else "0.65"
            for who in rates
        ]
        bars = axes.barh(list(rates), rates.values(), color=colours)
        axes.bar_label(bars, fmt="{:,g}", padding=4)
        axes.set_title(f"{title}: steps a second", loc="left", fontsize=10, fontweight="bold")
        axes.set(xticks=[], xlim=(0, 1.12 * max(rates.values())))
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(out, dpi=120)
