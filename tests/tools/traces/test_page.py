"""The timeline page in real browsers. What it shows is checked against the trace's own figures."""

import re
import time

import numpy as np
import pytest
from selenium.webdriver import Keys

import npuloop as npu
from npuloop.scheduler.trace.model import MemoryChange
from npuloop.tools.demos import race

from . import browser, profiles
from .test_exports import NASTY
from .test_exports import trace as nasty_trace  # noqa: F401
from .test_ranks import job, overlapped

UNITS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}
PAN = """
const [done, times] = [arguments[0], []];
const frame = (now) => {
  times.push(now);
  const key = times.length % 8 < 4 ? "a" : "d";
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  times.length > 120 ? done(times) : requestAnimationFrame(frame);
};
requestAnimationFrame(frame);
"""


@pytest.fixture(
    scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)]
)
def driver(request):
    if not (started := browser.start(request.param)):
        pytest.skip(f"{' and '.join(browser.PROGRAMS[request.param])} are needed")
    yield started
    started.quit()


@pytest.fixture
def show(driver, tmp_path):
    def export_and_open(trace, **options):
        trace.export(tmp_path / "page.html")
        return browser.Page(driver, tmp_path / "page.html", **options)

    return export_and_open


def about(ns):
    """The page shows four digits."""
    return pytest.approx(ns, rel=1e-3)


def time_in(text):
    number, unit = re.search(r"([\d.]+) (ns|us|ms|s)\b", text).groups()
    return float(number) * UNITS[unit]


def middle(span):
    return (span.start_ns + span.end_ns) // 2


def pipeline(matmul_us=400):
    with npu.Simulation(values=False) as sim:
        dev = npu.get_device()
        up, run, x = dev.stream("up"), dev.stream("run"), dev.empty(2**23, "i1")
        source = npu.pinned(np.broadcast_to(np.int8(1), x.shape))
        for _ in range(3):
            with npu.annotate("step"), npu.annotate("inner"):
                up.memcpy(x, source)
                run.wait(up)
                run.task("matmul", matmul_us, reads=[x])
                run.task("norm", 150)
                run.synchronize()
            npu.host_work(300)
        run.task("tail", 100)
    return sim.trace


def test_sixteen_ranks_fold_hide_and_pin(show):
    with npu.Simulation(devices=16, values=False) as sim:
        for rank in range(16):
            dev = npu.get_device(rank)
            dev.stream("run").task(f"work{rank}", 1000, writes=[dev.empty(64, "f4")])
    page = show(sim.trace)
    assert page.label("Device 0, run")
    assert (page.label("Device 9") is None, page.label("Device 9, run")) == (False, None)
    page.run("document.getElementById('scroller').scrollTop = 1000")
    page.settle()
    page.click(".row .name", "Device 15")
    page.use_tool("Device 15, run", "pin")
    page.run("document.getElementById('scroller').scrollTop = 0")
    page.settle()
    page.mouse(page.point("Device 15, run", middle(sim.trace.select(name="work15")[0])))
    assert page.heading == "work15 (kernel on Device 15, run)"
    page.use_tool("Device 0, memory", "hide")
    assert page.label("Device 0, memory") is None
    page.click("#unhide", "Show 1 hidden")
    assert page.label("Device 0, memory")


def test_a_finding_marks_the_two_racing_tasks(show):
    sim = npu.Simulation(check="collect")
    sim.run(race.pipeline, False)
    page = show(sim.trace)
    page.click(".finding", "race")
    read, write = sim.trace.select(name="mul")[0], sim.trace.select(stream="copy", kind="copy")[2]
    innocent = sim.trace.select(stream="copy", kind="copy")[1]
    assert page.facts()["fix"] == f"{sim.findings[0].fix} Copy"
    x, y = page.point("Device 0, copy", innocent.end_ns - 10_000)
    assert page.look_at((x, y)) is None, "an innocent task is dimmed"
    assert page.look_at(page.point("Device 0, copy", write.end_ns - 10_000)) == "copy"
    page.click("#details button", "Copy")
    page.find("#details button", "Copied")
    page.press(Keys.ESCAPE)
    assert page.look_at((x, y)) == "copy"
    for role, span in (("read", read), ("write", write)):
        page.click(".finding", "race")
        page.click("#details dd .link", page.facts()[role])
        assert time_in(page.facts()["time"].rpartition("from")[2]) == about(span.start_ns)


def test_a_range_and_a_pair_are_measured(show):
    trace = pipeline()
    page = show(trace)
    first, second, _ = trace.select(name="matmul")
    page.mouse(*page.points("Device 0, run", middle(first), middle(second)))
    _, start_ns, end_ns, _ = page.address()["select"].split("_")
    window = trace.summary(start_ns=int(start_ns), end_ns=int(end_ns))
    assert time_in(page.heading) == about(window.duration_ns)
    assert window.duration_ns == pytest.approx(second.start_ns - first.start_ns, rel=0.01)
    shown = {row[0]: (int(row[2]), time_in(row[3])) for row in page.table() if row[1] == "kernel"}
    assert shown == {
        t.name: (t.count, about(t.total_ns)) for t in window.tasks if t.kind == "kernel"
    }
    page.click("#details th button", "name")
    assert [row[0] for row in page.table()] == ["matmul", "norm", "wait"]
    page.mouse(page.point("Device 0, run", middle(first)))
    page.mouse(page.point("Device 0, run", middle(second)), key=Keys.SHIFT)
    assert page.heading.endswith("between")
    assert time_in(page.heading) == about(second.start_ns - first.end_ns)


def test_a_collective_names_the_late_rank_and_walks_the_path(show):
    trace = overlapped(slow_rank=2)
    page = show(trace, size=(1366, 900))
    own, late = (trace.select(kind="collective", device=rank)[2] for rank in (0, 2))
    x, y = page.point("Rank 0, comm", own.start_ns + 200_000)
    assert page.look_at((x, y + 7)) != "critical", "its waiting is not on the path"
    page.mouse((x, y))
    facts = page.facts()
    assert facts["late rank"].startswith("Rank 2, by ")
    assert time_in(facts["late rank"]) == about(late.start_ns - own.start_ns)
    assert time_in(facts["transfer"]) == about(own.cost.ns)
    path = trace.explain().critical_path
    at = next(at for at, each in enumerate(path) if each.end_ns == own.end_ns)
    page.click("#details button", "Back")
    assert page.heading == f"{path[at - 1].name} (kernel on Rank 2, run)"
    page.click("#details button", "Forward")
    page.press(".")
    assert page.heading.startswith(path[at + 1].name)


def test_an_idle_gap_has_its_cause_line_and_gain(show):
    trace = pipeline()
    page = show(trace)
    idle = {(each.stream, each.cause): each for each in trace.explain().idle}
    start_ns, end_ns = (blocked := idle["up", "blocked"]).gaps[0]
    page.mouse(page.point("Device 0, up", (start_ns + end_ns) // 2))
    facts = page.facts()
    assert time_in(page.heading) == about(end_ns - start_ns)
    assert facts["cause"].startswith("The host was blocked")
    assert facts["line"] == f"{blocked.site}  run.synchronize()"
    assert time_in(facts["a fix gains"]) == pytest.approx(blocked.gain_ns, rel=0.005)
    page.mouse(page.point("Device 0, run", sum(idle["run", "event"].gaps[1]) // 2))
    assert page.facts()["waited for"] == "memcpy on Device 0, up"
    busy = trace.select(stream="run").busy_ns / trace.duration_ns
    assert page.label("Device 0, run").text.endswith(f"{busy:.0%} / {1 - busy:.0%}")


def test_a_short_peak_of_memory_is_drawn_and_reached(show):
    with npu.Simulation(values=False) as sim:
        dev = npu.get_device()
        weights = dev.empty(2**24, "i1")
        dev.stream("run").task("long", 2_000_000, writes=[weights])
        npu.host_work(1_000_000)
        scratch = dev.empty(2**30, "i1")
        npu.host_work(10)
        scratch.free()
        npu.host_work(900_000)
    page = show(sim.trace)
    peak_ns = sim.trace.memory[1].ns
    x, y = page.point("Device 0, memory", peak_ns)
    assert "memory" in [page.look_at((x + by, y - 8)) for by in (-1, 0, 1)]
    page.mouse((x - 100, y))
    small, large = (change.bytes for change in sim.trace.memory[:2])
    assert page.heading.startswith(f"{small >> 20} MiB in use")
    assert page.table() == [["weights", f"{small >> 20} MiB"]]
    page.click("#details button", "Go to the peak")
    assert page.table() == [
        ["scratch", f"{large / 2**30:.4g} GiB"],
        ["weights", f"{small >> 20} MiB"],
    ]
    assert page.view()[0] < peak_ns < page.view()[1]


def test_every_match_is_lit_however_short(show):
    with npu.Simulation(values=False) as sim:
        run = npu.get_device().stream("run")
        for number in range(4000):
            run.task("needle" if number % 400 == 200 else "hay", 1 if number % 400 == 200 else 50)
    page = show(sim.trace)
    page.find("#search").send_keys("Needle ")
    page.settle()
    needles = sim.trace.select(name="needle")
    assert page.texts("#matches") == ["10 found, 10 us in all"]
    for x, y in page.points("Device 0, run", *map(middle, needles)):
        assert "match" in [page.look_at((x + by, y)) for by in range(-2, 3)]
    page.press(Keys.ENTER, Keys.ENTER)
    assert page.view() == (needles[1].start_ns - 1000, needles[1].end_ns + 1000)


def test_a_profiles_kernel_has_its_shapes_and_links_both_ways(show, tmp_path):
    profiles.write_text(tmp_path)
    page = show(npu.Trace.load(tmp_path))
    page.find("#search").send_keys("64,64", Keys.ENTER)
    facts = page.facts()
    assert (facts["shapes"], facts["operator"], facts["line"]) == (
        "64,64;64,64 -> 64,64", "aten::mm", "train.py:31",
    )  # fmt: skip
    page.click("#details .link", "aclopCompileAndExecute")
    assert page.heading.startswith("AscendCL@aclopCompileAndExecute")
    page.click("#details .link", "MatMul1")
    assert page.heading == "MatMul1 (kernel on Device 0, stream 2)"


def test_a_kernels_pipes(show, cli, tmp_path):
    cli("demo", "kernel")
    trace = npu.Trace.load(tmp_path / "kernel.npt")
    page = show(trace)
    [kernel] = trace.select(kind="kernel")
    page.mouse(page.point("Device 0, default", middle(kernel)))
    busiest = max(trace.summary().pipes, key=lambda use: use.busy_ns)
    bound = page.find("#details p", "Bound by").text
    assert f"Bound by {busiest.core}.{busiest.pipe}" in bound
    assert time_in(bound) == about(busiest.busy_ns)
    page.click("#details button", "Open its pipes")
    canvas = "return document.getElementById('canvas').toDataURL()"
    with_arrows = page.run(canvas)
    page.click("#arrows")
    assert page.run(canvas) != with_arrows
    for pipe, look in (("mte2", "copy"), ("v", "kernel"), ("mte3", "store")):
        span = next(s for s in trace.spans if trace.lanes[s.lane].name == f"vector0.{pipe}")
        x, y = page.point(f"Device 0: pipes, vector0.{pipe}", middle(span))
        assert page.look_at((x, y - 7)) == look


def test_the_address_holds_the_view(show):
    trace = pipeline()
    page = show(trace)
    page.mouse(page.point("Device 0, run", middle(trace.select(name="norm")[1])))
    page.press("w", "w", "w", "d")
    page.use_tool("Device 0, up", "pin")
    page.find("#search").send_keys("mat")
    address, facts = page.address(), page.facts()
    again = show(trace, fragment=page.run("return location.hash"))
    assert again.view()[1] - again.view()[0] == pytest.approx(0.343 * trace.duration_ns, rel=0.01)
    assert (again.address(), again.facts()) == (address, facts)
    assert again.texts("#matches")[0].startswith("3 found")
    damaged = show(trace, fragment="#from=x&to=1e999&select=span_99999&pinned=-1_x")
    assert damaged.view() == (0, trace.duration_ns)


def test_the_keyboard_alone(show):
    trace = pipeline()
    page = show(trace)
    for _ in range(12):
        if page.run("return document.activeElement.id") != "scroller":
            page.press(Keys.TAB)
    assert page.run("return document.querySelector('main:focus-visible')")
    page.press(Keys.ARROW_RIGHT)
    assert page.heading == "memcpy (copy on Device 0, up)"
    page.press(Keys.ARROW_DOWN, Keys.ARROW_RIGHT, Keys.ARROW_RIGHT)
    assert page.heading == "norm (kernel on Device 0, run)"
    page.press(Keys.ARROW_LEFT, "f")
    matmul = trace.select(name="matmul")[0]
    assert page.view()[1] == matmul.end_ns + matmul.duration_ns
    page.press(Keys.TAB, Keys.ENTER)
    assert page.label("Device 0, run") is None
    page.press(Keys.ENTER, "?")
    assert page.label("Device 0, run")
    assert "The previous or next span" in page.facts()["← →"]


def test_it_opens_on_what_explain_found(show):
    trace = job(slow_rank=2)
    page = show(trace)
    explanation = trace.explain()
    change = page.find("#findings .item", explanation.changes[0].what)
    assert time_in(change.text.splitlines()[-1]) == pytest.approx(
        explanation.changes[0].gain_ns, rel=0.005
    )
    page.click("#findings .item", explanation.changes[0].what)
    assert page.heading.endswith("(kernel on Rank 2, run2)")
    for item in page.driver.find_elements("css selector", "#findings button.item"):
        page.press(Keys.ESCAPE)
        item.click()
        assert page.heading


def test_steps_ranges_and_hovering(show):
    trace = pipeline()
    page = show(trace)
    step = trace.select(name="step")[0]
    for row, name in enumerate(("step", "inner")):
        page.mouse(page.point("Host, host: ranges", middle(step), row), presses=False)
        assert page.texts("#tooltip")[0].startswith(f"{name}\n")
    page.click("#step option", "Step 1")
    assert page.view()[1] - page.view()[0] == trace.summary(step=1).duration_ns
    page.press(Keys.ESCAPE, "0")
    assert page.find("#step").get_property("value") == "All steps"


def test_live_tensors_add_up_when_a_free_has_another_name(show):
    trace = pipeline()
    trace.memory[:] = [MemoryChange(0, 0, 800, "x"), MemoryChange(10, 0, -300, "unnamed")]
    page = show(trace)
    page.mouse(page.point("Device 0, memory", 1_000_000))
    assert page.heading.startswith("500 B in use")
    assert page.table() == [["x", "800 B"], ["freed, but the profile does not say which", "-300 B"]]


def test_escape_leaves_the_search_box_and_then_clears_it(show):
    page = show(pipeline())
    page.press("/", "norm", Keys.ESCAPE)
    assert page.find("#search").get_property("value") == "norm"
    page.press(Keys.ESCAPE)
    assert (page.find("#search").get_property("value"), page.texts("#matches")) == ("", [""])


def test_the_right_arrow_goes_from_a_gap_to_the_task_that_ends_it(show):
    trace = pipeline()
    page = show(trace)
    page.mouse(page.point("Device 0, run", trace.select(name="matmul")[1].start_ns - 100_000))
    assert page.heading.startswith("Idle for")
    page.press(Keys.ARROW_RIGHT)
    assert page.heading == "matmul (kernel on Device 0, run)"


def test_a_narrow_window_a_larger_panel_and_a_dark_theme(show, driver):
    page = show(pipeline(), size=(800, 600))
    assert page.run("return document.documentElement.scrollWidth") <= 800
    before = page.find("#panel").rect
    page.mouse((400, round(before["y"]) - 3), (400, round(before["y"]) - 103))
    assert page.find("#panel").rect["height"] == pytest.approx(before["height"] + 100, abs=1)
    if driver.name == "chrome":  # Only its driver can change the theme of an open page.
        for theme in ("dark", "light"):
            features = [{"name": "prefers-color-scheme", "value": theme}]
            driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
            page.settle()
            assert page.look_at(page.point("Device 0, up", 1000)) == "paper"


def test_a_diff_has_both_runs_on_one_axis(driver, cli, tmp_path):
    before, after = pipeline(), pipeline(700)
    before.save(tmp_path / "a.npt")
    after.save(tmp_path / "b.npt")
    assert cli("diff", "a.npt", "b.npt", "-o", "diff.html")[0] == 0
    page = browser.Page(driver, tmp_path / "diff.html", size=(1366, 900))
    assert page.view() == (0, after.duration_ns)
    for run, trace in (("Before", before), ("After", after)):
        matmul = trace.select(name="matmul")[2]
        page.mouse(page.point(f"{run}: Device 0, run", middle(matmul)))
        assert time_in(page.facts()["time"]) == matmul.duration_ns
    page.click("#findings .item", "+900 us")
    assert page.texts("#matches")[0].startswith("6 found")


def test_names_stay_text_in_a_notebooks_frame(driver, tmp_path, nasty_trace):  # noqa: F811
    (tmp_path / "notebook.html").write_text(nasty_trace._repr_html_(), "utf-8")
    page = browser.Page(driver, tmp_path / "notebook.html")
    driver.switch_to.frame(0)
    page.find("#search").send_keys("onerror", Keys.ENTER)
    assert page.heading == f"{NASTY} (kernel on Device 0, {NASTY})"
    assert (
        page.run("return document.images.length + performance.getEntriesByType('resource').length")
        == 0
    )


@pytest.mark.slow
def test_64_ranks_and_a_million_spans(driver, tmp_path, capsys):
    """It prints the figures that docs/page.md gives, and asserts none of them."""

    async def main(rank, world):
        dev = npu.get_device(rank)
        run, comm, bucket = dev.stream("run"), dev.stream("comm"), dev.empty(2**20, "f2")
        for _ in range(100):
            for layer in range(75):
                run.task(f"layer{layer % 7}", 30 + layer)
            comm.wait(run)
            world.all_reduce(bucket, stream=comm)
            await comm

    with npu.Simulation(devices=64, values=False, check="off") as sim:
        sim.run_ranks(main, npu.group(range(64)))
    trace, path = sim.trace, tmp_path / "large.html"
    started = time.perf_counter()
    trace.export(path)
    figures = [f"{len(trace.spans)} spans, {path.stat().st_size / 1e6:.0f} MB"]
    figures.append(f"exported in {time.perf_counter() - started:.0f} s")
    for fragment in ("", "#folded="):
        page = browser.Page(driver, path, size=(1366, 900), fragment=fragment)
        figures.append(f"opened in {page.run('return performance.now()') / 1000:.1f} s")
        for zoom in ("w", "w" * 12):
            page.press(zoom)
            frames = np.diff(driver.execute_async_script(PAN))
            figures.append(
                f"frames {np.median(frames):.0f} ms, p95 {np.percentile(frames, 95):.0f}"
            )
    with capsys.disabled():
        print(f"\n{driver.name}: {'; '.join(figures)}")
    last = trace.select(kind="collective", device=63)[-1]
    page.find("#search").send_keys("all_reduce")
    page.settle()
    assert page.texts("#matches")[0].startswith(f"{2 * len(trace.select(kind='collective'))} found")
    page.run("document.getElementById('search').dispatchEvent(new KeyboardEvent('keydown', "
             "{key: 'Enter', shiftKey: true, bubbles: true}))")  # fmt: skip
    page.settle()
    assert page.view()[0] < last.end_ns <= page.view()[1]
