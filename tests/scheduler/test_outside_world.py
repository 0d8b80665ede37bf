"""Sockets, subprocesses, signals and other threads answer in real time."""

import asyncio
import concurrent.futures
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import anyio
import pytest

import npuloop as npu

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses signals and pipes")
REAL_S = 0.1


def run_with_heartbeat(answer):
    """Await `answer()` under a timeout, beside a heartbeat. The clock must not have run ahead."""

    async def beat():
        while True:
            await asyncio.sleep(0.01)

    async def main():
        beating = asyncio.create_task(beat())
        result = await asyncio.wait_for(answer(), 30)
        beating.cancel()
        return result

    sim, began_s = npu.Simulation(), time.monotonic()
    result = sim.run(main)
    assert sim.now_ns / 1e9 <= time.monotonic() - began_s
    return result


async def echo(reader, writer):
    writer.write(await reader.readline())
    writer.close()


def blocking_client(address, pause_s=0):
    with socket.create_connection(address, timeout=20) as client:
        time.sleep(pause_s)
        client.sendall(b"hi\n")
        return client.recv(9)


def test_a_timeout_waits_for_a_subprocess():
    async def answer():
        script = f"sleep {REAL_S}; echo hi"
        child = await asyncio.create_subprocess_shell(script, stdout=subprocess.PIPE)
        return (await child.communicate())[0]

    assert run_with_heartbeat(answer) == b"hi\n"


def test_a_timeout_waits_for_a_subprocess_that_has_no_pipes():
    async def answer():
        return await (await asyncio.create_subprocess_shell(f"sleep {REAL_S}; exit 3")).wait()

    assert run_with_heartbeat(answer) == 3


def test_a_timeout_around_a_subprocess_that_is_too_slow_still_fires():
    async def main():
        child = await asyncio.create_subprocess_exec("sleep", "60", stdout=subprocess.PIPE)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(child.communicate(), REAL_S)
        now_ns = npu.current().now_ns
        child.kill()
        await child.communicate()
        return now_ns

    assert npu.run(main) == REAL_S * 1e9


def test_a_timeout_waits_for_a_server_in_an_older_thread():
    def serve():
        with listener.accept()[0] as peer:
            time.sleep(REAL_S)
            peer.sendall(b"hi\n")

    async def answer():
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        line = await reader.readline()
        writer.close()
        return line

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (server := threading.Thread(target=serve)).start()
        assert run_with_heartbeat(answer) == b"hi\n"
        server.join()


def test_a_timeout_waits_for_a_client_in_a_child_process():
    async def main():
        connected = asyncio.Event()

        def accept(reader, writer):
            connected.set()
            writer.close()

        async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
            address = server.sockets[0].getsockname()
            script = f"import socket; socket.create_connection({address}).close()"
            with subprocess.Popen([sys.executable, "-c", script]):
                await asyncio.wait_for(connected.wait(), 30)
        return npu.current().now_ns

    assert npu.run(main) < 30e9


def test_a_timeout_waits_for_a_wrapped_future():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: time.sleep(2 * REAL_S) or "hi")
        assert run_with_heartbeat(lambda: asyncio.wrap_future(future)) == "hi"


@pytest.mark.parametrize("kind", ["thread", "timer"])
def test_a_timeout_waits_for_a_plain_thread(kind):
    async def answer():
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def reply():
            loop.call_soon_threadsafe(future.set_result, "hi")

        if kind == "timer":
            threading.Timer(REAL_S, reply).start()
        else:
            threading.Thread(target=lambda: (time.sleep(REAL_S), reply())).start()
        return await future

    assert run_with_heartbeat(answer) == "hi"


@pytest.mark.parametrize("pause", [time.sleep, threading.Event().wait], ids=["sleep", "wait"])
def test_a_monitor_thread_does_not_make_sleeps_real(pause, monkeypatch):
    monkeypatch.setattr("npuloop.scheduler.host.real_time._BACKGROUND_PACES_S", REAL_S)
    stopped = []

    def monitor():
        while not stopped:
            pause(0.005)

    async def main():
        threading.Thread(target=monitor).start()
        await asyncio.sleep(3600)
        stopped.append(True)
        return npu.current().now_ns

    assert npu.run(main) == 3600e9


@pytest.mark.parametrize("nagle", [False, True])
def test_sockets_that_all_end_on_the_loop_still_skip_idle_time(nagle):
    async def slow_echo(reader, writer):
        await asyncio.sleep(3600)
        for part in (b"h", b"i", b"\n"):
            writer.write(part)
        writer.close()

    async def main():
        listener = socket.socket(proto=0 if nagle else socket.IPPROTO_TCP)
        listener.bind(("127.0.0.1", 0))
        async with await asyncio.start_server(slow_echo, sock=listener):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            assert await asyncio.wait_for(reader.readline(), 3601) == b"hi\n"
            writer.close()
            return npu.current().now_ns

    # A child process left by an earlier test could be a client, and gets this long to connect.
    assert npu.run(main, watchdog_s=0.2) == 3600e9


def test_the_loop_serves_a_blocking_client_in_a_thread():
    async def work_then_echo(reader, writer):
        stream = npu.get_device().default_stream
        stream.task("work", 1000)
        await stream
        await echo(reader, writer)

    async def main():
        async with await asyncio.start_server(work_then_echo, "127.0.0.1", 0) as server:
            address = server.sockets[0].getsockname()
            return [await asyncio.to_thread(blocking_client, address) for _ in range(3)]

    assert npu.run(main) == [b"hi\n"] * 3


def test_a_blocking_program_can_be_the_client_of_a_server_in_a_thread():
    async def serve():
        async with await asyncio.start_server(echo, sock=listener):
            await asyncio.to_thread(done.wait)

    with npu.Simulation(), socket.create_server(("127.0.0.1", 0)) as listener:
        done = threading.Event()
        (server := threading.Thread(target=asyncio.run, args=[serve()])).start()
        assert blocking_client(listener.getsockname()) == b"hi\n"
        done.set()
        server.join()


@pytest.mark.parametrize("busy", ["with the device", "with a sleep", "in a thread"])
def test_a_signal_handler_runs_while_the_program_is_busy(busy):
    stopped = []

    def spin():
        os.kill(os.getpid(), signal.SIGUSR1)
        while not stopped:
            pass

    async def main():
        loop, stream = asyncio.get_running_loop(), npu.get_device().stream()
        loop.add_signal_handler(signal.SIGUSR1, stopped.append, True)
        if busy == "in a thread":
            await asyncio.to_thread(spin)
            return
        os.kill(os.getpid(), signal.SIGUSR1)
        for _ in range(3):
            stream.task("step", 1000)
            await (stream if busy == "with the device" else asyncio.sleep(1))

    npu.run(main)
    assert stopped


CTRL_C = """
import asyncio, threading, time
import npuloop as npu

def spin():
    print("ready", flush=True)
    while True:
        {body}

async def main():
    await asyncio.gather(asyncio.to_thread(spin), asyncio.to_thread(npu.host_work, 5))

{start}
"""


@pytest.mark.parametrize("start", ["asyncio.run(main())", "npu.run(main)"])
@pytest.mark.parametrize("body", ["pass", "npu.host_work(1)", "time.sleep(60)"])
def test_one_ctrl_c_ends_a_run_whatever_its_threads_do(tmp_path, body, start):
    (script := tmp_path / "spin.py").write_text(CTRL_C.format(body=body, start=start))
    command = "import sys; from npuloop.tools.cli import main; sys.exit(main())"
    arguments = [sys.executable, "-c", command, "run", script]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        try:
            assert child.stdout.readline() == b"ready\n"
            child.send_signal(signal.SIGINT)
            assert child.wait(30) == 130
        finally:
            child.kill()


def test_a_second_loop_in_a_thread_is_in_simulated_time():
    async def job(us):
        stream = npu.get_device().stream()
        stream.task("job", us)
        await stream
        await anyio.sleep(3600)
        return npu.current().now_ns // 10**9

    async def main():
        return await asyncio.gather(asyncio.to_thread(asyncio.run, job(5)), job(7))

    assert npu.run(main) == [3600, 3600]
    with npu.Simulation(), anyio.from_thread.start_blocking_portal() as portal:
        assert portal.call(job, 5) == 3600


def test_a_loop_that_outlives_its_simulation_goes_on_in_real_time():
    with npu.Simulation():
        loops = concurrent.futures.Future()

        async def serve():
            loops.set_result((asyncio.get_running_loop(), stop := asyncio.Event()))
            await stop.wait()

        (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
        loop, stop = loops.result()
    assert asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01, "hi"), loop).result(20) == "hi"
    loop.call_soon_threadsafe(stop.set)
    thread.join()


FASTAPI = """
import asyncio
import numpy as np
import npuloop as npu
from fastapi import FastAPI
from fastapi.testclient import TestClient
from npuloop import ops

app = FastAPI()

@app.get("/double/{value}")
async def double(value: float):
    dev = npu.get_device()
    x = dev.tensor(np.full(4, value, np.float32))
    await asyncio.sleep(60)
    return (await dev.default_stream.download(ops.add(x, x))).tolist()

@app.get("/blocking")
def blocking():
    npu.get_device().default_stream.task("work", 1e6)
    npu.get_device().synchronize()
    return npu.current().now_ns // 10**9

with TestClient(app) as client:
    print(client.get("/double/3").json(), client.get("/blocking").json())
print(TestClient(app).get("/double/1").json())
"""


def test_a_synchronous_client_is_served_by_a_fastapi_app(cli, tmp_path):
    pytest.importorskip("fastapi")
    (tmp_path / "app.py").write_text(FASTAPI)
    for name in ("first.npt", "second.npt"):
        status, out, _ = cli("run", "app.py", "-o", name)
        assert (status, out) == (0, "[6.0, 6.0, 6.0, 6.0] 61\n[2.0, 2.0, 2.0, 2.0]\n")
    assert npu.Trace.load(tmp_path / "first.npt").findings == []
    assert (tmp_path / "first.npt").read_bytes() == (tmp_path / "second.npt").read_bytes()


SERVER = """
import asyncio, time

async def main():
    async with await asyncio.start_server(print, "127.0.0.1", 0):
        began_s = time.monotonic()
        for _ in range({ticks}):
            await asyncio.sleep(0.1)
        print(time.monotonic() - began_s >= 0.099 * {ticks})

asyncio.run(main())
"""


def test_a_server_that_only_spins_on_timers_is_told_once_of_the_flag(cli, tmp_path):
    (tmp_path / "server.py").write_text(SERVER.format(ticks=21_000))
    status, out, err = cli("run", "server.py")
    assert (status, out, err.count("`npuloop run --paced`")) == (0, "False\n", 1)


def test_a_paced_run_follows_the_wall_clock(cli, tmp_path):
    (tmp_path / "server.py").write_text(SERVER.format(ticks=3))
    status, out, err = cli("run", "--paced", "server.py")
    assert (status, out, "--paced" in err) == (0, "True\n", False)
    assert cli("run", "--paced", "--explore", "2", "server.py")[0] == 2
