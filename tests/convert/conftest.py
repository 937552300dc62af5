import numpy as np
import pytest

from longrein_cluster.sources import load_source


@pytest.fixture
def load():
    """`load(path, **facts)` gives the policy and everything that the user is told, as one text."""

    def loaded(path, **facts):
        source = load_source(path, **facts)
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
