"""Draws docs/performance.svg from the summary table of docs/performance.md."""

import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
ROW = re.compile(r"^\| \[(.+)\]\(#.+\) \| (.+) \| ([\d.]+) \|$", re.MULTILINE)


def main():
    rows = ROW.findall(PAGE.read_text())
    figure = Figure((8, 0.9 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{work}\nagainst {peers.replace('The ', 'the ')}" for work, peers, _ in rows]
    bars = axes.barh(labels, [float(ratio) for *_, ratio in rows], color="#1d5fd1", height=0.6)
    axes.bar_label(bars, [ratio for *_, ratio in rows], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.tick_params("y", length=0, labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("times as fast (1 is a tie)")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": PAGE.name}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
