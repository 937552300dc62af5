import os

import pytest
from hypothesis import settings

from longrein_cluster.head import embedded_head

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def ray_address():
    """One Ray cluster for every test that does not need to start or kill its own."""
    with embedded_head(cpus=4) as address:
        yield address()
