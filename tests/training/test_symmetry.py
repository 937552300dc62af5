"""`network.symmetric`, and the check of a task's `mirror`."""

import jax
import mujoco
import numpy as np
import pytest
from gymnasium.spaces import Box

import longrein
from longrein.robots import Go1Walk
from longrein_base.errors import InputError
from longrein_policy.layers import Activation, Dense
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import prepare_env
from longrein_training.envs.mujoco.mirror import check_mirror
from longrein_training.nn.optimizer import Adam
from longrein_training.obs.mirror import Reflection
from longrein_training.obs.statistics import RunningMeanStd
from trainers import advance, saved, settings, stored_obs, trainer

XML = """<mujoco><worldbody><body>
  <joint name="x" type="slide" axis="1 0 0"/><joint name="y" type="slide" axis="0 1 0"/><geom size="0.1" mass="0.01"/>
</body></worldbody><actuator><motor joint="x"/><motor joint="y"/></actuator></mujoco>"""
SIZES = {"left": 1, "right": 1, "offset": 2, "privileged": 2}
PUCK = f"env={__name__}:Puck num_envs=8 network.hidden=8,5 steps=256"
PPO = f"{PUCK} ppo.rollout=16 ppo.minibatch=32 ppo.epochs=5"
SAC = f"{PUCK} algo=sac sac.warmup=64 sac.batch=16 sac.updates_per_step=0.25"


class Puck(longrein.MujocoTask):
    """A left and a right thruster push it to a goal."""

    max_steps = 20
    action_space = Box(-1, 1, (3,))

    def __init__(self, right_thrust=1):
        self.memory, self.noise = {"goal": (2,)}, {"offset": 0.01}
        self.model, self.right_thrust = mujoco.MjModel.from_xml_string(XML), right_thrust

    def reset(self, sim, ids, rng):
        sim.memory["goal"][ids] = rng.uniform([0, -1], [1, 1], (len(ids), 2))

    def control(self, sim, action):
        left, right, sideways = action.T * [[1], [self.right_thrust], [1]]
        sim.ctrl[:] = np.column_stack([left + right, left - right + sideways])

    def observe(self, sim):
        offset = sim.memory["goal"] - sim.qpos
        return {
            "left": offset[:, 1:].clip(0),
            "right": (-offset[:, 1:]).clip(0),
            "offset": offset,
            "privileged": sim.qvel,
        }

    def reward(self, sim, action):
        return -np.square(sim.memory["goal"] - sim.qpos).sum(1)

    def mirror(self, obs, action):
        flipped = {name: obs[name] * [1, -1] for name in ("offset", "privileged")}
        return {"left": obs["right"], "right": obs["left"], **flipped}, action[:, [1, 0, 2]] * [1, 1, -1]


def asymmetry(policy):
    """Give the largest difference between the mirrored actions and the actions on a mirrored episode."""
    task, rng, state, mirrored_state, gaps = Puck(), np.random.default_rng(0), None, None, []
    for _ in range(4):
        obs = {name: rng.normal(size=(16, size)) for name, size in SIZES.items()}
        action, state = policy.step(obs, state)
        assert action.std() > 1e-3
        mirrored_obs, expected = task.mirror(obs, action)
        found, mirrored_state = policy.step(mirrored_obs, mirrored_state)
        gaps.append(np.abs(found - expected).max())
    return max(gaps)


@pytest.fixture(scope="module")
def tied():
    return advance(trainer(f"{PPO} network.symmetric=true network.history=3 optimizer=soap"))


@pytest.fixture(scope="module")
def untied():
    return advance(trainer(PPO))


def test_a_tied_policy_is_equivariant_and_has_ordinary_layers(tied, untied):
    assert asymmetry(tied.policy()) < 1e-6 < 1e-3 < asymmetry(untied.policy())
    assert {type(layer) for layer in tied.policy().layers} == {Dense, Activation}
    left, right, _ = tied.engine.state.actor.params["log_std"]
    assert left == right != np.log(np.float32(0.6))


@pytest.mark.parametrize("memory", ["gru", "lstm"])
def test_a_recurrent_policy_is_equivariant_after_any_gradient(memory):
    running, rng = trainer(f"{PPO} network.symmetric=true network.memory={memory}"), np.random.default_rng(0)
    state = running.engine.state
    grads = jax.tree.map(lambda array: rng.standard_normal(array.shape, np.float32), state.actor.params)
    running.engine.state = state._replace(actor=jax.jit(lambda: state.actor.apply_gradients(grads, Adam(0.1)))())
    assert asymmetry(running.policy()) < 1e-6


def test_sac_has_an_equivariant_actor_and_invariant_critics():
    running = advance(trainer(f"{SAC} network.symmetric=true network.history=2 optimizer=soap"))
    assert asymmetry(running.policy()) < 1e-6
    rng, mirror, engine = np.random.default_rng(0), running.trial.obs.mirror, running.engine
    rows, action = rng.normal(size=(16, len(mirror.row.source))), rng.uniform(-1, 1, (16, 3))
    values = [
        np.array(engine.algorithm.critic_outputs(engine.state.critics.params, stored_obs(running, rows), action))
        for rows, action in [(rows, action), (mirror.row(rows), mirror.action(action)), (rows, mirror.action(action))]
    ]
    np.testing.assert_allclose(values[1], values[0], atol=1e-6)
    assert np.abs(values[2] - values[0]).max() > 1e-3


def test_tied_statistics_are_those_of_the_samples_with_their_mirror_images():
    reflection, rng = Reflection(np.array([1, 0, 2, 3]), np.float32([-1, -1, -1, 1])), np.random.default_rng(0)
    samples, rms = rng.normal([1, 2, 3, 4], [4, 3, 2, 1], (3, 50, 4)), RunningMeanStd.create(4)
    for batch in samples:
        rms = reflection.pool(rms.update(batch))
    both = np.vstack([*samples, *reflection(samples)])
    np.testing.assert_allclose([rms.mean, rms.variance], [both.mean(0), both.var(0)], atol=1e-12)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda obs, action: (obs | {"offset": obs["offset"] + 1}, action), r"does more to offset\[0\]"),
        (lambda obs, action: (obs | {"offset": abs(obs["offset"])}, action), r"does more to offset\[0\]"),
        (lambda obs, action: (obs | {"left": action[:, :1]}, action), r"does more to left\[0\]"),
        (lambda obs, action: (obs, action[:, [0, 2, 1]]), r"not its own inverse.* action\[0\]"),
        (lambda obs, action: (obs | {"left": -obs["left"]}, action), r"not its own inverse.* left\[0\]"),
        (lambda obs, action: (obs | {"offset": obs["left"]}, action), r"gave 'offset' the shape \(5, 1\)"),
        (lambda obs, action: ({"left": obs["left"]}, action), "leaves out the observation 'offset'"),
        (lambda obs, action: obs["lost"], "KeyError: 'lost'"),
        (lambda obs, action: (obs, action * [1, 1, -1]), r"mirror\(\) is wrong.*action\[2\]"),
    ],
)
def test_a_mirror_that_is_wrong_is_refused_with_the_cause(change, cause):
    class Wrong(Puck):
        def mirror(self, obs, action):
            return change(*super().mirror(obs, action))

    with pytest.raises(InputError, match=f"(?s)'network.symmetric' cannot be true.*{cause}"):
        longrein.Trainer({"env": Wrong, "network.symmetric": True})


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"noise": {"left": 0.1}}, "the noise of left[0]"),
        ({"action_space": Box(0, 1, (3,))}, "the bounds of action[2]"),
    ],
)
def test_noise_and_bounds_must_be_alike_on_both_sides(attributes, cause):
    task = Puck()
    vars(task).update(attributes)
    assert cause in check_mirror(task)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{PPO} env_kwargs.right_thrust=0.5", "Puck is lopsided"),
        (f"{PPO} network.actor_obs=left,offset", r"reads left\[0\], but not its mirror image right\[0\]"),
        ("env=toy_tasks:Cart", r"Cart has no mirror\(obs, action\)"),
        ("env=Pendulum-v1", "only a longrein.MujocoTask has a mirror"),
    ],
)
def test_where_ties_would_be_wrong_true_is_refused_and_auto_trains_untied_with_a_warning(text, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        trainer(f"{text} network.symmetric=true")
    running = trainer(f"{text} network.symmetric=auto")
    running.describe()
    assert running.engine.state.actor.ties is None
    assert running.told[-1].startswith("Warning: mirrored weights are not tied")
    assert running.told[-1].endswith(str(refusal.value).partition(": ")[2])


def test_auto_does_not_trust_an_inherited_mirror_where_a_subclass_changes_the_task():
    def is_tied(task, symmetric):
        given = settings(f"{PPO} network.symmetric={symmetric}")
        return not isinstance(prepare_env(EnvRequest(given, maker=task)).spec.mirror, str)

    class Slight(Puck):
        def reward(self, sim, action):
            return super().reward(sim, action) + 1e-3 * action[:, 0]

    class Watched(Puck):
        def metrics(self, sim):
            return {"time": sim.time}

    assert not is_tied(Slight, "auto")
    assert is_tied(Slight, "true")
    assert is_tied(Watched, "auto")


class Limping(Go1Walk):
    def reward(self, sim, action):
        return super().reward(sim, action) | {"limp": -0.01 * self.feet.contact(sim)[:, 0]}


class Sensing(Go1Walk):
    def observe(self, sim):
        return super().observe(sim) | {"sideways": sim.qvel[:, 1:2]}


class Armed(Go1Walk):
    def __init__(self):
        super().__init__()
        self.model.body_ipos[self.model.body("trunk").id, 1] = 0.01


class Forgetful(Go1Walk):
    def mirror(self, obs, action):
        mirrored, action = super().mirror(obs, action)
        return mirrored | {"clock": obs["clock"]}, action


def test_an_observation_that_is_too_wide_to_check_is_not_tied():
    task = type("Wide", (Puck,), {"observe": lambda self, sim: np.zeros((sim.nsim, 2000))})()
    assert "observes 2,000 values" in check_mirror(task)


def test_a_subclass_of_the_go1_gets_the_steps_that_untied_weights_need():
    exact, subclass = settings("env=longrein.robots:Go1Walk"), settings(f"env={__name__}:Limping")
    assert subclass.steps > 2 * exact.steps
    assert subclass.network == exact.network


def test_the_go1s_mirror_holds():
    assert not isinstance(check_mirror(Go1Walk()), str)


@pytest.mark.parametrize(
    ("task", "cause"), [(Limping, "reward/limp"), (Sensing, "'sideways'"), (Armed, "gravity[1]"), (Forgetful, "clock")]
)
def test_a_lopsided_go1_is_found_out(task, cause):
    assert cause in check_mirror(task())


def test_init_from_is_tied_only_if_its_policy_is(tied, untied):
    text = f"{PPO} network.symmetric=true"
    assert asymmetry(advance(trainer(text, init_policy=tied.policy())).policy()) < 1e-6
    with pytest.raises(InputError, match="'init_from' was not trained with this mirror"):
        trainer(text, init_policy=untied.policy())


def test_a_resume_never_ties_weights_that_were_trained_untied(untied, tmp_path):
    checkpoint = saved(untied, tmp_path / "untied")
    with pytest.raises(InputError, match="the checkpoint was not trained with this mirror"):
        trainer(f"{PPO} network.symmetric=true").restore(checkpoint)
    policies = []
    for symmetric in ("false", "auto"):
        running = trainer(f"{PPO} network.symmetric={symmetric} lr_schedule=constant")
        running.restore(checkpoint)
        running.step()
        policies.append(running.policy())
    assert "not tied after all" in running.told[0]
    np.testing.assert_array_equal(policies[0].layers[0].weight, policies[1].layers[0].weight)
    np.testing.assert_array_equal(policies[0].normalizer.mean, policies[1].normalizer.mean)
