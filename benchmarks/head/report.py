"""Results -> JSON, Markdown tables and a chart."""

import torch
from matplotlib.figure import Figure

from benchmarks.head.cases import CASES
from benchmarks.head.contenders import CONTENDERS
from benchmarks.results import hardware, table, write

MIB = 2**20
COLUMNS = {
    "median, ms": lambda row: f"{row['median_seconds'] * 1000:,.1f}",
    "runs": lambda row: len(row["seconds"]),
    "x products": lambda row: f"{row['over_products']:.2f}",
    "x megatron_rl": lambda row: f"{row['over_ours']:.2f}",
    "extra MiB a rank": lambda row: f"{row['extra_bytes'] / MIB:,.0f}" if "extra_bytes" in row else "",
    "relative error": lambda row: (
        f"{row['error']:.0e}{'' if row['agrees'] else ' DISAGREES'}" if "error" in row else ""
    ),
}


def write_all(out, results):
    shape, rows = results["shape"], results["rows"]
    heading = "{tokens:,} tokens, hidden {hidden:,}, vocabulary {vocab:,}, {dtype}".format(**shape)
    groups = {}
    for row in rows:
        if "seconds" in row:
            groups.setdefault(f"{CASES[row['case']].title}, TP {row['tp']}", []).append(row)
    paragraphs = [f"{heading}; forward and backward."]
    for title, group in groups.items():
        cells = [[_title(row), *(cell(row) for cell in COLUMNS.values())] for row in group]
        paragraphs += [f"### {title}", table(["", *COLUMNS], cells)]
    skipped = dict.fromkeys(f"- Skipped {_title(row)}: {row['skipped']}" for row in rows if "skipped" in row)
    write(out, "head", results, *paragraphs, *_notes(shape, rows), "\n".join(skipped))
    _chart(groups, f"{heading}\n{hardware()}").savefig(out / "head.png", dpi=110)


def _title(row):
    return CONTENDERS[row["contender"]].title


def _notes(shape, rows):
    row_mib = shape["hidden"] * getattr(torch, shape["dtype"]).itemsize / MIB
    for row in rows:
        if "extra_bytes_at_10x" in row:
            large, growth = row["extra_bytes_at_10x"] / MIB, (row["extra_bytes_at_10x"] - row["extra_bytes"]) / MIB
            yield (
                f"At 10x the tokens megatron_rl takes {large:,.0f} MiB, a growth of {growth:,.0f} MiB. The gradient "
                f"of the added hidden states alone is {9 * shape['tokens'] * row_mib:,.0f} MiB."
            )
    yield (
        "Extra memory is the peak beyond the inputs and a float32 `main_grad`, where every contender's weight gradient "
        f"ends. Peers first hand that gradient to autograd, which counts ({shape['vocab'] * row_mib:,.0f} MiB at "
        "TP 1); Megatron's `gradient_accumulation_fusion`, which needs Apex and is off here, would spare that."
    )
    yield (
        "Peers with cross-entropy in their name compute no entropy, and are checked against our `cross_entropy`. Peers "
        "get every token, with `ignore_index` where they take it; the products cover the loss tokens alone. The JSD "
        "is checked against plain torch on a small problem."
    )


def _chart(groups, heading):
    heights = [len(group) + 1 for group in groups.values()]
    figure = Figure(figsize=(11, 0.8 + 0.3 * sum(heights) + 0.4 * len(groups)), layout="constrained")
    figure.suptitle(heading)
    grid = figure.subplots(len(groups), 2, sharex="col", sharey="row", squeeze=False, height_ratios=heights)
    for (title, group), (time_axes, memory_axes) in zip(groups.items(), grid, strict=True):
        _bars(time_axes, group, "over_products", 1, "{:.2f}x", title)
        _bars(memory_axes, group, "extra_bytes", MIB, "{:,.0f} MiB", "")
        time_axes.invert_yaxis()
    grid[-1, 0].set_xlabel("Time over that of the matrix products")
    grid[-1, 1].set_xlabel("Extra memory a rank")
    return figure


def _bars(axes, group, key, unit, label, title):
    colours = [{"ours": "#2a7d4f", "products": "#444444"}.get(row["contender"], "#a9b4c2") for row in group]
    bars = axes.barh([_title(row) for row in group], [row.get(key, 0) / unit for row in group], color=colours)
    axes.bar_label(bars, [label.format(row[key] / unit) if key in row else "" for row in group], padding=3)
    axes.set_title(title, loc="left", fontsize=10)
    axes.set_xticks([])
    axes.margins(x=0.25)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
