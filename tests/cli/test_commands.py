import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from zellige import cli
from zellige.runtime import cache

REVERSE = """\
import sys

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=-1, pass_configs={"tl.disable_thread_storage_sync": "racy" in sys.argv})
def reverse(n):
    @T.prim_func
    def flip(x: T.Tensor((n,), "float32"), out: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=n):
            staged = T.alloc_shared((n,), "float32")
            me = T.get_thread_binding()
            staged[me] = x[me]
            out[me] = staged[n - 1 - me]

    return flip


x = torch.arange(64.0, device="cuda")
assert torch.equal(reverse(64)(x), x.flip(0))
"""

CUDA_IDIOMS = """
import sibling
from tilelang.profiler import do_bench

torch.cuda.set_device(0)
generator = torch.Generator(device="cuda").manual_seed(1)
y = torch.randn(64, generator=generator, device=torch.device("cuda:0")).cuda().to("cuda", torch.float32)
assert y.is_cuda and torch.nn.Linear(64, 2).to("cuda").cuda()(y).shape == (2,)
with torch.cuda.stream(torch.cuda.Stream()):
    assert do_bench(lambda: reverse(64)(y), 1, 1) > 0
torch.cuda.synchronize()
assert torch.cuda.get_device_capability() >= (8, 0)
with torch.device("meta"):
    assert torch.empty(1).is_meta
@torch.jit.script
def padded(x):
    return torch.cat([x, torch.zeros(1, device=x.device)])
assert len(padded(y)) == 65
print(__name__, sys.argv[1:], sibling.VALUE)
sys.exit(7)
"""


@pytest.fixture
def command(tmp_path):
    def run(*arguments, files, module="zellige"):
        folder = tmp_path / "a folder"
        folder.mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        paths = [str(folder / each) if each in files else each for each in arguments]
        return subprocess.run(
            [sys.executable, "-m", module, *paths], cwd=tmp_path, capture_output=True, text=True, timeout=200
        )

    return run


def test_run_gives_a_cuda_script_its_arguments_its_folder_and_a_device(command):
    files = {"main.py": REVERSE + CUDA_IDIOMS, "sibling.py": "VALUE = 5"}
    result = command("run", "main.py", "--target", "x", "-m", "--help", files=files)
    assert (result.returncode, result.stdout) == (7, "__main__ ['--target', 'x', '-m', '--help'] 5\n"), (
        result.stderr
    )


def test_a_spawned_process_has_the_aliases(command):
    main = """
import multiprocessing
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply_async(repr, [reverse]).get(100))
"""
    result = command("run", "main.py", files={"main.py": REVERSE + main})
    assert result.stdout == "<JITFunction reverse>\n", result.stderr


def test_a_mistake_in_a_notebook_shows_the_users_frames_only(command):
    cells = [
        {"cell_type": "markdown", "source": "# Title"},
        {"cell_type": "code", "source": ["%time\n", REVERSE]},
        {"cell_type": "code", "source": "reverse(64)(x.half())"},
    ]
    result = command("run", "book.ipynb", files={"book.ipynb": json.dumps({"cells": cells})})
    frames = [line for line in result.stderr.splitlines() if line.startswith("  File")]
    assert result.returncode == 1 and len(frames) == 1 and "book.ipynb, cell 2" in frames[0]
    assert "argument 'x': expected dtype float32, got float16" in result.stderr


def test_check_passes_a_sound_kernel(command):
    result = command("check", "main.py", files={"main.py": REVERSE})
    assert (result.returncode, result.stdout) == (0, "zellige: flip: no fault found\n"), result.stderr


def test_check_reports_both_lines_of_a_race_even_if_the_script_catches_it(command):
    forgiving = REVERSE.replace("assert torch", "try: torch") + "except Exception: pass\n"
    result = command("check", "main.py", "racy", files={"main.py": forgiving})
    assert result.returncode == 1 and "RaceError" in result.stderr and "no fault" not in result.stdout
    assert "main.py:15" in result.stderr and "main.py:16" in result.stderr


def test_explain_reports_for_a_gpu_that_need_not_be_there(command):
    result = command("explain", "--target", "cuda:sm_80", "--source", "main.py", files={"main.py": REVERSE})
    assert "kernel flip for cuda:sm_80" in result.stdout and "__global__" in result.stdout, result.stderr


def test_the_pytest_option_runs_a_tilelang_suite(command, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    suite = REVERSE + "@tilelang.testing.requires_cuda\ndef test_it(): assert reverse(64)(x)[0] == 63\n"
    files = {"conftest.py": "import tilelang", "test_theirs.py": suite}
    plugin = ("-p", "zellige.compat.pytest_plugin")
    result = command(*plugin, "--zellige", "test_theirs.py", files=files, module="pytest")
    assert "1 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["run", "absent.py"], "there is no file 'absent.py'"), (["run", "--target=tpu", "x"], "not a target")],
)
def test_a_wrong_command_line_gets_a_message(capsys, arguments, message):
    assert cli.main(arguments) == 2
    assert message in capsys.readouterr().err


def test_the_demo_matches_pytorch(capsys, device):
    assert cli.main(["demo", "--device", device]) == 0
    assert "All results match PyTorch" in capsys.readouterr().out


def test_bench_prints_and_draws_each_contestant(capsys, device, tmp_path):
    svg = tmp_path / "speed.svg"
    assert (
        cli.main(["bench", "--device", device, "--only", "from FP8", "--peers", "torch", "--svg", str(svg)])
        == 0
    )
    assert re.findall(r"^  (\w+) .*\d%", capsys.readouterr().out, re.MULTILINE) == ["Zellige", "PyTorch"]
    assert {"Zellige", "PyTorch", "limit"} <= {each.text for each in ElementTree.parse(svg).iter()}


def test_bench_fails_on_a_wrong_result(capsys, monkeypatch):
    monkeypatch.setattr("zellige.bench.rows.restore", lambda data, scales: data.bfloat16())
    assert cli.main(["bench", "--only", "from fp8", "--peers"]) == 1
    assert "Zellige failed: its relative error is" in capsys.readouterr().out


def test_doctor_tries_each_device(capsys):
    assert cli.main(["doctor"]) == 0
    report = {line[:20].strip(): line[20:] for line in capsys.readouterr().out.splitlines()}
    assert report["CPU"].startswith("runs kernels") and report["NVRTC"] == "compiles kernels"
    assert report["GPU"].startswith(("runs kernels", "unavailable"))


def test_cache_shows_its_size_and_clears(capsys, empty_cache):
    cache.write("kernels", cache.key_of(1), {}, bytes(1 << 20))
    for verb in ("size", "clear", "size"):
        cli.main(["cache", verb])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("1 entries, 1.0 of 1024 MiB") and lines[2].startswith("0 entries")


def test_a_notebook_writes_files_sets_variables_and_times_a_kernel(command, monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    sources = "%%writefile other.py\nsize = 3", "%env COUNT=4", f"%%time\n{REVERSE}", "import os"
    cells = [
        {"cell_type": "code", "source": s}
        for s in (*sources, "print(open('other.py').read().split()[-1], os.environ['COUNT'])")
    ]
    result = command("run", "book.ipynb", files={"book.ipynb": json.dumps({"cells": cells})})
    assert result.stdout == "3 4\n", result.stderr
