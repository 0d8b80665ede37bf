import asyncio
import queue
import subprocess
import threading
import time

import pytest

import npuloop as npu


@pytest.mark.parametrize("name", ["monotonic", "perf_counter", "monotonic_ns", "perf_counter_ns"])
def test_a_stopwatch_reads_simulated_time(round_chip, name):
    with npu.Simulation(round_chip(), patch_time=True) as sim:
        start = getattr(time, name)()
        npu.get_device().default_stream.task("step", 5e6)
        npu.get_device().synchronize()
        time.sleep(600)
        assert getattr(time, name)() - start == 605 * (10**9 if name.endswith("_ns") else 1)
    assert [span.duration_ns for span in sim.trace.select(name="time.sleep")] == [600 * 10**9]


def test_time_is_real_without_the_option_in_other_threads_and_afterwards():
    originals = time.sleep, time.monotonic, threading.Lock, threading.Thread.start, asyncio.Future
    asked, answers = threading.Lock(), queue.Queue()
    asked.acquire()
    older = threading.Thread(target=lambda: asked.acquire() and answers.put(time.monotonic()))
    older.start()
    before = time.monotonic()
    with npu.Simulation(patch_time=True):
        asked.release()
        assert answers.get() >= before > time.monotonic() == 0
    with npu.Simulation() as sim:
        time.sleep(0.01)
        assert time.monotonic() >= before + 0.01
    older.join()
    assert sim.now_ns == 0
    assert originals == (
        time.sleep, time.monotonic, threading.Lock, threading.Thread.start, asyncio.Future,
    )  # fmt: skip


@pytest.mark.parametrize("pause", ["sleep", "timed wait", "timed get"])
def test_a_thread_that_polls_does_not_freeze_the_clock(pause):
    stop, polls = threading.Event(), []

    def monitor():
        while not stop.is_set():
            polls.append(time.monotonic())
            if pause == "sleep":
                time.sleep(10)
            elif pause == "timed wait":
                threading.Event().wait(10)
            else:
                with pytest.raises(queue.Empty):
                    queue.Queue().get(timeout=10)

    async def main():
        job = asyncio.create_task(asyncio.to_thread(monitor))
        await asyncio.sleep(35)
        stop.set()
        await job

    npu.run(main, patch_time=True)
    assert polls == [0, 10, 20, 30]


def test_a_spin_on_the_clock_ends():
    with npu.Simulation(patch_time=True):
        while time.perf_counter() < 0.01:
            pass
        assert time.perf_counter() == pytest.approx(0.01)


def test_a_timeout_on_a_subprocess_stays_real():
    with npu.Simulation(patch_time=True) as sim:
        assert subprocess.run(["sleep", "0.05"], timeout=20).returncode == 0
    assert sim.now_ns == 0


def test_a_polling_thread_hides_no_deadlock(monkeypatch):
    monkeypatch.setattr("npuloop.scheduler.host.heartbeats._DEADLOCK_TIMERS", 500)
    monkeypatch.setattr("npuloop.scheduler.host.heartbeats._TIMERS_IN_A_ROUND", 100)
    stopped = []

    def monitor():
        while not stopped:
            time.sleep(0.01)

    with (
        pytest.raises(npu.DeadlockError, match=r"(?s)only heartbeats.*waits for notify"),
        npu.Simulation(patch_time=True),
    ):
        (thread := threading.Thread(target=monitor)).start()
        dev = npu.get_device()
        dev.default_stream.wait(dev.notify())
        dev.synchronize()
    stopped.append(True)
    thread.join()


def test_the_flag_reaches_names_that_a_script_imports_first(cli, tmp_path):
    script = "from time import perf_counter, sleep\nsleep(90)\nprint(perf_counter())"
    (tmp_path / "clock.py").write_text(script)
    assert cli("run", "--patch-time", "clock.py")[:2] == (0, "90.0\n")
