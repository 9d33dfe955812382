"""The runner of passes, on a list whose state is a block."""

import pytest

from zellige.ir import Jump
from zellige.ir.passes import Pass, PassList, recording


def appending(kind, **keywords):
    return Pass(f"add_{kind}", lambda block: (*block, Jump(kind)), **keywords)


def listed(*passes, verify=lambda block, stage: None):
    return PassList("toy", passes, lambda block: block, verify)


def test_passes_run_in_order_where_their_conditions_hold():
    passes = listed(appending("break", when=len), appending("exit"), appending("continue", when=len))
    assert [jump.kind for jump in passes.run(())] == ["exit", "continue"]


def test_a_list_in_the_wrong_order_is_refused():
    with pytest.raises(AssertionError, match="add_exit must come after"):
        listed(appending("exit", after=("add_break",)), appending("break"))


def test_a_crash_names_its_pass():
    with pytest.raises(IndexError) as caught:
        listed(Pass("first", lambda block: block[0])).run(())
    assert "toy.first" in caught.value.__notes__[0]


def test_the_verifier_blames_the_pass_that_broke_the_stage():
    def verify(block, stage):
        assert stage == "tile" or len(block) < 3

    passes = listed(appending("exit"), appending("break", stage="late"), appending("continue"), verify=verify)
    with pytest.raises(AssertionError, match="add_continue left malformed late IR"):
        passes.run(())


def test_passes_are_dumped_timed_and_recorded_by_name(monkeypatch, capsys):
    monkeypatch.setenv("ZELLIGE_DUMP", "toy.add_exit")
    monkeypatch.setenv("ZELLIGE_TIME_PASSES", "add_b*")
    with recording("add_break") as records:
        listed(appending("exit"), appending("break")).run(())
    *dump, timing = capsys.readouterr().err.splitlines()
    assert dump == ["# after toy.add_exit", "exit"] and timing.endswith(" ms  toy.add_break")
    assert list(map(str, records)) == ["# after toy.add_break\nexit\nbreak"]
