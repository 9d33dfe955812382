import html
import os
import re
import shutil
import subprocess

import pytest
import torch

import zellige
import zellige.language as T
from zellige.errors import ArgumentError
from zellige.explain.drawings import owner
from zellige.layout.spread import Digit, Layout


@T.prim_func
def product(a: T.Tensor((64, 256), "float16"), b: T.Tensor((256, 64), "float16"), c: T.Tensor((64, 64))):
    with T.Kernel(1, threads=128):
        a_tile = T.alloc_shared((64, 64), "float16")
        b_tile = T.alloc_shared((64, 64), "float16")
        sums = T.alloc_fragment((64, 64), "float32")
        T.clear(sums)
        for step in T.Pipelined(4, num_stages=3):
            T.copy(a[0, step * 64], a_tile)
            T.copy(b[step * 64, 0], b_tile)
            T.gemm(a_tile, b_tile, sums)  # </div><script>document.title = "markup ran"</script>
        T.copy(sums, c)


def notes_on(explanation, statement):
    """The indented notes below the source line that starts with `statement`."""
    return re.search(rf"test_explain.py:\d+  {re.escape(statement)}.*\n((?:      .*\n?)+)", explanation)[1]


@pytest.mark.parametrize(
    ("target", "gemm", "copy"),
    [
        ("cuda:sm_90a", "uses wgmma", "TMA load"),
        ("cuda:sm_80", "mma.sync, not wgmma: sm_80 has none", "16 bytes at a time"),
        ("simulator:sm_80", "mma.sync", "cp.async"),
    ],
)
def test_choices_stand_at_their_lines_even_when_the_binary_is_from_disk(empty_cache, target, gemm, copy):
    for _ in range(2):
        explanation = zellige.compile(product, target=target).explain()
        assert gemm in notes_on(explanation, "T.gemm") and copy in notes_on(explanation, "T.copy(a[")
    assert ("registers a thread" in explanation) == target.startswith("cuda")


def test_the_cpu_explains_its_microkernel():
    assert "microkernel" in notes_on(zellige.compile(product).explain(target="cpu"), "T.gemm")


def test_arguments_are_simulated_on_copies_to_count_conflicts():
    @T.prim_func
    def strided(x: T.Tensor((32, 32), "float32")):
        with T.Kernel(1, threads=32):
            staged = T.alloc_shared((1024,), "float32")
            lane = T.get_thread_binding()
            staged[lane * 32] = x[0, lane]
            x[lane, 1] = staged[lane * 32] + 1

    kernel, x = zellige.compile(strided), torch.zeros(32, 32)
    explanation = kernel.explain(x, target="cuda")
    assert "x: coalesced" in notes_on(explanation, "staged[lane")
    assert "staged: bank conflicts, 32.0 times" in notes_on(explanation, "staged[lane")
    assert "x: not coalesced, 8.0 times" in notes_on(explanation, "x[lane")
    assert not x.any()
    with pytest.raises(ArgumentError, match="only a GPU"):
        kernel.explain(x, target="cpu")


def test_a_layout_is_drawn_as_the_ptx_manual_places_an_mma_accumulator():
    rows, columns = [Digit(2, "slot", 2), Digit(8, "thread", 4)], [Digit(4, "thread", 1), Digit(2, "slot", 1)]
    layout = Layout.of((16, 8), [rows, columns])
    for lane in range(32):
        for slot in range(4):
            assert owner(layout, (lane // 4 + 8 * (slot // 2), lane % 4 * 2 + slot % 2)) == (lane, slot)


def test_a_notebook_gets_the_page_in_a_frame():
    explanation = zellige.compile(product).explain(target="cuda")
    (framed,) = re.findall(r'srcdoc="([^"]*)"', explanation._repr_html_())
    assert html.unescape(framed) == explanation.html()


PROBE = """<script>
[...document.querySelectorAll(".source [data-line]")].find(row => row.innerText.includes("T.gemm")).click();
const texts = selector => [...document.querySelectorAll(selector)].map(each => each.textContent).join("|");
const drawn = [...document.querySelectorAll("svg")].filter(each => each.clientHeight > 0).length;
const overflows = document.documentElement.scrollWidth > document.documentElement.clientWidth;
document.body.textContent = [drawn, overflows, texts(".source .chosen"), texts(".code .chosen")].join("@@");
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser_a_click_on_a_line_marks_its_code(tmp_path):
    page = tmp_path / "page.html"
    page.write_text(zellige.compile(product).explain(target="cuda").html() + PROBE)
    flags = (
        "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    )
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--window-size=900,700"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    dom = subprocess.run(
        [*command, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    drawn, overflows, source, code = html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]).split(
        "@@"
    )
    assert (drawn, overflows) == ("3", "false") and "<title>product</title>" in dom
    assert source.endswith('"markup ran"</script>') and "|" not in source
    assert "wgmma.mma_async" in code and "cp.async.bulk" not in code
