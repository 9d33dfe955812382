"""The calls into LLVM."""

import pytest

from zellige.cpu import toolchain
from zellige.cpu.target import Cpu


def test_an_interrupted_compile_frees_its_module_before_its_context(monkeypatch):
    modules = []

    def interrupt(module, machine):
        modules.append(module)
        raise KeyboardInterrupt

    monkeypatch.setattr(toolchain, "_optimise", interrupt)
    with pytest.raises(KeyboardInterrupt):
        toolchain.object_code("define void @nothing() { ret void }", Cpu.host())
    assert modules[0].closed
