import pytest
from realtime_lines import partner_engine


@pytest.fixture(scope="module")
def omni():
    with partner_engine() as omni:
        yield omni
