from pathlib import Path

import pytest

from squnitary import tables


@pytest.fixture(scope="session")
def stored():
    """What format version 1 wrote for `members(400, 0)` of table_oracles.py. Never rewrite it."""
    return tables.load(Path(__file__).with_name("version_1.npz"))


@pytest.fixture(scope="session")
def stored_orders():
    """What format version 2 wrote for `orders(600, 0)` of test_orders.py. Never rewrite it."""
    return tables.load(Path(__file__).with_name("version_2.npz"))
