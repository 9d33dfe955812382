import pytest

from zellige.entry import targets
from zellige.errors import DeviceError


@pytest.fixture(autouse=True)
def both_tools():
    try:
        targets.backend_for(targets.parse("simulator:ascend950"))
    except DeviceError as error:
        pytest.skip(error.message)
