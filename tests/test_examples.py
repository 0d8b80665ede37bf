import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def output(name):
    result = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_captured_graph():
    assert output("captured_graph.py").count("matches numpy") == 4


def test_data_parallel():
    serial, overlapped = re.findall(r"([\d.]+) ms, (\d+)%", output("data_parallel.py"))
    assert float(overlapped[0]) < float(serial[0])
    assert (serial[1], int(overlapped[1]) > 60) == ("0", True)


def test_batching_server():
    report = r"18 right answers in (\d+) batches; (\d) clients hung up; 0 findings\n"
    batches, hung_up = map(int, re.fullmatch(report, output("batching_server.py")).groups())
    assert batches < 18
    assert hung_up > 0


def test_find_overflow():
    assert output("find_overflow.py").count("matmul4, after 12 that are fine") == 2
