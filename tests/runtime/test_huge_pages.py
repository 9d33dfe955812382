import re
import sys
from pathlib import Path

import pytest
import torch

from zellige.runtime.arrays import HOST, torch_allocator


def flags_at(address):
    areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    return next(flags.split() for start, end, flags in areas if int(start, 16) <= address < int(end, 16))


@pytest.mark.skipif(
    sys.platform != "linux" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs transparent huge pages",
)
def test_a_large_result_asks_for_huge_pages():
    result = torch_allocator(HOST)((5000, 2000), (1, 5000), torch.float32)
    assert (result.shape, result.stride()) == ((5000, 2000), (1, 5000))
    assert "hg" in flags_at(result.data_ptr() + result.nbytes // 2)
