import re
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import trim_mean

from commands import longrein
from evaluation.kit import evaluate_in_this_process, fill, pendulum_policy
from longrein import InputError, evaluate, resume
from longrein_experiments.report import write_report
from longrein_experiments.report.colours import colours_of
from longrein_experiments.report.curves import curves_of
from longrein_experiments.runs.metrics import read_metrics
from longrein_experiments.runs.statistics import band, bootstrap_interval, interquartile_mean
from longrein_training.checkpoint import Snapshot
from report.made_run import add_trial, make_run
from report.pages import Page
from watch.driven import EVALUATE, Driven, launch, new_run, settle

POLICY = pendulum_policy()


@pytest.mark.parametrize("count", [1, 3, 4, 7, 10])
def test_the_interquartile_mean_is_scipys_trimmed_mean(count):
    values = np.random.default_rng(count).standard_cauchy(count)
    assert interquartile_mean(values) == pytest.approx(trim_mean(values, 0.25))


def test_the_interval_covers_the_truth_about_95_times_in_100():
    intervals = [bootstrap_interval(sample) for sample in np.random.default_rng(1).normal(5, 2, (300, 20))]
    assert 0.9 <= np.mean([low < 5 < high for low, high in intervals]) <= 0.98
    assert bootstrap_interval(np.array([3.0])) is None


def test_a_seed_counts_only_as_far_as_it_ran():
    steps, low, middle, high = band([(np.array([0, 100]), np.array([0, 10])), (np.array([0, 50]), np.array([0, 20]))])
    at = {step: (low[index], middle[index], high[index]) for index, step in enumerate(steps)}
    assert (at[50], at[100]) == ((5, 12.5, 20), (10, 10, 10))


def test_curves_come_from_the_metrics_file(tmp_path):
    run = make_run(tmp_path)
    curves = curves_of(read_metrics(run, add_trial(run, 0, 0, 8, [POLICY])))
    assert np.array(curves["return_mean"]).tolist() == [[250, 500, 750, 1000], [2, 4, 6, 8]]
    assert curves["steps_per_second"][1].tolist() == [500] * 3


def test_one_lucky_seed_or_an_early_stop_does_not_win(tmp_path):
    run = make_run(tmp_path / "run")
    for index, (scores, state) in enumerate([([1, 2, 4, 900], "done"), ([5, 6, 8, 9], "done"), ([50], "stopped")]):
        for seed, score in enumerate(scores):
            add_trial(run, index, seed, score, [POLICY] * 2, {"lr": 10.0**-index}, state=state, resumed_at=[1000])
    page = Page(longrein("report", run.location).stdout.strip())

    ranking = [row for row in page.rows if len(row) == 7]
    assert [row[1:3] for row in ranking] == [["lr=0.1", "7"], ["lr=1", "3"], ["lr=0.01", "50"]]
    assert ranking[0][3] == "5 to 9"
    assert [row[-1] for row in page.rows if len(row) == 6] == ["1,000"] * 9
    assert "lr from its default to 0.00012345" in page.text
    assert all(url.startswith("data:") for url in page.sources)
    learning, speed = page.embedded("image/svg+xml")
    for image in (learning, speed):
        assert len(re.findall("FillBetween", ElementTree.tostring(ElementTree.fromstring(image), "unicode"))) == 2


def test_unfinished_and_damaged_trials_are_shown_and_users_text_stays_text(tmp_path, capsys):
    run, text = make_run(tmp_path / "<i>run"), "<script>alert('$\\x$')</script>"
    add_trial(run, 0, 0, None, [], {"env_kwargs.name": text}, state="failed", error=text)
    add_trial(run, 1, 0, None, [], state="pending")
    assert "No trial has finished an episode yet" in Page(write_report(run.location)).text

    run.metrics(add_trial(run, 2, 0, 3, [POLICY], state="running")).write_bytes(b"torn")
    page = Page(write_report(run.location))
    assert "metrics.parquet is damaged" in capsys.readouterr().err
    assert [row[4] for row in page.rows[1:4]] == ["1 interrupted", "1 failed", "1 pending"]
    assert [text] in page.rows
    assert page.tags.isdisjoint({"script", "i"})


def test_episodes_that_diverged_are_shown_for_each_trial(tmp_path):
    run = make_run(tmp_path)
    add_trial(run, 0, 0, 1, [POLICY], columns={"diverged": 37})
    add_trial(run, 0, 1, 1, [POLICY])
    page = Page(write_report(run.location))
    assert [row[5] for row in page.rows if row and row[0].startswith("c0-s")] == ["37", "0"]
    assert "Episodes that diverged: 37" in page.text


def test_environment_metrics_get_a_chart_each_and_their_names_stay_text(tmp_path):
    run, name = make_run(tmp_path), 'env/<b>"$\\x$'
    columns = {name: 2, "success_rate": 0.5, "env/never": np.nan, "kl": 1, "reward/alive": 1}
    add_trial(run, 0, 0, 1, [POLICY], columns=columns)
    page, escaped = Page(write_report(run.location)), "env/&lt;b&gt;&#34;$\\x$"
    assert re.findall("<figcaption>(.*?)</", page.text) == ["reward/alive", "success_rate", escaped, "kl"]
    assert re.findall("<h2>(.*?)</", page.text)[1:4] == [
        "Reward terms",
        "Environment metrics",
        "The learner&#39;s health",
    ]
    assert len(page.embedded("image/svg+xml")) == 6
    assert "b" not in page.tags


def test_videos_are_embedded_from_inside_the_run_or_from_a_named_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    evaluate_in_this_process(monkeypatch)
    run = make_run(tmp_path / "run")
    add_trial(run, 0, 0, 1, [POLICY])
    fill(run.location, tmp_path / "eval", episodes=1, videos=1, max_steps=3)
    videos = [file.read_bytes() for file in tmp_path.glob("eval/*.mp4")]
    assert len(videos) == 1
    assert Page(write_report(run.location)).embedded("video/mp4") == []
    assert Page(write_report(run.location, tmp_path / "eval")).embedded("video/mp4") == videos
    (tmp_path / "eval").rename(tmp_path / "run/eval")
    assert Page(write_report(run.location)).embedded("video/mp4") == videos
    evaluate(tmp_path / "run", tmp_path / "run/varied", episodes=1, videos=1, max_steps=3, vary={"g": [4.5]})
    page = write_report(run.location)
    assert Page(page).embedded("video/mp4")[0] == videos[0]
    assert b"g=4.5" in page.read_bytes()


def test_only_a_video_of_the_runs_own_policy_and_arguments_passes_for_its_result(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    evaluate_in_this_process(monkeypatch)
    monkeypatch.chdir(tmp_path)
    run, options = make_run("run"), {"episodes": 1, "max_steps": 3}
    early, late = (pendulum_policy(seed=steps, origin={"steps": steps}) for steps in (1000, 2000))
    add_trial(run, 0, 0, 1, [early])
    evaluate("run", "run/early", **options)
    add_trial(run, 0, 0, 1, [early, late])
    evaluate("run", "run/light", env_kwargs={"g": 2}, **options)
    assert not Page(write_report("run")).captions("The run's result")
    for folder in ("run/late", "run/again"):
        evaluate("run", folder, **options)
    page = Page(write_report("run"))
    assert [text.partition(".")[0] for text in page.captions("The run's result")] == ["run, trial c0-s0 at step 2,000"]
    others = sorted(text.partition(".")[0] for text in page.captions("Other evaluations"))
    assert others == ["run, trial c0-s0 at step 1,000", "run, trial c0-s0 at step 2,000, with g=2"]
    index = Page("run/light/index.html")
    assert index.captions("Videos")[0].startswith(others[1])
    assert "Evaluation of run, trial c0-s0 at step 2,000 in Pendulum-v1" in index.words()
    assert "Changed from training: g=2" in index.words()


def test_in_mid_sweep_the_leader_is_said_to_be_unfinished_and_the_colours_stay(tmp_path):
    def report(*trials):
        for index, (score, state) in enumerate(trials):
            add_trial(run, index, 0, score, [POLICY], {"lr": 10.0**-index}, state=state)
        page = Page(write_report(run.location))
        return page.words(), set(re.findall(r'background: (#\w+)"></span>(lr=[\d.]+)', page.text))

    run = make_run(tmp_path)
    words, colours = report((52.5, "done"), (1000, "interrupted"))
    assert "The leader, lr=0.1 with 1,000, has not finished (1 interrupted), so lr=1 ranks first." in words
    words, later_colours = report((52.5, "done"), (1000, "done"))
    assert ("The leader" in words, later_colours, len(colours)) == (False, colours, 2)


@given(st.lists(st.integers(0, 30), unique=True))
def test_the_first_six_configurations_never_share_a_colour(numbers):
    colours = colours_of(numbers)
    assert (set(colours), len(set(colours.values()))) == (set(numbers[:6]), len(numbers[:6]))


def test_the_settings_are_those_that_applied_with_every_swept_value(tmp_path):
    new_run(tmp_path, sweep={"params": {"lr": [0.1, 0.001, 0.01]}}, seeds=[3, 4])
    lines = Page(write_report(tmp_path)).text.partition("<pre>")[2].splitlines()
    assert {"lr=0.001 | 0.01 | 0.1", "seeds=[3, 4]", "steps=800"} <= set(lines)
    sections = {line.partition(".")[0] for line in lines}
    assert sections & {"ppo", "sac", "legacy"} == {"ppo"}


def test_bad_input_is_refused_and_a_users_own_report_is_kept(tmp_path):
    with pytest.raises(InputError, match="is not a Longrein run"):
        write_report(tmp_path)
    run = make_run(tmp_path)
    with pytest.raises(InputError, match="is not from `longrein evaluate`"):
        write_report(run.location, tmp_path / "nowhere")
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match="Longrein did not write it"):
        write_report(run.location)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_one_trial_shows_its_evaluations_from_early_to_late_and_the_step_of_a_change(tmp_path):
    supervisor = launch(run := new_run(tmp_path, evaluate=EVALUATE | {"episodes": 1, "videos": 1}))
    trial = Driven(supervisor)
    for steps in range(100, 900, 100):
        trial.reach(steps, evaluate=True)
    settle(supervisor)
    resume(tmp_path, {"lr": 0.125, "checkpoint.keep": 3})
    page = Page(write_report(run.location))
    shown = [tmp_path / f"trials/seed-0/eval/{steps}-seed0.mp4" for steps in (100, 200, 400, 500, 700, 800)]
    assert page.embedded("video/mp4") == [file.read_bytes() for file in shown]
    assert re.findall('"title">(.*?)</', page.text)[:2] == ["Training return", "Evaluation return"]
    assert f"At step 800: lr from {run.settings.lr} to 0.125</li>" in page.text
    assert page.captions("From early to late")[1].startswith("trial seed-0 at step 200, with max_episode_steps=5. Seed")
    assert all(b"change-at-800" in image for image in page.embedded("image/svg+xml"))
    assert not re.search("IQM|interquartile|interval", page.text)


def test_a_planned_stage_is_marked_and_named_under_its_videos(tmp_path):
    given = {"stages": [{"until": 200, "env_kwargs.g": 4}, {"until": 700, "lr": 0}], "num_envs": 1, "ppo.rollout": 100}
    supervisor = launch(run := new_run(tmp_path, evaluate=EVALUATE | {"episodes": 1, "videos": 1}, **given))
    trial = Driven(supervisor)
    for steps in (200, 400):
        trial.reach(steps, evaluate=True, save=True)
    settle(supervisor)
    page = Page(write_report(run.location))
    assert re.findall("At step .*?</li>", page.text) == ["At step 200: the end of stage 1 (env_kwargs.g=4)</li>"]
    assert ["g=4" in caption for caption in page.captions("From early to late")] == [True, False]


def test_an_edit_of_the_task_is_marked(tmp_path):
    run = make_run(tmp_path / "run")
    trial = add_trial(run, 0, 0, 1, [POLICY])
    details = {"steps": 2000, "return_mean": 1, "stages": [[500, ["walker.py"]]]}
    Snapshot({}, POLICY, details).replace(run.attempts()[trial.name][0] / "checkpoint_000001")
    assert "At step 500: the task changed (walker.py)" in Page(write_report(run.location)).text
