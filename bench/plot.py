"""Plots the CSV file of a study, as a PNG file beside it:  plot.py docs/studies/NAME.csv"""

import csv
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Rows = list[dict[str, str]]


def plot_scaling(figure: Figure, rows: Rows) -> None:
    axes = figure.subplots()
    for route, marker in zip(dict.fromkeys(row["route"] for row in rows), "os^D", strict=False):
        workers, seconds, formula = (
            [float(row[column]) for row in rows if row["route"] == route]
            for column in ("workers", "seconds", "formula_seconds")
        )
        (line,) = axes.plot(workers, seconds, marker=marker, label=route)
        axes.plot(workers, formula, linestyle=":", color=line.get_color())
    axes.plot([], [], linestyle=":", color="grey", label="formula")
    axes.set_xticks(sorted({int(row["workers"]) for row in rows}))
    axes.set_ylim(bottom=0)
    axes.set_xlabel("workers (P)")
    axes.set_ylabel("seconds a round")
    axes.set_title(f"A model of {int(rows[0]['bytes']) >> 20} MiB on 100 Mbit/s links")
    axes.grid(alpha=0.3)
    axes.legend()


def plot_modes(curves: Axes, split: Axes, histogram: Axes, rows: Rows) -> None:
    """The last bar of the histogram takes all that lags further."""
    most_lag = 8
    cases = list(dict.fromkeys(row["case"] for row in rows))
    for place, case in enumerate(cases):
        accuracy, (times,), lags = (
            [(float(row["x"]), float(row["y"])) for row in rows if (row["case"], row["measure"]) == (case, measure)]
            for measure in ("accuracy", "computing and waiting", "staleness")
        )
        (line,) = curves.plot([x for x, _ in accuracy], [100 * y for _, y in accuracy], marker=".", label=case)
        split.barh(case, times[0], color="dimgrey", label="computing" if place == 0 else None)
        split.barh(case, times[1], left=times[0], color="lightgrey", label="waiting" if place == 0 else None)
        shares = [sum(y for x, y in lags if min(x, most_lag) == lag) for lag in range(most_lag + 1)]
        width = 0.8 / len(cases)
        places = [lag - 0.4 + (place + 0.5) * width for lag in range(most_lag + 1)]
        histogram.bar(places, shares, width, color=line.get_color(), label=case)
    curves.set(xlabel="seconds", ylabel="test accuracy, %", xlim=(0, None))
    split.set(xlabel="seconds of a mean worker")
    split.invert_yaxis()
    histogram.set(xlabel="clocks by which a read lagged", ylabel="share of reads")
    histogram.set_xticks(range(most_lag + 1), [*map(str, range(most_lag)), f"{most_lag}+"])
    for axes in (curves, split, histogram):
        axes.legend()


def plot_staleness(figure: Figure, rows: Rows) -> None:
    parts = list(dict.fromkeys(row["part"] for row in rows))
    figure.set_size_inches(12, 3.2 * len(parts))
    figure.suptitle("4 workers and a rotating straggler of 50 ms")
    for part, (curves, split, histogram) in zip(parts, figure.subplots(len(parts), 3, squeeze=False), strict=True):
        plot_modes(curves, split, histogram, [row for row in rows if row["part"] == part])


def plot_sharding(figure: Figure, rows: Rows) -> None:
    rows = [row for row in rows if row["workers"] != "1"]
    sets = list(dict.fromkeys(row["data"] for row in rows))
    figure.set_size_inches(14, 2.8)
    figure.suptitle("Test accuracy with 12 asynchronous workers; a dot for each seed")
    for data, axes in zip(sets, figure.subplots(1, len(sets), sharey=True), strict=True):
        for row in rows:
            if row["data"] == data:
                axes.plot(100 * float(row["test_accuracy"]), row["method"], "o", color="C0", alpha=0.3, markersize=5)
        axes.set(title=data, xlabel="%")
        axes.grid(alpha=0.3)
    figure.axes[0].invert_yaxis()


def plot_ssp(figure: Figure, rows: Rows) -> None:
    parts = list(dict.fromkeys((row["workload"], row["straggler"]) for row in rows))
    figure.set_size_inches(12, 2.5 * len(parts))
    figure.suptitle("4 workers and 2 shards on 100 Mbit/s links")
    for part, (by_time, by_clocks, split) in zip(parts, figure.subplots(len(parts), 3, squeeze=False), strict=True):
        for place, case in enumerate(dict.fromkeys(row["case"] for row in rows)):
            clocks, seconds, objective, waiting = (
                [
                    float(row[column])
                    for row in rows
                    if (row["workload"], row["straggler"], row["case"]) == (*part, case)
                ]
                for column in ("clocks", "seconds", "objective", "wait_fraction")
            )
            by_time.plot(seconds, objective, marker=".", label=case)
            by_clocks.plot(clocks, objective, marker=".")
            computing = seconds[-1] * (1 - waiting[-1])
            split.barh(case, computing, color="dimgrey", label="computing or delayed" if place == 0 else None)
            split.barh(
                case,
                seconds[-1] - computing,
                left=computing,
                color="lightgrey",
                label="waiting" if place == 0 else None,
            )
        by_time.set(title=f"{part[0]}, with {part[1]}", xlabel="seconds", ylabel="objective", xlim=(0, None))
        by_clocks.set(xlabel="clocks", xlim=(0, None))
        split.set(xlabel="seconds of a mean worker")
        split.invert_yaxis()
    figure.axes[0].legend()
    figure.axes[5].legend(loc="lower right")


def plot_losses(axes: Axes, rows: Rows, along: str, scale: float, colours: dict[str, str]) -> None:
    """The first fifth is left out, or its fall would hide the differences at the end."""
    start = max(float(row["samples"]) for row in rows) / 5
    for case in dict.fromkeys(row["case"] for row in rows):
        points = [row for row in rows if row["case"] == case and float(row["samples"]) >= start]
        x, y = ([float(point[column]) for point in points] for column in (along, "loss"))
        axes.plot([scale * each for each in x], y, color=colours[case], label=case)
    axes.grid(alpha=0.3)


def plot_quality(figure: Figure, rows: Rows) -> None:
    tokens_in_a_sample = 32
    cases = dict.fromkeys(row["case"] for row in rows if row["case"] != "ddp")
    colours = {"ddp": "black"} | {case: f"C{at}" for at, case in enumerate(cases)}
    panels = list(dict.fromkeys((row["part"], row["workers"]) for row in rows))
    lines = -(-len(panels) // 3)
    figure.set_size_inches(12, 2.8 * lines)
    figure.suptitle("Held-out loss in nats, for the first seed")
    for at, (part, workers) in enumerate(panels):
        axes = figure.add_subplot(lines, 3, at + 1)
        by_tokens = "samples", tokens_in_a_sample / 1000, "thousands of tokens"
        along, scale, label = ("seconds", 1, "seconds") if part == "straggler" else by_tokens
        plot_losses(
            axes, [row for row in rows if (row["part"], row["workers"]) == (part, workers)], along, scale, colours
        )
        title = "transformer with a straggler" if part == "straggler" else part
        axes.set(title=f"{title}, {workers} workers", xlabel=label)
        if at % 3 == 0:
            axes.legend(fontsize="small", ncols=2)


STUDIES = {
    "quality": plot_quality,
    "scaling": plot_scaling,
    "sharding": plot_sharding,
    "ssp": plot_ssp,
    "staleness": plot_staleness,
}


def main(path: Path) -> None:
    figure = plt.figure(figsize=(6.4, 4), layout="constrained")
    with path.open(newline="") as file:
        STUDIES[path.stem](figure, list(csv.DictReader(file)))
    figure.savefig(path.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
