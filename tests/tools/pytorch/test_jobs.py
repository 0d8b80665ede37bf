"""Jobs of torch.distributed, with a process for each rank: their values, findings and traces."""

import re
import socket
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import npuloop as npu

JOBS = Path(__file__).with_name("jobs")
EXAMPLE = Path(__file__).parents[3] / "examples/fsdp_llama.py"
START = """\
import os, signal, sys, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl")
x = torch.ones(1024, device="npu")
dist.all_reduce(x)
"""
slow = pytest.mark.slow


@pytest.fixture
def job(run):
    """Runs a body, whose first line is line 7, on two ranks that have made one all-reduce."""

    def job(body, *flags):
        script = START + textwrap.dedent(body).lstrip("\n")
        return run("--nproc", "2", *flags, "job.py", job=script)

    return job


def expect(result, status, *patterns):
    """The patterns match in this order."""
    assert result[0] == status, result[1]
    assert re.search(".*".join(patterns), " ".join(result[1].split())), result[1]


def test_torch_names_an_a3_die_as_the_vendor_does(run):
    script = """\
import torch
die = torch.npu.get_device_properties()
print(torch.npu.get_device_name(), torch.npu.utils.get_soc_version())
print(die.cube_core_num, die.vector_core_num, die.total_memory >> 30, die.L2_cache_size >> 20)
"""
    expect(run("--chip", "A3", "job.py", job=script), 0, "Ascend910_9391 250 24 48 64 192")


@slow
def test_sixteen_ranks_fill_one_a3_server(run):
    script = START + 'print("sum %s of %s" % (x[0].item(), os.environ["LOCAL_WORLD_SIZE"]))'
    status, output = run("--chip", "A3", "--nproc", "16", "job.py", job=script)
    assert (status, output.count("sum 16.0 of 16")) == (0, 16), output


def test_every_collective_gives_the_right_values(run):
    status, output = run("--nproc", "3", "--strict", JOBS / "collectives.py")
    assert (status, output.count("passed 20")) == (0, 3), output


@pytest.mark.parametrize(
    ("ranks", "kinds"),
    [
        (2, "ddp fsdp2"),
        pytest.param(2, "ddp_unused ddp_static ddp_hook fsdp1", marks=slow),
        pytest.param(2, "tensor_parallel pipeline", marks=slow),
        pytest.param(4, "mesh_2d pipeline", marks=slow),
    ],
)
def test_parallel_training_gives_the_losses_of_one_cpu(run, ranks, kinds):
    result = run("--nproc", str(ranks), JOBS / "frameworks.py", *kinds.split())
    expect(result, 0, *(f"{kind} agrees" for kind in kinds.split()))


@slow
def test_fsdp2_without_one_of_its_waits_is_caught(run):
    result = run("--nproc", "2", JOBS / "frameworks.py", "fsdp2_without_a_wait")
    expect(result, 1, "race: ", r"\(on ranks 0-1\)", "all_gather")


@slow
def test_the_trainer_gives_the_losses_of_gloo(run):
    pytest.importorskip("transformers")
    losses = []
    for device in ("cpu", "npu"):
        expect(result := run("--nproc", "2", JOBS / "trainer.py", device), 0)
        losses.append(list(map(float, re.search("^losses (.*)", result[1], re.M)[1].split())))
    assert len(losses[0]) == 4
    assert losses[1] == pytest.approx(losses[0], abs=2e-3)


@slow
def test_the_buckets_of_ddp_overlap_its_backward_pass(job, tmp_path):
    body = """
        layers = [torch.nn.Linear(2048, 2048, device="npu") for _ in range(8)]
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
        for _ in range(3):
            with torch.profiler.record_function("step"):
                model(torch.ones(8192, 2048, device="npu")).sum().backward()
    """
    expect(job(body, "-o", "job.npt", "--no-values"), 0)
    trace = npu.Trace.load(tmp_path / "job.npt")
    buckets = trace.select(name="all_reduce", device=1)
    assert buckets.overlap(trace.select(name="mm", device=1)) > 0.4


@slow
def test_matmuls_that_are_fused_with_a_collective(job):
    body = """
        import torch_npu
        name = dist.group.WORLD._get_backend(torch.device("npu")).get_hccl_comm_name(rank)
        rows, weight = torch.full((2, 3), rank + 1.0).npu(), torch.ones(3, 1).npu()
        assert torch_npu.npu_mm_all_reduce_base(rows, weight, name).tolist() == [[9], [9]]
        assert torch_npu.npu_mm_reduce_scatter_base(rows, weight, name, 2).tolist() == [[9]]
        product, gathered = torch_npu.npu_all_gather_base_mm(rows, weight, name, 2)
        assert (product.tolist(), gathered.shape) == ([[3], [3], [6], [6]], (4, 3))
    """
    expect(job(body), 0)


RACE = """
    work = dist.all_reduce(x, async_op=True)
    x.mul_(2)
    work.wait()
"""


@slow
def test_a_race_that_all_ranks_share_appears_once(job):
    expect(result := job(RACE), 1, "race: ", r"\(on ranks 0-1\)", r"job.py:8, add work.wait\(\)")
    assert result[1].count("no order after") == 1


def test_a_deadlock_names_the_line_of_each_rank_and_leaves_a_trace(job, tmp_path):
    body = """
        dist.barrier(other := dist.new_group())
        if rank == 0:
            dist.all_reduce(x)
        else:
            dist.broadcast(x, 0, other)
        x.cpu()
    """
    rank_0 = "rank 0:", "waits for rank 1 in", "job.py:9", "job.py:12"
    rank_1 = "rank 1:", "waits for rank 0 in", "job.py:11", "job.py:12"
    expect(job(body, "-o", "job.npt"), 1, "deadlock: every rank is waiting", *rank_0, *rank_1)
    trace = npu.Trace.load(tmp_path / "job.npt")
    assert [len(trace.select(name="all_reduce", device=rank)) for rank in (0, 1)] == [1, 1]
    assert trace.notes[0].startswith("The job failed: deadlock")


@slow
def test_the_example_of_uneven_batches_hangs_and_its_fix_works(run):
    example = EXAMPLE.with_name("uneven_batches.py")
    expect(run("--nproc", "2", example), 1, "deadlock: rank 1 has called destroy_process_group")
    expect(run("--nproc", "2", example, "--", "--fixed"), 0, "rank 0: 4 batches")


@slow
@pytest.mark.parametrize(
    ("call", "signatures"),
    [
        ("dist.all_reduce(x[: 8 + rank])", ("8", "9")),
        ("dist.all_reduce(x.half() if rank else x)", ("float32", "float16")),
        ("dist.broadcast(x, 0) if rank else dist.all_reduce(x)", ("all_reduce", "broadcast")),
        ("dist.broadcast(x, rank)", ("0", "1")),
    ],
)
def test_ranks_that_disagree_are_shown_side_by_side(job, call, signatures):
    rows = (f"rank {rank} .*{text}.* job.py:7" for rank, text in enumerate(signatures))
    expect(job(f"{call}\nx.cpu()"), 1, *rows)


@slow
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ("raise ValueError('bad batch')", "rank 1 failed:.*ValueError: bad batch"),
        ("sys.exit(0)", "rank 1 has exited"),
        ("os._exit(3)", "rank 1 exited with 3"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 1 was killed by SIGKILL"),
    ],
)
def test_a_rank_that_ends_early_is_the_first_cause(job, tmp_path, ending, cause):
    body = f"""
        x.cpu()
        if rank == 1:
            {ending}
        dist.all_reduce(x)
        x.cpu()
    """
    expect(job(body, "-o", "job.npt"), 1, cause, "rank 0:", "job.py:10")
    assert npu.Trace.load(tmp_path / "job.npt").select(name="all_reduce", device=0)
    left = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(tmp_path)]
    assert psutil.wait_procs(left, timeout=10)[1] == []


UNEVEN = """
    side = dist.new_group(backend="gloo")
    for step in range(6):
        for _ in range(20 * ((rank + step) % 2)):
            x.add_(1)
        __import__("time").sleep(os.urandom(1)[0] / 5000)
        work = dist.all_reduce(x, async_op=True)
        dist.barrier(side)
        work.wait()
    dist.destroy_process_group()
"""


@slow
def test_a_seed_gives_the_same_bytes_whatever_the_real_timing(job, tmp_path):
    traces, durations = [], []
    for seed in "3", "3", "4":
        expect(job(UNEVEN, "--seed", seed, "-o", "job.npt"), 0)
        traces.append((tmp_path / "job.npt").read_bytes())
        durations.append(npu.Trace.load(tmp_path / "job.npt").duration_ns)
    assert traces[0] == traces[1]
    assert durations[1] != durations[2]


@slow
def test_exploring_a_job_names_the_seed_that_fails(job):
    body = """
        import npuloop
        assert npuloop.current().seed != 2 or rank == 0
    """
    expect(job(body, "--explore", "3"), 1, "rank 1 failed", "--nproc 2", "--seed 2")


@slow
def test_a_few_ranks_stand_for_a_cluster_and_every_time_says_so(run, cli):
    flags = "--no-values", "--nproc", "1024", "--ranks", "0,512", "-o", "job.npt"
    note = "Only 2 of 1024 ranks ran"
    expect(run(*flags, EXAMPLE, "2"), 0, r"1024 ranks: [\d.]+ GiB at the peak", note)
    for command in ("summary", "explain", "replay"):
        expect(cli(command, "job.npt"), 0, note)
        expect(cli(command, "job.npt", "--json"), 0, note)
    expect(cli("diff", "job.npt", "job.npt"), 0, note)
    expect(cli("replay", "job.npt", "--at", "1ms"), 0, note)
    for name in ("job.html", "job.json"):
        expect(cli("export", "job.npt", "-o", name), 0)
        assert note in Path(name).read_text("utf-8")


@slow
def test_gloo_works_beside_ranks_that_do_not_run(run):
    body = 'dist.barrier(dist.new_group(backend="gloo"))\ndist.barrier()\nprint("passed")'
    flags = "--no-values", "--nproc", "16", "--ranks", "3"
    expect(run(*flags, "job.py", job=START + body), 0, "passed")


@slow
def test_nccl_means_hccl_after_transfer_to_npu(run):
    start = START.replace("hccl", "nccl").replace("npu", "cuda")
    script = "from torch_npu.contrib import transfer_to_npu\n" + start + "assert x[0] == 2"
    expect(run("--nproc", "2", "job.py", job=script), 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 0", "expected --nproc too"),
        ("--nproc 4 --ranks 4 --no-values", "expected numbers from 0 to 3, found '4'"),
        ("--nproc 4 --ranks 0", "needs --no-values"),
        ("--nproc 1024", "at most 128 processes"),
    ],
)
def test_bad_flags_say_what_was_expected(cli, flags, message):
    status, _, error = cli("run", *flags.split(), EXAMPLE)
    assert (status, message in error) == (2, True), error


RACY = START + textwrap.dedent(RACE)
SPAWN = f"""
import os, torch.multiprocessing as mp

def main(rank, path):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    meeting = f'"hccl", "file://{{path}}", rank=rank, world_size=2'
    exec({RACY!r}.replace('"hccl"', meeting), {{}})

def test_job(tmp_path):
    mp.spawn(main, (tmp_path / "store",), 2)

def test_the_next_is_not_blamed():
    pass

if __name__ == "__main__":
    mp.spawn(main, (os.path.abspath("store"),), 2)
"""


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@slow
@pytest.mark.parametrize(
    "launcher",
    [
        "-m torch.distributed.run -- --nproc-per-node 2 --master-port {port} job.py",
        "accelerate -- launch --multi_gpu --num_processes 2 --main_process_port {port} job.py",
        "spawner.py",
    ],
)
def test_an_unchanged_launcher_gives_one_report_and_one_trace(run, tmp_path, port, launcher):
    flags = "--devices", "2", "-o", "job.npt", *launcher.format(port=port).split()
    expect(result := run(*flags, job=RACY, spawner=SPAWN), 1, r"race: .*\(on ranks 0-1\)")
    assert result[1].count("no order after") == 1
    assert len(npu.Trace.load(tmp_path / "job.npt").select(name="all_reduce")) == 4


@slow
def test_a_job_fails_the_test_that_spawned_it(pytester):
    pytester.makepyfile(test_spawner=SPAWN)
    result = pytester.runpytest_subprocess("--npu", "--npu-devices", "2")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*race: *(on ranks 0-1)*", "FAILED*test_job*"])


@slow
def test_two_agents_make_one_job(run, tmp_path, port):
    (tmp_path / "job.py").write_text(START + "assert x[0] == 2\n" + textwrap.dedent(RACE))

    def agent(node):
        flags = f"--nnodes 2 --node-rank {node} --master-addr 127.0.0.1 --master-port {port}"
        return run("-o", f"node{node}.npt", "torchrun", "--", *flags.split(), "job.py")

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(agent, (0, 1))
    expect(first, 1, r"race: .*\(on ranks 0-1\)")
    expect(second, 1, r"race: .*\(on rank 1\)")
    assert len(npu.Trace.load(tmp_path / "node0.npt").select(name="all_reduce")) == 4
