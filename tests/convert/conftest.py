import random
import time
import tracemalloc

import numpy as np
import pytest

from longrein import InputError
from longrein_experiments.runs.sources import load_source


@pytest.fixture
def load():
    """`load(path, **options)` gives the policy and everything that the user is told, as one text."""

    def loaded(path, **options):
        source = load_source(path, **options)
        return source.policy, "\n".join(source.notes)

    return loaded


@pytest.fixture
def observations():
    """`observations(*shape)` gives 12 seeded rows, from typical to far enough out to saturate clips and heads."""

    def rows(*shape):
        spreads = np.array([0.1, 0.3, 0.5, 1, 1, 1, 2, 3, 5, 10, 30, 100]).reshape(-1, *[1] * len(shape))
        return (np.random.default_rng(1).normal(size=(12, *shape)) * spreads).astype(np.float32)

    return rows


@pytest.fixture
def assert_plays():
    """`assert_plays(policy, rows, actions)` feeds the rows as one episode."""

    def check(policy, rows, expected, tolerance=1e-4):
        state, actions = None, []
        for row in rows:
            action, state = policy.step(row, state)
            actions.append(action)
        assert np.shape(actions) == np.shape(expected)
        assert np.ptp(expected, axis=0).any(), "constant actions would prove little"
        np.testing.assert_allclose(actions, expected, rtol=tolerance, atol=tolerance)

    return check


@pytest.fixture
def assert_refused_cheaply(load):
    """`assert_refused_cheaply(file, cause)` caps the CPU time, and the memory of Python and NumPy if asked."""

    def check(file, cause, most_bytes=2**28):
        started = time.process_time()
        with pytest.raises(InputError, match=cause):
            load(file)
        assert time.process_time() - started < 5
        if most_bytes:
            tracemalloc.start()
            with pytest.raises(InputError):
                load(file)
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            assert peak < most_bytes

    return check


@pytest.fixture
def assert_survives_mutation(load):
    """`assert_survives_mutation(file, source)` damages the file in seeded ways and loads the source each time.

    The source may be a function that makes it from the file.
    """

    def check(file, source=None, rounds=200, **options):
        whole, rng, refused = file.read_bytes(), random.Random(0), 0
        load(source() if callable(source) else source or file, **options)
        for _ in range(rounds):
            data = bytearray(whole)
            for _ in range(rng.choice([1, 1, 3])):
                at = rng.randrange(len(data) or 1)
                edits = [
                    (at + 1, rng.randbytes(1)),
                    (at + 4, b"\xff\xff\xff\x7f"),
                    (at + 9, b""),
                    (at, data[at : at + 30]),
                ]
                end, replacement = rng.choice([*edits, *edits, edits[0], (len(data), b"")])
                data[at:end] = replacement
            file.write_bytes(data)
            started = time.process_time()
            try:
                load(source() if callable(source) else source or file, **options)
            except InputError as error:
                refused += 1
                assert len(str(error)) < 10_000
            assert time.process_time() - started < 2
        file.write_bytes(whole)
        assert refused

    return check
