"""Signals, forks and waits between workers. Each script runs in a process of its own, without torch."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import zellige, zellige.language as T

@T.macro
def dawdle(trips):
    value = T.alloc_var("float32", 1.0)
    for _ in T.serial(trips):
        value = T.sqrt(value + 2)
    return value
"""


@pytest.fixture
def output_of(tmp_path):
    def run(text, threads=2):
        (script := tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(text))
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
        command = [sys.executable, "-W", "ignore::DeprecationWarning", script]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout.split()

    return run


@pytest.mark.parametrize("threads", [1, 3])
def test_a_signals_exception_is_raised_once_no_worker_runs(output_of, threads):
    script = """
        import contextlib, io, zellige.cpu.reports
        zellige.cpu.reports.MOST_SECONDS_WAITING = 1000

        def build(ending):
            @T.prim_func
            def slow(out: T.Tensor((8,), "float32"), flag: T.Tensor((1,), "int32"), trips: T.int32):
                with T.Kernel(8, threads=1) as block:
                    out[block] = dawdle(trips)
                    if ending == "print":
                        T.print(block)
                    elif ending == "assert":
                        assert flag[0] == 1
                    elif ending == "wait":
                        while T.atomic_load(flag[0]) == 0:
                            pass
            return zellige.compile(slow)

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for ending in ("nothing", "print", "assert", "wait"):
            kernel, out = build(ending), np.zeros(8, "float32")
            try:
                with contextlib.redirect_stdout(io.StringIO()):
                    kernel(out, np.ones(1, "int32"), 0)
                    signal.setitimer(signal.ITIMER_REAL, 0.01)
                    kernel(out, np.zeros(1, "int32"), 5_000_000)
                    time.sleep(30 * (ending == "nothing"))
            except KeyboardInterrupt:
                out[:] = 0
                time.sleep(0.05)
                print(ending, out.any())
    """
    assert output_of(script, threads)[1::2] == ["False"] * 4


def test_threads_share_the_pool_and_a_child_gets_its_own(output_of):
    script = """
        @T.prim_func
        def add_one(x: T.Tensor((512, 1024), "float32")):
            with T.Kernel(512) as row:
                for i in T.Parallel(1024):
                    x[row, i] += 1

        def work():
            x = np.zeros((512, 1024), "float32")
            for _ in range(50):
                kernel(x)
            os.write(1, b"%d " % (x == 50).all())

        kernel, threads = zellige.compile(add_one), [threading.Thread(target=work) for _ in range(3)]
        for thread in threads:
            thread.start()
        threads[0].join()
        if not (child := os.fork()):
            signal.alarm(60)
            work()
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert output_of(script, 3) == ["1"] * 4


def test_a_child_may_be_forked_at_any_point_of_another_threads_first_call(output_of):
    script = """
        zellige.disable_cache()

        @zellige.jit
        def double(x):
            x: T.Tensor((64,), T.float32)
            out = T.empty((64,), T.float32)
            with T.Kernel(1):
                for i in T.Parallel(64):
                    out[i] = 2 * x[i]
            return out

        def work():
            import zellige.profiler
            assert double(np.ones(64, "float32"))[5] == 2

        sys.setswitchinterval(1e-4)
        (thread := threading.Thread(target=work)).start()
        children = []
        while thread.is_alive() and len(children) < 5:
            if not (child := os.fork()):
                signal.alarm(60)
                work()
                os._exit(0)
            children.append(child)
            time.sleep(0.002)
        print(*{os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children})
    """
    assert output_of(script) == ["0"]


def test_a_wait_is_a_deadlock_only_when_no_block_works(output_of):
    script = """
        import zellige.cpu.reports
        zellige.cpu.reports.MOST_SECONDS_WAITING = 0.1

        @T.prim_func
        def relay(turn: T.Tensor((1,), "int32"), out: T.Tensor((3,), "float32"), step: T.int32):
            with T.Kernel(3, threads=1) as block:
                while T.atomic_load(turn[0]) != block:
                    pass
                out[block] = dawdle(15_000_000)
                T.atomic_store(turn[0], block + step)

        kernel = zellige.compile(relay, out_idx=1)
        for step in (1, 1, 5):
            try:
                print(kernel(np.zeros(1, "int32"), step).sum())
            except zellige.errors.DeadlockError:
                print("deadlock")
    """
    assert output_of(script, 3) == ["6.0", "6.0", "deadlock"]
