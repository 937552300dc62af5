"""Every page is followed from top to bottom, in a folder where the README has been followed before."""

import os
import shutil
from contextlib import suppress

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import longrein
from clusters import new_cluster
from commands import SHARED, wait_for
from manual.blocks import ROOT, Reader, as_one_class, blocks_of, shortened
from stores import running

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1800)]
# These have tests of their own below. tests/training/test_extending.py runs the blocks of architecture.md.
SPECIAL = ("architecture", "cluster", "health", "on-a-robot", "own-robot", "serving")
PAGES = [page.stem for page in sorted(ROOT.glob("docs/*.md")) if page.stem not in SPECIAL and blocks_of(page)]
# What the C snippet leaves to the robot.
ROBOT = """
#include <stdio.h>
#include <stdlib.h>
static int steps;
static void halt(void) { exit(1); }
static void read_gyro(float *gyro) { gyro[0] = gyro[1] = gyro[2] = 0; }
static void send(int motor, float target) { printf("%d %f\\n", motor, target); }
static void wait_for_next(float seconds) { if (++steps == 3) exit(0); }
"""


def page(name):
    return blocks_of(f"docs/{name}.md")


def add_the_go1_of_playground(folder, monkeypatch):
    if not SHARED.exists():
        pytest.skip("Playground's Go1 and its Brax checkpoint are not here.")
    monkeypatch.setenv("MENAGERIE_ROOT", str(SHARED / "menagerie"))
    (folder / "brax-go1").symlink_to(SHARED / "samples/brax-orbax-go1")


@pytest.fixture(scope="module")
def after_the_readme(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home") / "readme"
    shutil.copytree(ROOT / "examples", folder / "examples")
    with Reader(folder) as reader:
        reader.follow(blocks_of("README.md"))
    return folder


@pytest.fixture
def folder(after_the_readme, request):
    """All lie in one home, and so share its compiled code."""
    name = request.node.name.replace("[", "-").rstrip("]")
    return shutil.copytree(
        after_the_readme, after_the_readme.with_name(name), ignore=shutil.ignore_patterns("eval", "*.log")
    )


@pytest.fixture(scope="module")
def cluster_variables():
    """Of a Ray with its job server, and of an S3 server that has my-bucket."""
    with running("s3") as store, new_cluster(token=False) as cluster:
        store.request("PUT", "/my-bucket")
        cluster.env |= store.variables
        cluster.start_head(cpus=2)
        yield cluster.env | {"RAY_API_SERVER_ADDRESS": cluster.url, "RAY_DASHBOARD_ADDRESS": cluster.url}


def test_the_readme_leaves_a_policy_and_a_video(after_the_readme):
    assert longrein.load_policy(after_the_readme / "cheetah.safetensors").env == "HalfCheetah-v5"
    assert list(after_the_readme.glob("runs/go1/eval/*.mp4"))


@pytest.mark.parametrize("name", PAGES)
def test_a_page_can_be_followed(name, folder, monkeypatch):
    if any("brax-go1" in text for _, text in page(name)):
        add_the_go1_of_playground(folder, monkeypatch)
    with Reader(folder) as reader:
        reader.follow(page(name))


def test_the_first_episode_that_diverged_can_be_replayed(folder):
    with Reader(folder) as reader:
        unstable = "env=HalfCheetah-v5 env_kwargs.reset_noise_scale=1e6 num_envs=2 health.max_diverged=1"
        reader.shell(f"longrein train {unstable} steps=20k --out runs/robot")
        reader.follow(page("health"))


def test_the_steps_of_a_robots_task_add_up_to_one_that_trains(folder):
    (folder / "walk.py").write_text(as_one_class([text for kind, text in page("own-robot") if kind == "python"]))
    shutil.copy(ROOT / "longrein/robots/go1.xml", folder / "robot.xml")
    with Reader(folder) as reader:
        reader.follow(block for block in page("own-robot") if block[0] != "python")
    assert longrein.load_policy(folder / "runs/walk").feature_width == 20


def test_the_robots_loop_in_c_sends_a_target_to_each_motor(folder):
    (snippet,) = (text for kind, text in page("on-a-robot") if kind == "c")
    declarations, body = snippet.rsplit("\n\n", 1)
    (folder / "loop.c").write_text(f"{ROBOT}{declarations}\nint main(void) {{\n{body}}}\n")
    with Reader(folder) as reader:
        reader.follow(block for block in page("on-a-robot") if block[0] != "c")
        reader.run("cc", "loop.c", "policy.c", "-lm", "-o", "loop")
        sent = np.loadtxt(reader.run("./loop").splitlines())
    assert sent[:, 0].tolist() == [*range(12)] * 3
    np.testing.assert_allclose(sent[-3:, 1], [0, 0.9, -1.8], atol=0.4)  # A leg's angles when standing.


def test_a_policy_is_served(folder):
    with Reader(folder) as reader:
        reader.follow(block for block in page("serving") if block[0] != "yaml")


def test_a_sweep_runs_here_and_as_a_job(folder, cluster_variables):
    with Reader(folder, cluster_variables) as reader:
        reader.follow(page("cluster"))
        assert reader.run("longrein", "status", "s3://my-bucket/runs/sweep").count("_seed-") >= 16


def test_the_config_for_serve_deploys(folder, cluster_variables):
    (config,) = (text for kind, text in page("serving") if kind == "yaml")
    (folder / "serve.yaml").write_text(config)

    def served_action():
        with suppress(longrein.LongreinError), longrein.Client("http://127.0.0.1:8000", token="YOUR_TOKEN") as client:
            return client.act(np.zeros(17)).tolist()

    with Reader(folder, cluster_variables) as reader:
        reader.shell("longrein export runs/cheetah -o s3://my-bucket/cheetah.safetensors\nserve deploy serve.yaml")
        reader.callback(reader.shell, "serve shutdown --yes")
        expected = longrein.load_policy(folder / "cheetah.safetensors").act(np.zeros(17))
        np.testing.assert_allclose(wait_for(served_action), expected, atol=1e-6)


def test_the_notebook_films_trains_on_and_deploys(tmp_path, monkeypatch):
    add_the_go1_of_playground(tmp_path, monkeypatch)
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    for cell in notebook.cells:
        cell.source = shortened(cell.source)
    NotebookClient(notebook, resources={"metadata": {"path": os.fspath(tmp_path)}}).execute()
    shown = str([cell.get("outputs") for cell in notebook.cells])
    for expected in ("data:video/mp4;base64,AAAA", "softer: return", "The self-test passed", "with a gain of 20"):
        assert expected in shown
