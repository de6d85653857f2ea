"""All tests run the native kernels, and those marked `portable` the portable program."""

import pytest

from squnitary._compiler.native import library


@pytest.fixture(autouse=True)
def _chosen_back_end(request):
    is_marked = request.node.get_closest_marker("portable") is not None
    with library.chosen("portable" if is_marked else library.chosen.value):
        yield
