"""Plots the CSV file of a study, as a PNG file beside it:  plot.py docs/studies/NAME.csv"""

import csv
import sys
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

Rows = list[dict[str, str]]


def plot_scaling(axes: Axes, rows: Rows) -> None:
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


STUDIES = {"scaling": plot_scaling}


def main(path: Path) -> None:
    figure, axes = plt.subplots(figsize=(6.4, 4), layout="constrained")
    with path.open(newline="") as file:
        STUDIES[path.stem](axes, list(csv.DictReader(file)))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
