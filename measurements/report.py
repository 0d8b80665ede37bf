"""Rewrites the figures and the plot of docs/accuracy.md, by cross-validation on ops.csv."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

from npuloop.tools.accuracy.fit import cross_validate
from npuloop.tools.accuracy.pricing import Pricing, accuracies
from npuloop.tools.accuracy.table import read_table

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "accuracy.md"
FOLDS = 5


def table(results):
    """Return the errors as Markdown, from (chip, operator, predicted / measured) for each row."""
    chips = [*sorted({chip for chip, *_ in results}), "all"]
    cells = {
        (each.op, each.chip): f"{each.median:.0%} / {each.p90:.0%} ({each.rows})"
        for each in accuracies(results)
    }
    [*_, total] = accuracies(results)
    lines = [
        f"Over all {total.rows} rows the error is **{total.median:.1%}** at the median and "
        f"**{total.p90:.1%}** at the 90th percentile.\n",
        f"| Median / p90 (rows) | {' | '.join(chips[:-1])} |",
        "|---" * len(chips) + "|",
    ]
    for op in ["all", *sorted({op for _, op, _ in results})]:
        lines.append(f"| {op} | {' | '.join(cells.get((op, chip), '') for chip in chips[:-1])} |")
    return "\n".join(lines)


def plot(samples, predicted):
    """Save a scatter plot of predicted against measured durations, beside the page."""
    figure, axes = plt.subplots(figsize=(6.4, 6), layout="constrained")
    limits = 0.8, 40_000
    axes.fill_between(
        limits, [0.6 * e for e in limits], [1.4 * e for e in limits], color="0.9", label="±40%"
    )
    axes.plot(limits, limits, color="0.5", linewidth=0.8)
    for chip, marker in zip(sorted({sample.chip for sample in samples}), "so^Dx", strict=True):
        pairs = zip(samples, predicted, strict=True)
        points = [(sample.ns / 1000, ns / 1000) for sample, ns in pairs if sample.chip == chip]
        axes.scatter(
            *zip(*points, strict=True),
            14,
            marker=marker,
            alpha=0.7,
            label=chip.removeprefix("base/"),
        )
    axes.set(
        xscale="log",
        yscale="log",
        xlim=limits,
        ylim=limits,
        title="Operators, each held out of its fit",
    )
    axes.set(xlabel="measured (us)", ylabel="predicted (us)")
    axes.legend()
    figure.savefig(PAGE.with_suffix(".png"), dpi=100, metadata={"Software": None})


if __name__ == "__main__":
    pricing = Pricing(read_table(HERE / "ops.csv").rows, lambda row: f"base/{row.chip[6:]}")
    samples = [each.sample for each in pricing.rows]
    predicted = cross_validate(pricing.chips, samples, FOLDS)
    rows = zip(pricing.rows, samples, predicted, strict=True)
    figures = table(
        [(s.chip.removeprefix("base/"), each.row.op, ns / s.ns) for each, s, ns in rows]
    )
    PAGE.write_text(
        re.sub(r"(?s)(<!-- figures -->).*(<!-- end -->)", rf"\1\n{figures}\n\2", PAGE.read_text())
    )
    plot(samples, predicted)
