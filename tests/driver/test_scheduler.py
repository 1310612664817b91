import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from apex_channel.build.disk import EXPANSION, PackageCache
from apex_channel.build.scheduler import Scheduler, Step
from apex_channel.util import resources
from toy import DRIVER_ENVIRONMENT

STEP = st.tuples(
    st.integers(1, 5), st.sets(st.sampled_from("abcd")), st.sets(st.integers(0, 7)), st.booleans()
)


@settings(max_examples=40)
@given(st.lists(STEP, max_size=8), st.integers(1, 4), st.integers(1, 9))
def test_steps_run_once_in_order_and_within_every_limit(tmp_path_factory, shapes, jobs, memory):
    steps, done, running, lock = [], [], {}, threading.Lock()

    def act(number, given_jobs):
        step = steps[number]
        with lock:
            assert all(earlier in done for earlier in step.after)
            running[step] = given_jobs
            assert given_jobs >= 1 and sum(running.values()) <= jobs
            if sum(running.values()) > 1:
                assert sum(one.memory * count for one, count in running.items()) <= memory
            if len(running) > 1:
                assert len({name for one in running for name in one.downloads}) <= 2
                assert sum(one.uses_gpu for one in running) <= 1
        time.sleep(0.002)
        with lock:
            del running[step]
            done.append(step)

    for number, (size, packages, after, flag) in enumerate(shapes):
        earlier = [steps[index] for index in after if index < number]
        action = lambda count, number=number: act(number, count)  # noqa: E731
        steps.append(Step(action, size, dict.fromkeys(packages, 1), earlier, not flag, flag))
    cache = PackageCache(tmp_path_factory.getbasetemp() / "absent", True, budget=2 * EXPANSION)
    Scheduler(jobs, memory, cache).run(steps)
    assert sorted(map(steps.index, done)) == list(range(len(steps)))


def test_jobs_are_shared_among_the_steps_that_are_ready(tmp_path):
    given_jobs, both = [], threading.Barrier(2, timeout=60)
    pair = [Step(lambda n: (given_jobs.append(n), both.wait()), 1, is_parallel=True) for _ in "ab"]
    last = Step(given_jobs.append, 1, after=pair, is_parallel=True)
    Scheduler(4, 100, PackageCache(tmp_path, False)).run([*pair, last])
    assert given_jobs == [2, 2, 4]


# Each step hides a child in a process group of its own, and the signal misses the main thread.
INTERRUPTED_RUN = """
import os, signal, threading, time
from pathlib import Path
from apex_channel.build.disk import PackageCache
from apex_channel.util.processes import raise_on_signals
from apex_channel.util.processes import run_logged
from apex_channel.build.scheduler import Scheduler
from apex_channel.build.scheduler import Step

def interrupt():
    while len(Path("pids").read_text().split()) < 3:
        time.sleep(0.01)
    signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

script = "set -m; sleep 200 & echo $! >>pids; wait"
action = lambda _: run_logged(["bash", "-c", script], Path("log"), Path(), os.environ)
raise_on_signals()
Path("pids").touch()
threading.Thread(target=interrupt).start()
Scheduler(3, 9, PackageCache(Path(), False)).run([Step(action, 1) for _ in range(5)])
"""


def is_running(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


def test_an_interrupt_ends_every_running_step_and_starts_no_other(tmp_path):
    command = [sys.executable, "-c", INTERRUPTED_RUN]
    run = subprocess.run(
        command, cwd=tmp_path, env=DRIVER_ENVIRONMENT, capture_output=True, timeout=60
    )
    assert b"Interrupted" in run.stderr
    pids = (tmp_path / "pids").read_text().split()
    assert [is_running(pid) for pid in pids] == [False] * 3


VERSION_2 = {
    "proc/self/cgroup": "0::/job/step",
    "sys/fs/cgroup/job/step/memory.max": "max",
    "sys/fs/cgroup/job/step/cpu.max": "max 100000",
    "sys/fs/cgroup/job/memory.max": "5000",
    "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000",
    "sys/fs/cgroup/job/cpu.max": "50000 100000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/job\n1:cpu,cpuacct:/job",
    "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/job/memory.stat": "cache 3000\ntotal_rss 1000",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_quota_us": "100000",
    "sys/fs/cgroup/cpu,cpuacct/job/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("files", "memory", "cores"),
    [(VERSION_1, 4000, 1), (VERSION_2, 4000, 1), ({}, 9 * 1024, len(os.sched_getaffinity(0)))],
)
def test_a_cgroups_limits_count(tmp_path, files, memory, cores):
    for name, text in {"proc/meminfo": "MemAvailable:    9 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (resources.available_memory(tmp_path), resources.cores(tmp_path)) == (memory, cores)
