"""Files from Stable-Baselines3 and sb3-contrib, against their own `predict`."""

import base64
import json
import pickle
import shutil
import zipfile
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import longrein
from longrein import InputError
from longrein_base.storage import Location
from longrein_policy.inputs import Input
from longrein_policy.loading import load_stored
from toy_envs import Camera

torch = pytest.importorskip("torch")
sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
vec_env = pytest.importorskip("stable_baselines3.common.vec_env")
nn = torch.nn

BOX = spaces.Box(-np.inf, np.inf, (5,))
BOUNDED = spaces.Box(np.float32([0, -3]), np.float32([10, 1]))
DICT = spaces.Dict([("z", spaces.Box(-9, 9, (2, 2))), ("a", spaces.Discrete(3)), ("m", spaces.Box(-9, 9, (4,)))])


class Noise(gym.Env):
    def __init__(self, observations, actions):
        self.observation_space, self.action_space = observations, actions
        observations.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.reset()[0], 0.0, False, False, {}


def make(algo, observations=BOX, actions=BOUNDED, normalize=None, use_sde=False, **policy_kwargs):
    env = vec_env.DummyVecEnv([lambda: Noise(observations, actions)])
    if normalize is not None:
        env = vec_env.VecNormalize(env, **normalize)
        for _ in range(5):
            env.reset()
    is_camera = observations.shape and max(observations.shape) >= 36
    policy = "MultiInput" if isinstance(observations, spaces.Dict) else "Cnn" if is_camera else "Mlp"
    policy += "LstmPolicy" if algo is contrib.RecurrentPPO else "Policy"
    if is_camera or isinstance(observations, spaces.Dict):  # The encoders' default widths only cost time.
        policy_kwargs["features_extractor_kwargs"] = {"features_dim" if is_camera else "cnn_output_dim": 16}
    extra = {"buffer_size": 10} if algo in (sb3.SAC, sb3.TD3, sb3.DQN, contrib.TQC) else {"n_steps": 64}
    extra |= {"use_sde": True} if use_sde else {}
    model = algo(policy, env, policy_kwargs={"net_arch": [12, 7], **policy_kwargs}, seed=0, **extra)
    for parameter in model.policy.parameters():
        nn.init.normal_(parameter, std=min(0.4, 1.5 / parameter[0].numel() ** 0.5) if parameter.numel() > 999 else 0.4)
    return model


def predictions(model, rows):
    normalizer, state, actions = model.get_vec_normalize_env(), None, []
    for row in rows:
        action, state = model.predict(normalizer.normalize_obs(row) if normalizer else row, state, deterministic=True)
        actions.append(action)
    return np.array(actions)


CASES = {
    "ppo": partial(make, sb3.PPO),
    "ppo elu normalised": partial(make, sb3.PPO, normalize={"clip_obs": 4, "epsilon": 0.01}, activation_fn=nn.ELU),
    "ppo rewards normalised": partial(make, sb3.PPO, normalize={"norm_obs": False}, activation_fn=nn.GELU),
    "ppo gsde squashed": partial(make, sb3.PPO, use_sde=True, squash_output=True, activation_fn=nn.LeakyReLU),
    "ppo linear": partial(make, sb3.PPO, net_arch=[]),
    "ppo deep": partial(make, sb3.PPO, net_arch={"pi": [9] * 7, "vf": [3]}, activation_fn=nn.SiLU),
    "ppo multi-discrete": partial(make, sb3.PPO, actions=spaces.MultiDiscrete([3, 4]), activation_fn=nn.Mish),
    "ppo multi-binary": partial(make, sb3.PPO, actions=spaces.MultiBinary(6)),
    "ppo dict": partial(make, sb3.PPO, DICT, normalize={"norm_obs_keys": ["z", "m"]}),
    "a2c discrete": partial(make, sb3.A2C, actions=spaces.Discrete(6)),
    "sac": partial(make, sb3.SAC, normalize={}),
    "sac gsde": partial(make, sb3.SAC, use_sde=True),
    "sac gsde unclipped": partial(make, sb3.SAC, use_sde=True, clip_mean=0.0, activation_fn=nn.Softplus),
    "td3": partial(make, sb3.TD3),
    "dqn": partial(make, sb3.DQN, actions=spaces.Discrete(6), activation_fn=nn.Tanh),
    "tqc": partial(make, contrib.TQC),
    "recurrent": partial(make, contrib.RecurrentPPO, normalize={}, lstm_hidden_size=6, n_lstm_layers=2),
}


@pytest.mark.parametrize("case", CASES)
def test_the_policy_acts_as_predict_does(case, tmp_path, load, observations, assert_plays):
    model = CASES[case]()
    model.save(tmp_path / "model.zip")
    if normalizer := model.get_vec_normalize_env():
        normalizer.save(tmp_path / "vecnormalize.pkl")
    rows = observations(5)
    if "dict" in case:
        rows = [{"a": n % 3, "m": row[:4], "z": row[1:].reshape(2, 2)} for n, row in enumerate(rows)]
    assert_plays(load(tmp_path / "model.zip")[0], rows, predictions(model, rows))


def test_an_old_zip_with_gym_spaces_shared_layers_and_a_legacy_container(tmp_path, load, observations, assert_plays):
    model = make(sb3.PPO, activation_fn=nn.ReLU)
    model.save(tmp_path / "new.zip")
    data = json.loads(zipfile.ZipFile(tmp_path / "new.zip").read("data"))
    for key in ("observation_space", "action_space"):
        old = pickle.dumps(getattr(model, key), 2).replace(b"gymnasium.", b"gym.")
        data[key][":serialized:"] = base64.b64encode(old).decode()
    names = {"policy_net.0": "shared_net.0", "policy_net.2": "policy_net.0"}
    state = {
        next((key.replace(new, old) for new, old in names.items() if new in key), key): value
        for key, value in model.policy.state_dict().items()
    }
    with zipfile.ZipFile(tmp_path / "old", "w") as archive, archive.open("policy.pth", "w") as file:
        torch.save(state, tmp_path / "weights", _use_new_zipfile_serialization=False)
        file.write((tmp_path / "weights").read_bytes())
        file.close()
        archive.writestr("data", json.dumps(data))
    assert_plays(load(tmp_path / "old")[0], observations(5), predictions(model, observations(5)))
    shutil.unpack_archive(tmp_path / "old", tmp_path / "unpacked", "zip")
    assert_plays(load(tmp_path / "unpacked/policy.pth")[0], observations(5), predictions(model, observations(5)))


def test_each_model_in_a_zoo_folder_gets_its_own_statistics(tmp_path, load):
    model = make(sb3.PPO, spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,)), normalize={})
    normalizer, folder = model.get_vec_normalize_env(), tmp_path / "ppo/Pendulum-v1_1"
    (folder / "Pendulum-v1").mkdir(parents=True)
    files = {900: "rl_model_900_steps.zip", 1000: "rl_model_1000_steps.zip", 1024: "Pendulum-v1.zip"}
    for steps, name in files.items():
        model.num_timesteps, normalizer.obs_rms.mean[:] = steps, steps
        model.save(folder / name)
        is_last = steps == 1024
        normalizer.save(
            folder / ("Pendulum-v1/vecnormalize.pkl" if is_last else f"rl_model_vecnormalize_{steps}_steps.pkl")
        )
    for steps, name in files.items():
        assert load(folder / name)[0].normalizer.mean[0] == steps
    policy, told = load(tmp_path)
    assert (policy.normalizer.mean[0], policy.env) == (1024, "Pendulum-v1")
    assert "Pendulum-v1.zip" in told


def test_missing_or_unclear_statistics_are_never_passed_over(tmp_path, load):
    model = make(sb3.PPO, normalize={}).learn(1)
    model.save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=r"vecnormalize.pkl is missing.*--normalizer"):
        load(tmp_path)
    for name in ("a.pkl", "b.pkl"):
        model.get_vec_normalize_env().save(tmp_path / name)
    with pytest.raises(InputError, match="--normalizer"):
        load(tmp_path)
    assert load(tmp_path, normalizer=tmp_path / "a.pkl")[0].normalizer.clip == 10
    assert load(tmp_path, normalizer="none")[0].normalizer is None
    (tmp_path / "vecnormalize.pkl").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="Git LFS"):
        load(tmp_path)


def test_the_zoos_settings_tell_whether_statistics_are_needed(tmp_path, load):
    make(sb3.SAC).save(tmp_path / "model.zip")
    (tmp_path / "config.yml").write_text("normalize: true")
    with pytest.raises(InputError, match=r"vecnormalize.pkl is missing"):
        load(tmp_path)
    (tmp_path / "config.yml").write_text("normalize: dict(norm_obs=False, norm_reward=True)")
    assert load(tmp_path)[0].normalizer is None
    (tmp_path / "config.yml").write_text("normalize: [true")
    with pytest.raises(InputError, match=r"config.yml is damaged.*give --normalizer"):
        load(tmp_path)


def test_a_model_that_the_zoo_wrapped_does_not_get_the_bare_environment(tmp_path, load):
    make(sb3.PPO, spaces.Box(-8, 8, (3,)), spaces.Box(-2, 2, (1,))).save(tmp_path / "Pendulum-v1.zip")
    assert load(tmp_path)[0].env == "Pendulum-v1"
    (tmp_path / "config.yml").write_text("env_wrapper: rl_zoo3.wrappers.ActionSmoothingWrapper")
    policy, told = load(tmp_path, normalizer="none")
    assert policy.env is None
    assert "config.yml sets env_wrapper" in told


def test_a_custom_policy_class_is_refused_until_its_activation_is_named(tmp_path, load, observations, assert_plays):
    class ReluPolicy(sb3.common.policies.ActorCriticPolicy):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, activation_fn=nn.ReLU, **kwargs)

    model = sb3.PPO(ReluPolicy, Noise(BOX, BOUNDED), n_steps=64, seed=0)
    nn.init.normal_(model.policy.action_net.weight)
    model.save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=r"ReluPolicy is custom.*--activation"):
        load(tmp_path)
    assert_plays(load(tmp_path, activation="relu")[0], observations(5), predictions(model, observations(5)))


def test_a_model_with_action_masks_is_refused_until_a_head_is_chosen(tmp_path, load, observations):
    model, rows = make(contrib.MaskablePPO, actions=spaces.Discrete(6)), observations(5)
    model.save(tmp_path / "model.zip")
    with pytest.raises(InputError, match=r"action masks.*--head none"):
        load(tmp_path)
    allowed = np.arange(6) != np.array(predictions(model, rows))[:, None]
    logits = load(tmp_path, head="none")[0].act(rows)
    masked_actions, _ = model.predict(rows, action_masks=allowed, deterministic=True)
    np.testing.assert_array_equal(np.where(allowed, logits, -np.inf).argmax(1), masked_actions)
    np.testing.assert_array_equal(load(tmp_path, head="argmax")[0].act(rows), predictions(model, rows))


def test_a_model_trained_on_raw_observations_does_not_take_anothers_statistics(tmp_path, load):
    make(sb3.PPO).learn(1).save(tmp_path / "model.zip")
    make(sb3.PPO, normalize={}).get_vec_normalize_env().save(tmp_path / "vecnormalize.pkl")
    with pytest.raises(InputError, match=r"without VecNormalize.*--normalizer none"):
        load(tmp_path)


def test_a_custom_activation_must_be_named(tmp_path, load, observations, assert_plays):
    model = make(sb3.PPO, activation_fn=lambda: nn.LeakyReLU(0.3))
    model.save(tmp_path / "model.zip")
    with pytest.raises(InputError, match="--activation"):
        load(tmp_path)
    assert_plays(load(tmp_path, activation="leaky_relu:0.3")[0], observations(5), predictions(model, observations(5)))


CAMERA = spaces.Box(0, 255, (3, 44, 52), np.uint8)
CAMERAS = spaces.Dict(a=CAMERA, b=BOX, c=spaces.Box(0, 255, (1, 36, 36), np.uint8), d=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("algo", "space", "options"),
    [
        (sb3.PPO, CAMERA, {}),
        (sb3.PPO, CAMERAS, {"share_features_extractor": False}),
        (sb3.SAC, CAMERAS, {}),
        (sb3.TD3, CAMERA, {}),
        (contrib.RecurrentPPO, CAMERAS, {"lstm_hidden_size": 8}),
        (sb3.PPO, spaces.Box(0, 4, (1, 36, 36)), {"normalize_images": False}),
    ],
)
def test_policies_of_images(algo, space, options, tmp_path, load, assert_plays):
    model = make(algo, space, spaces.Box(-99, 99, (2,)), **options)
    model.save(tmp_path / "model.zip")
    rows = [space.sample() for _ in range(6)]
    assert_plays(load(tmp_path / "model.zip")[0], rows, predictions(model, rows))


def test_an_image_is_taken_as_the_environment_gives_it(tmp_path, assert_plays):
    model = make(sb3.PPO, Camera.observation_space, Camera.action_space)
    model.save(tmp_path / "model.zip")
    rows = [Camera.observation_space.sample() for _ in range(6)]
    assert_plays(longrein.load_policy(tmp_path / "model.zip", env="toy_envs:Camera"), rows, predictions(model, rows))


def test_each_of_two_images_of_one_size_keeps_its_own_channel_order(tmp_path, load, assert_plays):
    space = spaces.Dict(a=CAMERA, b=CAMERA)
    model = make(sb3.PPO, space, spaces.Box(-99, 99, (2,)))
    model.save(tmp_path / "model.zip")
    env = (Input((44, 52, 3), ("a",)), Input((3, 44, 52), ("b",))), load(tmp_path)[0].head, None
    policy, _ = load_stored(Location(str(tmp_path)), describe_env=lambda _: env, env="Cameras-v0")
    rows = [space.sample() for _ in range(6)]
    assert_plays(policy, [{"a": row["a"].transpose(1, 2, 0), "b": row["b"]} for row in rows], predictions(model, rows))


def test_what_cannot_be_expressed_is_refused(tmp_path, load):
    class Doubled(sb3.common.torch_layers.FlattenExtractor):
        def forward(self, observations):
            return 2 * observations

    make(sb3.PPO, features_extractor_class=Doubled).save(tmp_path / "custom.zip")
    make(sb3.PPO, spaces.Box(0, 255, (1, 4, 4), np.uint8)).save(tmp_path / "pixels.zip")
    for name, cause in {"custom.zip": "Doubled", "pixels.zip": "images"}.items():
        with pytest.raises(InputError, match=cause):
            load(tmp_path / name)


def test_a_damaged_model_gives_a_policy_or_our_error(tmp_path, assert_survives_mutation):
    model = make(sb3.PPO, normalize={}, net_arch=[2])
    model.save(tmp_path / "model.zip")
    model.get_vec_normalize_env().save(tmp_path / "vecnormalize.pkl")
    shutil.unpack_archive(tmp_path / "model.zip", tmp_path / "model")
    for name in ("model.zip", "model/data"):
        assert_survives_mutation(tmp_path / name, rounds=100)
    assert_survives_mutation(tmp_path / "vecnormalize.pkl", tmp_path / "model.zip", rounds=100)
