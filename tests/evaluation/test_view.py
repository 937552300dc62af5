"""What `longrein view` does behind its page. tests/systems/test_view_page.py has the page itself."""

import re
import signal
import socket
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import msgpack
import numpy as np
import psutil
import pytest
from websockets.sync.client import connect

from commands import FIXTURES, start
from evaluation.kit import by_hand, pendulum_policy, puck_policy, saved
from longrein import InputError, load_policy
from longrein_base.storage import Location
from longrein_experiments.runs.sources import load_source
from longrein_experiments.viewing.following import Follower, wait_for_checkpoint
from longrein_experiments.viewing.live import Live
from longrein_experiments.viewing.view import view
from longrein_policy.heads import BoxHead
from longrein_policy.inputs import Input
from longrein_training.envs.kinds import make_env
from policies import random_policy
from report.made_run import add_trial, make_run

pytestmark = pytest.mark.usefixtures("project")


def live_of(policy, **env_kwargs):
    return Live(policy, make_env(policy.env, env_kwargs), seed=3)


def advance(live, steps):
    for _ in range(steps):
        live.step()


def test_left_alone_it_runs_the_episodes_of_evaluate_one_after_another():
    policy = random_policy(memory="gru", env="HalfCheetah-v5")
    live = live_of(policy, max_episode_steps=20)
    advance(live, 39)
    assert (live.seed, live.total_reward) == (4, by_hand(policy, make_env(policy.env, {"max_episode_steps": 19}), 4)[0])


def test_a_steered_command_overrides_the_tasks_and_lifts_the_time_limit():
    live = live_of(puck_policy())
    live.steer(np.array([-0.5, 0.8, 0]))
    advance(live, 150)
    assert (live.seed, live.data.qvel.tolist()) == (3, pytest.approx([-0.5, 0.8]))
    live.steer(None)
    advance(live, 90)
    assert (live.seed, live.data.qvel.tolist()) == (4, pytest.approx([0.25, 0], abs=1e-3))


def test_the_tasks_own_command_comes_back_when_steering_ends():
    live = live_of(load_policy(FIXTURES / "go1-walk.safetensors"), command=[0.5, 0, 0])  # It never sets it again.
    live.steer(np.array([-0.3, 0, 0.2]))
    advance(live, 3)
    assert live.command().tolist() == [-0.3, 0, 0.2]
    live.steer(None)
    advance(live, 2)
    assert live.command().tolist() == [0.5, 0, 0]


def test_the_go1_withstands_the_first_push_and_a_fall_is_told():
    first_push = pytest.importorskip("longrein_experiments.viewing.page").FIRST_PUSH
    live = live_of(load_policy(FIXTURES / "go1-walk.safetensors"))
    for forward, left in [(1, 0), (0, 1), (-1, 0), (0, -1)]:
        live.push(first_push * forward, first_push * left)
        advance(live, 50)
    assert (live.falls, live.last_ending) == (0, "")
    live.push(0, 5)
    advance(live, 50)
    assert live.falls == 1
    assert live.last_ending.startswith("fell at 4.")


def test_a_push_adds_its_speed_once_along_the_robots_heading():
    live = live_of(puck_policy(), grip=0)  # Its joints are turned with it.
    live.push(forward=1, left=1)  # As during a pause, no step follows.
    live.push(forward=2, left=-0.5)
    advance(live, 5)
    assert live.data.qvel == pytest.approx([2, -0.5])


def test_a_gymnasium_environment_can_be_pushed_but_has_no_command():
    calm, pushed = (live_of(random_policy(env="HalfCheetah-v5")) for _ in range(2))
    pushed.push(forward=2, left=0)
    calm.step(), pushed.step()
    assert pushed.data.qvel[0] - calm.data.qvel[0] == pytest.approx(2, abs=0.1)
    assert pushed.command() is None


@pytest.mark.slow
def test_an_mjx_task_can_be_pushed_and_steered_and_compiles_its_step_once():
    pytest.importorskip("mujoco_playground")
    env = make_env("evaluation.glider:Glider", {}, physics="native")
    env.task.env.traced_steps = 0
    live = Live(random_policy((Input((3,)),), head=BoxHead("clip", [-1], [1])), env, seed=0)
    live.steer(np.array([0.5, 0, 1]))
    live.step()
    live.push(forward=2, left=0)
    advance(live, 2)
    assert live.data.qvel == pytest.approx([2])
    assert np.asarray(env.state.obs).tolist() == [0.5, 0, 1]
    assert env.task.env.traced_steps == 1


def test_watching_a_run_takes_each_new_checkpoint_that_fits(capsys):
    run, source = make_run("run"), Location.parse("run")
    first = puck_policy(1)
    follower = Follower(first, None, source, partial(load_source, source), make_env(first.env, {}))
    add_trial(run, 0, 0, 1, [first])
    follower.poll()
    assert follower.policy is first
    add_trial(run, 1, 0, 2, [puck_policy(2, origin={"steps": 5000})])
    follower.poll()
    add_trial(run, 2, 0, 3, [pendulum_policy()])
    follower.poll(), follower.poll()
    assert follower.policy.act([0.25, 0, 0])[0] == 0.5
    shown, kept = capsys.readouterr().err.splitlines()
    assert shown == "Now showing trial c1-s0 at step 5,000."
    assert kept.startswith("Warning: keeping the last policy. The policy does not fit")


def test_watching_warns_of_a_damaged_checkpoint_and_does_not_go_back_but_waits_for_an_unfinished_one(capsys):
    run, source = make_run("run"), Location.parse("run")
    add_trial(run, 0, 0, 1, [puck_policy(1), puck_policy(2)])
    attempt = Path("run/checkpoints/c0-s0.0.0")
    shown = load_source(source).policy
    follower = Follower(shown, "c0-s0", source, partial(load_source, source), make_env(shown.env, {}))
    (attempt / "checkpoint_000002").mkdir()
    follower.poll()
    assert capsys.readouterr().err == ""
    (attempt / "checkpoint_000001/policy.safetensors").write_bytes(b"torn")
    follower.poll(), follower.poll()
    (warning,) = capsys.readouterr().err.splitlines()
    assert re.match("Warning: keeping the last policy.*checkpoint_000001 is damaged", warning)
    assert follower.policy is shown


def test_watching_waits_for_a_runs_folder_and_its_first_checkpoint(monkeypatch, capsys):
    events = [
        Path("run").mkdir,
        lambda: add_trial(make_run("run"), 0, 0, None, [], state="pending"),
        lambda: add_trial(make_run("run"), 0, 0, 1, [puck_policy()]),
    ]
    monkeypatch.setattr("time.sleep", lambda _: events.pop(0)())
    wait_for_checkpoint(Location.parse("run"))
    reasons = ["does not exist", "holds no checkpoint", "has no good checkpoint"]
    assert (events, capsys.readouterr().err.splitlines()) == ([], [f"run {reason} yet. Waiting." for reason in reasons])


def test_what_cannot_be_shown_is_refused(monkeypatch):
    with pytest.raises(InputError, match="Pendulum-v1 has no MuJoCo model"):
        live_of(pendulum_policy())
    run = partial(view, saved(puck_policy(), "p.safetensors"), seed=0, watch=False, import_options={}, on_ready=print)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="Give another --port"):
        run({}, port=taken.getsockname()[1])
    with pytest.raises(InputError, match="--env-kwargs takes names"):
        run("g=5", port=0)
    monkeypatch.setitem(sys.modules, "viser", None)
    with pytest.raises(InputError, match="needs the view extra"):
        run({}, port=0)


def texts_sent(client):
    """The new values of the page's fields. viser waits for a camera, and sends two sizes, then compressed msgpack."""
    decompress = pytest.importorskip("zstandard").decompress
    vectors = dict.fromkeys(("look_at", "up_direction"), (0, 0, 1)) | {"position": (1, 1, 1), "wxyz": (1, 0, 0, 0)}
    numbers = dict.fromkeys(("fov", "near", "far", "image_height", "image_width"), 1)
    client.send(msgpack.packb({"type": "ViewerCameraMessage", **vectors, **numbers}))
    while frame := client.recv(timeout=60):
        payload = msgpack.unpackb(decompress(frame[16 : 16 + int.from_bytes(frame[8:16], "little")]))
        yield from (message.get("updates", {}).get("value") for message in payload["messages"])


@pytest.mark.slow
def test_the_command_listens_on_loopback_alone_and_steps_once_a_page_connects():
    viser = pytest.importorskip("viser")
    with start("view", saved(puck_policy(), "p.safetensors"), "--env", "own_envs:Puck", "--port", 0) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:"), url or process.stderr.read()
            listening = [one.laddr for one in psutil.Process(process.pid).net_connections() if one.status == "LISTEN"]
            assert [f"http://{host}:{port}" for host, port in listening] == [url]
            with connect(url.replace("http", "ws"), subprotocols=[f"viser-v{viser.__version__}"], proxy=None) as client:
                assert "0.25 m/s" in islice(texts_sent(client), 2000)
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGINT
