"""One dot for each workload: its speed against its fastest peer."""

from matplotlib.figure import Figure


def draw_chart(speedups, machine, path):
    """`speedups[suite][operation]` lists those of the operation's workloads."""
    names = [operation.replace("`", "") for operations in speedups.values() for operation in operations]
    figure = Figure(figsize=(8, 1.3 + 0.17 * len(names)), layout="constrained")
    axes, first = figure.subplots(), 0
    for suite, operations in speedups.items():
        dots = [(speedup, row) for row, each in enumerate(operations.values(), first) for speedup in each]
        axes.scatter(*zip(*dots, strict=True), s=22, alpha=0.8, label=suite, zorder=2)
        first += len(operations)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g} x")
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlabel=f"speed against the fastest peer, a dot for each workload\n{machine}", ylim=(len(names), -1))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
