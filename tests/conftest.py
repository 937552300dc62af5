import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings
from jax._src import compiler

from longrein_cluster.runtime.head import embedded_head
from longrein_training import process

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
os.environ.pop("RAY_ADDRESS", None)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
process.prepare_jax(threads=2)  # Before any test computes, so that their order does not change the rounding.

# Most tests compile a program to run it a few times. These options of XLA compile it in a third of the time.
QUICK, USUAL = "--xla_backend_optimization_level=0", {"xla_backend_optimization_level": 3}
if jax.__version_info__ < (0, 11):  # Later versions have only the slower emitters.
    QUICK, USUAL = f"{QUICK} --xla_cpu_use_fusion_emitters=false", USUAL | {"xla_cpu_use_fusion_emitters": True}


def pytest_configure(config):
    if not {"manual", "systems"} & {part for path in config.args for part in Path(path).parts}:
        os.environ["XLA_FLAGS"] = QUICK


def pytest_collection_finish():
    gc.freeze()  # Each collection would otherwise walk all that JAX, torch and Ray have imported.
    gc.set_threshold(20_000)


@pytest.fixture
def optimized(monkeypatch):
    """Compile as a user's run does, for a test that trains for long or that is about XLA's own kernels."""
    options_for = compiler.get_compile_options

    def usual_options(*arguments, env_options_overrides=None, **others):
        return options_for(*arguments, env_options_overrides=USUAL | (env_options_overrides or {}), **others)

    monkeypatch.setattr(compiler, "get_compile_options", usual_options)
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(scope="session")
def ray_address():
    """One Ray cluster for every test that does not need to start or kill its own."""
    with embedded_head(cpus=4) as address:
        yield address()
