"""The README's chart: a bar for each headline workload."""

from matplotlib.figure import Figure

FASTER, SLOWER = "#2a7ab0", "#d1763a"


def draw_chart(speedups, machine, path):
    """`speedups` maps a workload's label and its peer to our speed as a multiple of that peer's."""
    figure = Figure(figsize=(8, 0.9 + 0.42 * len(speedups)), layout="constrained")
    axes, values = figure.subplots(), list(speedups.values())
    colours = [FASTER if value >= 1 else SLOWER for value in values]
    axes.barh([f"{label}\nagainst {peer}" for label, peer in speedups], values, 0.6, color=colours)
    for row, value in enumerate(values):
        axes.text(0.03, row, f"{value:.2f} x", va="center", color="white", weight="bold")
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set_xticks([1], ["the peer's speed"])
    axes.set_title(f"Our speed against CUDA kernels (longer is faster)\n{machine}", fontsize=10)
    axes.tick_params(length=0, labelsize=9)
    axes.spines[:].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=110)
