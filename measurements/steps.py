"""Sums up a profiler's kernel_details.csv as rows for steps.csv: python steps.py NAME CHIP FILE.

Kernels with the same type and shapes, which found the same in L2, become one row.
"""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from npuloop.tools.accuracy.pricing import Pricing
from npuloop.tools.accuracy.table import read_table

if __name__ == "__main__":
    name, chip, path = sys.argv[1:]
    groups = defaultdict(list)
    for each in Pricing(read_table(Path(path)).rows, lambda row: f"base/{chip}").rows:
        if each.row.duration_us and not each.row.is_collective:
            groups[each.row.kernel, each.l2].append(each.row.duration_us)
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for ((type, *tensors), l2), times in groups.items():
        sides = [side for text in tensors for side in text.split(" -> ")]
        mean = f"{statistics.fmean(times):.2f}"
        writer.writerow([name, f"Ascend{chip}", type, *sides, *l2, len(times), mean])
