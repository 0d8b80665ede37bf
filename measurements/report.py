"""Cross-validates the model. Rewrites docs/accuracy.md, and the errors that `summary` uses."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from npuloop.kernels.catalogue.timed import timed_problem
from npuloop.tools.accuracy.fit import Sample, cross_validate, fit, priced_ns
from npuloop.tools.accuracy.pricing import Pricing, accuracies, step_accuracy
from npuloop.tools.accuracy.table import read_table

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "accuracy.md"
ERRORS = HERE.parent / "tools" / "traces" / "analysis" / "errors.toml"
FOLDS = 5
SOURCES = {"LLM": "test/st/level2", "AlexNet": "test/data/pytorch/text"}
"""For each capture, the source of the rows of ops.csv that were taken from it."""


def steps_table(pricing):
    """Return as Markdown how each step is predicted, with and without its capture in the fit."""
    measured = pricing.measured()
    everything = fit(pricing.chips, [sample for _, sample in measured])
    lines = [
        "| Step | Chip | Kernels | Fit | Priced | Error of the sum | Absolute errors |",
        "|---" * 7 + "|",
    ]
    for step, source in SOURCES.items():
        others = [s for row, s in measured if row.step != step and source not in row.cells[-1]]
        rows = [each for each in pricing.rows if each.row.step == step]
        for label, chips in (("left out", fit(pricing.chips, others)), ("in sample", everything)):
            result = step_accuracy((each.row, predicted_us(chips, each)) for each in rows)
            lines.append(
                f"| {step} | {rows[0].row.chip[6:]} | {result.measured_us / 1000:.1f} ms | {label} "
                f"| {result.priced:.0%} | {result.error:+.1%} | {result.absolute_error:.1%} |"
            )
    return "\n".join(lines)


def predicted_us(chips, priced):
    if not priced.solution:
        return None
    sample = Sample(priced.chip, priced.name, priced.solution.problem.stages, 0, priced.l2)
    return priced_ns(chips[priced.chip], sample) / 1000


def ratios_by_basis(pricing, predicted):
    """Return measured / predicted for each row, under a fit that knows as little as each basis."""
    samples = [sample for _, sample in pricing.measured()]
    ns = np.array([sample.ns for sample in samples])
    has_family = np.array(["910B" in sample.chip for sample in samples])
    by_chip = cross_validate(pricing.chips, samples, len(pricing.chips), lambda s: s.chip)
    by_operator = cross_validate(pricing.chips, samples, FOLDS, lambda s: s.operator)
    fitted = fit(pricing.chips, samples)
    estimated = []
    for each in pricing.rows:
        if each.sample and each.sample.plan.unit == "vector":
            problem = each.solution.problem
            plan = timed_problem("estimate", problem.chip, problem.inputs, problem.outputs).stages
            sample = each.sample._replace(operator="estimate", plan=plan)
            estimated.append(sample.ns / priced_ns(fitted[each.chip], sample))
    return {
        "modelled": ns / predicted,
        "extrapolated": (ns / by_chip)[has_family],
        "uncalibrated": ns / by_operator,
        "estimated": estimated,
    }


def errors_toml(ratios):
    lines = [
        "# Written by measurements/report.py. For each basis, the measured time of an operator",
        "# over the predicted one, at the 10th and the 90th percentile.",
    ]
    for basis, values in ratios.items():
        low, high = np.quantile(values, (0.1, 0.9))
        lines.append(f"{basis} = [{low:.2f}, {high:.2f}]")
    return "\n".join([*lines, ""])


def rewrite(name, text):
    pattern = rf"(?s)(<!-- {name} -->).*?(<!-- end -->)"
    PAGE.write_text(re.sub(pattern, rf"\1\n{text}\n\2", PAGE.read_text()))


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
    rows = [row for name in ("ops.csv", "steps.csv") for row in read_table(HERE / name).rows]
    pricing = Pricing(rows, lambda row: f"base/{row.chip[6:]}")
    measured = pricing.measured()
    predicted = cross_validate(pricing.chips, [sample for _, sample in measured], FOLDS)
    single = [(*pair, ns) for pair, ns in zip(measured, predicted, strict=True) if not pair[0].step]
    rewrite("steps", steps_table(pricing))
    rewrite("operators", table([(s.chip[5:], row.op, ns / s.ns) for row, s, ns in single]))
    plot([sample for _, sample, _ in single], [ns for *_, ns in single])
    ERRORS.write_text(errors_toml(ratios_by_basis(pricing, predicted)))
