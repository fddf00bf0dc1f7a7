"""The chart of benchmarks/repairs.py."""

import statistics

import torch

LABELS = {
    "_scaled_dot_product_flash_attention_for_cpu": "attention",
    "_scaled_dot_product_flash_attention_for_cpu_backward": "attention, backward",
}
BATCHES = (("batch 64", "#e69f00", "s"), ("batch 1024", "#0072b2", "o"))


def draw(results, path):
    """`results` has, for each op, the speed-ups on small rows at both batch sizes, then on large rows."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    names = sorted(results, key=lambda name: results[name][1])
    figure = Figure(figsize=(9, 1.6 + 0.22 * len(names)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True, sharex=True)
    for panel, title, first in zip(
        panels, ("Small rows (4 by 4)", "Large rows (64 by 64)"), (0, 2), strict=True
    ):
        for column, (label, color, marker) in enumerate(BATCHES, first):
            ratios = [results[name][column] for name in names]
            legend = f"{label}: geometric mean {statistics.geometric_mean(ratios):.1f}"
            panel.plot(ratios, range(len(names)), marker, color=color, markersize=5, label=legend)
        panel.axvline(1, color="0.2", linewidth=1)
        panel.set(title=title, xscale="log", ylim=(-0.7, len(names) - 0.3))
        panel.set_xticks([1, 2, 5, 10, 20, 50, 100], ["1", "2", "5", "10", "20", "50", "100"])
        panel.minorticks_off()
        panel.grid(color="0.9")
        panel.spines[:].set_visible(False)
        panel.tick_params(length=0)
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.04), frameon=False)
    short = [name.removeprefix("aten::") for name in names]
    panels[0].set_yticks(range(len(names)), [LABELS.get(name, name) for name in short], fontsize=9)
    version = torch.__version__.partition("+")[0]
    figure.suptitle(f"Times faster than vmap's fallback (torch {version}, one CPU thread)", fontweight="bold")
    # Text stays text, and the ids stay the same, so that the file is small and its diffs are too.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "repairs"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
