"""`tvm.testing`: what test files need in order to be collected."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from zellige.graph.equality import assert_structural_equal


def parameter(
    *values: Any, ids: Iterable[str] | None = None, by_dict: Mapping[str, Any] | None = None
) -> Any:
    """A fixture that runs each test once for each value."""
    import pytest

    @pytest.fixture(params=[*by_dict.values()] if by_dict else values, ids=[*(by_dict or ids or ())] or None)
    def each_value(request: Any) -> Any:
        return request.param

    return each_value


class CompareBeforeAfter:
    """A test that `transform` turns the class's `Before` into its `Expected`."""

    def test_compare(self: Any) -> None:
        transform = self.transform() if inspect.ismethod(self.transform) else self.transform
        assert_structural_equal(transform(self.Before), self.Expected)


def main() -> None:
    """Run the calling file with pytest."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def assert_allclose(actual: Any, desired: Any, rtol: float = 1e-7, atol: float = 1e-7) -> None:
    np.testing.assert_equal(np.shape(actual), np.shape(desired))
    np.testing.assert_allclose(np.asarray(actual), np.asarray(desired), rtol, atol)
