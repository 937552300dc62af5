import os
import subprocess
import sys

import gymnasium
import mujoco
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.mujoco import MujocoRenderer

from evaluation.kit import assert_shows_motion, by_hand, corridor_policy, decode, pendulum_policy, saved
from longrein import MujocoTask
from longrein_experiments.evaluation.episodes import run_episode
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_training.envs.interface import EnvRequest
from longrein_training.envs.kinds import make_env, prepare_env
from longrein_training.rendering import backends, meshes
from longrein_training.rendering.camera import camera_for
from longrein_training.rendering.renderer import VideoRenderer
from longrein_training.rendering.simulation import simulation_of
from policies import random_policy
from trainers import settings


def render(policy, env, steps, seed=0, **options):
    video_renderer = VideoRenderer(env, **options)
    episode = run_episode(policy, env, seed, steps, video_renderer.capture)
    return episode, video_renderer.finish(), video_renderer


def test_videos_stay_whole_when_environments_come_and_go(renderer):
    videos = []
    for seeds in ([0, 1, 2], [3]):
        with make_env("HalfCheetah-v5", {}) as env:
            videos += [render(random_policy(), env, 5, seed) for seed in seeds]
    for _, video, video_renderer in videos:
        assert video_renderer.method == renderer
        assert_shows_motion(video)


def test_a_video_keeps_real_time_and_changes_no_score(renderer):
    policy = random_policy((Input((11,)),), head=BoxHead("rescale", -np.ones(3), np.ones(3)))
    env = make_env("Hopper-v5", {"terminate_when_unhealthy": False, "max_episode_steps": 50})
    episode, video, _ = render(policy, env, 1000)
    frames, frame_seconds = decode(video)
    assert (len(frames) - 1) * frame_seconds == pytest.approx(50 * 0.008)
    assert len(frames) == 11
    assert (episode.total_reward, episode.length) == by_hand(policy, env, 0)


def test_the_floor_goes_on_under_a_robot_that_has_run_far(renderer):
    env = make_env("HalfCheetah-v5", {})
    env.unwrapped.init_qpos[0] = 500
    bottom = decode(render(random_policy(), env, 1)[1])[0][0, -30]
    assert np.ptp(bottom[:, 1]) > 25  # Light and dark tiles.


def test_the_camera_follows_a_users_own_robot(project, renderer):
    policy = random_policy((Input((3,)),), head=BoxHead("rescale", [-1], [1]))
    env = make_env("own_envs:Ball", {})
    frames, _ = decode(render(policy, env, 1000)[1])
    assert env.unwrapped.data.qpos[0] > 2
    red, green, _ = frames[:, 240, 240].T
    assert (red > green + 60).all()


def first_frame(xml):
    env = gymnasium.Env()
    env.model = mujoco.MjModel.from_xml_string(xml)
    mujoco.mj_forward(env.model, data := mujoco.MjData(env.model))
    env.data, before = data, env.model.mesh_face.copy()
    video_renderer = VideoRenderer(env)
    video_renderer.capture()
    frames, _ = decode(video_renderer.finish())
    assert np.array_equal(env.model.mesh_face, before)
    return frames[0]


@pytest.mark.parametrize("light", ["", '<light pos="-50 0 2"/>'], ids=["no light", "a lamp left behind"])
def test_a_bare_model_is_lit_from_above_over_a_floor_that_shows_its_motion(renderer, light):
    frame = first_frame(f"""<mujoco><worldbody>{light}<geom type="plane" size="0 0 1"/>
        <body><freejoint/><geom type="box" size=".3 .3 .1" rgba="1 0 0 1"/></body></worldbody></mujoco>""")
    assert frame[220, 240, 0] > 170  # The box's top.
    assert frame[-60:].mean() > 100
    assert np.ptp(frame[-30, :, 1]) > 25  # Light and dark tiles.
    is_box = frame[:, 240, 0] > frame[:, 240, 1] + 60
    assert np.flatnonzero(is_box).max() < 300  # Its lower half is under the floor.


def is_red(frame):
    return frame[..., 0] > frame[..., 1] + 60


@pytest.mark.parametrize("floor", ["", '<geom type="plane" size="0 0 1"/>'], ids=["sky", "drawn floor"])
def test_a_translucent_geom_is_drawn_and_hides_nothing_around_it(renderer, floor):
    xml = """<mujoco><worldbody>{}<body pos="0 0 1"><freejoint/><geom size=".2" rgba="1 0 0 {}"/></body></worldbody>
        </mujoco>"""
    opaque, translucent, faint = (first_frame(xml.format(floor, alpha)) for alpha in (1, 0.9, 0.3))
    assert is_red(translucent).sum() > 0.9 * is_red(opaque).sum() > 10_000
    assert np.abs(translucent - opaque)[:100].max() < 12
    if renderer != "ray casting":  # Which draws every geom opaque.
        assert faint[240, 240, 2] > opaque[240, 240, 2] + 25  # The blue of what is behind it.


@pytest.mark.parametrize(
    ("group", "actuator"),
    [(0, 'site="hub" gear="0 0 1 0 0 0"'), (0, 'tendon="spin"'), (3, 'joint="rotor"')],
    ids=["site", "tendon", "group 3"],
)
def test_the_driven_robot_is_in_the_picture_and_not_a_payload_with_more_joints(renderer, group, actuator):
    frame = first_frame(f"""<mujoco><worldbody><geom type="plane" size="0 0 1"/>
        <body pos="9 9 1"><freejoint/><geom size=".3"/><body><joint type="ball"/><geom size=".1"/></body></body>
        <body pos="0 0 1"><freejoint/><geom size=".2" rgba="1 0 0 1" group="{group}"/><site name="hub"/>
        <body><joint name="rotor"/><geom size=".01" group="{group}"/></body></body></worldbody>
        <tendon><fixed name="spin"><joint joint="rotor" coef="1"/></fixed></tendon>
        <actuator><motor {actuator}/></actuator></mujoco>""")
    assert is_red(frame)[200:280, 200:280].all()


@pytest.mark.parametrize("ground", ['type="hfield" hfield="hills"', 'type="box" size="200 200 .1" group="3"'])
def test_wide_terrain_shows_under_a_whole_robot(renderer, ground):
    frame = first_frame(f"""<mujoco><asset><hfield name="hills" nrow="2" ncol="2" size="200 200 .1 1"/></asset>
        <worldbody><geom {ground} rgba="0 .8 0 1"/>
        <body pos="0 0 .3"><freejoint/><geom size=".1" rgba="1 0 0 1"/></body></worldbody></mujoco>""")
    assert is_red(frame)[200:280, 200:280].all()
    assert (frame[-40:, :, 1] > frame[-40:, :, 2] + 60).all()


class MovingGoal(MujocoTask):
    """This task's goal, a site or a geom, crosses the picture, grows and turns red."""

    def __init__(self, kind):
        self.kind, self.frame_skip = kind, 20
        self.model = mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody><{kind} size=".1" rgba="0 1 0 1"/>
            <camera name="track" pos="0 0 3"/><body pos="9 0 0"><joint name="j"/><geom size=".1"/></body></worldbody>
            <actuator><motor joint="j"/></actuator></mujoco>""")

    def reset(self, sim, ids, rng):
        pass

    def after_step(self, sim):
        sim.expand(f"{self.kind}_pos")[:, 0, 0] = 10 * sim.time
        sim.expand(f"{self.kind}_size")[:, 0, 0] = 0.1 + sim.time
        sim.expand(f"{self.kind}_rgba")[:, 0] = 1, 0, 0, 1

    def observe(self, sim):
        return sim.qpos

    def reward(self, sim, action):
        return sim.qpos[:, 0]


@pytest.mark.parametrize("kind", ["site", "geom"])
def test_a_goal_that_the_task_changes_within_an_episode_changes_in_the_video(renderer, kind):
    if (renderer, kind) == ("ray casting", "site"):
        pytest.skip("ray casting draws no sites")
    policy = random_policy((Input((1,)),), head=BoxHead("clip", [-1], [1]))
    frames, _ = decode(render(policy, make_env("own:Task", {"kind": kind}, maker=MovingGoal), 2)[1])
    first, second = (np.nonzero(is_red(frame))[1] for frame in frames[1:])
    assert second.mean() - first.mean() == pytest.approx(0.4 / 3 * 240 / np.tan(np.pi / 8), abs=5)
    assert len(second) > len(first)


def test_a_fine_mesh_is_rendered_with_few_triangles_and_looks_the_same(renderer, monkeypatch):
    xml = """<mujoco><asset><mesh name="ring" builtin="supertorus" params="150 .3 1 1"/></asset>
        <worldbody><geom type="mesh" mesh="ring" rgba="1 0 0 1"/></worldbody></mujoco>"""
    monkeypatch.setattr(meshes, "_TRIANGLES", 10**6)
    fine = first_frame(xml)
    monkeypatch.setattr(meshes, "_TRIANGLES", 3000)
    coarse, model = first_frame(xml), mujoco.MjModel.from_xml_string(xml)
    assert (fine[..., 0] > fine[..., 1] + 60).mean() > 0.1
    assert (np.abs(coarse - fine) > 40).mean() < 0.005
    meshes.coarsen_meshes(model)
    assert model.mesh_facenum[0] <= 3000 < model.nmeshface / 10


def test_an_environment_whose_robot_stays_is_seen_from_its_own_default_view():
    with make_env("Pusher-v5", {}) as env:
        env.reset(seed=0)
        camera = camera_for(simulation_of(env))
    assert (camera.type, camera.distance, camera.elevation) == (mujoco.mjtCamera.mjCAMERA_FREE, 4, -45)


@pytest.mark.parametrize(("walls", "is_followed"), [([], True), (["2 0", "-2 0", "0 2", "0 -2"], False)])
def test_a_robot_is_followed_unless_walls_keep_it_in_the_default_view(walls, is_followed):
    geoms = "".join(f'<geom type="box" size="1 1 1" pos="{place} 0"/>' for place in walls)
    ball = '<body><joint type="slide"/><geom size="0.1"/></body>'
    model = mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{geoms}{ball}</worldbody></mujoco>")
    mujoco.mj_forward(model, data := mujoco.MjData(model))
    maze, robot = gymnasium.Env(), gymnasium.Env()
    maze.model, maze.data, maze.robot = model, data, robot
    robot.mujoco_renderer = MujocoRenderer(model, data, {"distance": 9})
    camera = camera_for(simulation_of(maze))
    assert (camera.type == mujoco.mjtCamera.mjCAMERA_TRACKING, camera.distance != 9) == (is_followed, is_followed)


def test_a_function_that_passes_its_arguments_on_gets_the_render_mode_and_has_a_control_period():
    def make(**kwargs):
        return ForgetsWhenClosed(**kwargs)

    assert make_env("mine", {}, "rgb_array", maker=make).render_mode == "rgb_array"
    assert prepare_env(EnvRequest(settings("env=mine"), maker=make)).spec.control_period == 0.05


class ForgetsWhenClosed(PendulumEnv):
    """As dm_control's do."""

    def close(self):
        del self.dt


def test_full_quality_smooths_edges_of_the_same_view(renderer):
    policy = random_policy((Input((4,)),), head=BoxHead("rescale", [-3], [3]))
    env = make_env("InvertedPendulum-v5", {})
    fast, full = (decode(render(policy, env, 1, full_quality=quality)[1])[0][0] for quality in (False, True))
    cart_fast, cart_full = (frame[..., 0] > frame[..., 2] + 60 for frame in (fast, full))
    assert (cart_fast & cart_full).sum() > 0.8 * cart_fast.sum() > 100
    assert np.abs(fast - full).max() > 30


def test_classic_control_is_drawn_by_its_own_render(monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    monkeypatch.setenv("SDL_VIDEODRIVER", "offscreen")
    with make_env("Pendulum-v1", {}, "rgb_array") as env:
        video = render(pendulum_policy(), env, 10)[1]
    assert_shows_motion(video)
    assert decode(video)[1] == pytest.approx(0.05)  # Its `dt`, where its metadata claims 30 frames a second.


def test_frames_of_odd_size_are_encoded(project):
    frames, frame_seconds = decode(render(corridor_policy(), make_env("own_envs:Drawn", {}, "rgb_array"), 99)[1])
    assert frames.mean(axis=(1, 2, 3)) == pytest.approx(20 * np.arange(13), abs=4)
    assert frame_seconds == 0.25


def test_a_failure_to_draw_does_not_cost_the_episode(project):
    episode, video, video_renderer = render(
        corridor_policy(), make_env("own_envs:Drawn", {"broken": True}, "rgb_array"), 99
    )
    assert (episode.length, video, video_renderer.problem) == (12, None, "RuntimeError: out of paint")


@pytest.mark.skipif(sys.platform != "linux", reason="hides libraries from Linux's loader")
def test_without_any_gl_library_there_is_still_a_video(tmp_path):
    for name in ("EGL.so.1", "GL.so.1", "GLX.so.0", "OpenGL.so.0", "OSMesa.so.8", "OSMesa.so.6"):
        for spelling in (name, name.rpartition(".")[0]):
            (tmp_path / f"lib{spelling}").touch()  # The loader gives up at an empty file.
    source = saved(random_policy(env="HalfCheetah-v5"), tmp_path / "policy.safetensors")
    code = f"""
from evaluation.kit import fill
from longrein_training.rendering.backends import find_backend
fill({str(source)!r}, "out", episodes=1, videos=1, max_steps=5)
assert find_backend(False).backend is None
"""
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path), "MUJOCO_GL": ""}
    subprocess.run([sys.executable, "-c", code], env=env, cwd=tmp_path, check=True)
    (video,) = tmp_path.glob("out/*.mp4")
    assert_shows_motion(video.read_bytes())


@pytest.mark.skipif(sys.platform != "linux", reason="EGL is for Linux")
def test_nvidias_driver_is_hidden_unless_a_gpu_is_asked_for(tmp_path, monkeypatch):
    for name in ("10_nvidia.json", "50_mesa.json"):
        (tmp_path / name).touch()
    monkeypatch.setattr(backends, "_EGL_VENDOR_FOLDERS", [tmp_path])
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    vendors = [backends.candidates(gpu)[0].variables.get("__EGL_VENDOR_LIBRARY_FILENAMES") for gpu in (False, True)]
    assert vendors == [str(tmp_path / "50_mesa.json"), None]
