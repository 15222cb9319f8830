"""The figure of ``metric.plot()``: the scalars of one result, or of a series."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, MaxNLocator


def plot_scalars(computed: Sequence[Mapping[str, Any]], keys: list[str], ax: Axes | None) -> tuple[Figure, Axes]:
    """Plot the `keys` of `computed` on `ax`: bars for one result, lines for several."""
    # MetricTracker.compute_all gives one dict of series.
    series = [
        [float(x) for item in computed for x in torch.as_tensor(item[key], device="cpu").view(-1)] for key in keys
    ]
    results = [dict(zip(keys, step, strict=True)) for step in zip(*series, strict=True)]
    if ax is None:
        from matplotlib import pyplot  # as in TorchMetrics, so that pyplot.show() shows it

        ax = pyplot.subplots(figsize=(9, max(3 * (len(results) > 1), 1 + 0.3 * len(keys))), layout="constrained")[1]
    if len(results) == 1:
        ax.bar_label(ax.barh(keys, [results[0][key] for key in keys], color="#0072B2"), fmt="%.3g", padding=3)
        ax.set_ylim(len(keys) - 0.5, -0.5)
        ax.update_datalim([(1, 0)])  # so that a small share has a short bar
        ax.margins(x=0.1)
    else:
        for index, key in enumerate(keys):
            ax.plot([result[key] for result in results], marker="os^"[index // 10 % 3], label=key)
        ax.set_xlabel("Step")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axis, set_scale = (ax.xaxis, ax.set_xscale) if len(results) == 1 else (ax.yaxis, ax.set_yscale)
    axis.set_label_text("Value")
    # A length or a count would flatten the shares.
    if len(keys) > 1 and any(abs(value) > 2 for result in results for value in result.values()):
        set_scale("symlog", linthresh=1, linscale=4)
        axis.set_major_locator(FixedLocator([-100, -10, *(n / 4 for n in range(-4, 5)), 2, 10, 100, 1e3, 1e4, 1e5]))
        axis.set_major_formatter("{x:g}")
        axis.set_label_text("Value (log scale beyond 1)")
        ax.autoscale_view()
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    return figure, ax
