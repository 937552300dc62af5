"""`longrein evaluate`."""

import json
from typing import Any

import click

from longrein._cli.convert import import_flags
from longrein._cli.options import json_option
from longrein_experiments.console import printable


@click.command()
@click.argument("source")
@click.option("--out", required=True, metavar="DIR", help="A folder or URI for the scores, videos and page.")
@click.option("--episodes", default=10, show_default=True, metavar="N", help="Episodes for each policy.")
@click.option("--videos", default=1, show_default=True, metavar="N", help="How many of them to render.")
@click.option("--seed", default=0, show_default=True, metavar="N", help="The first episode's seed; the rest count up.")
@click.option("--each", type=click.Choice(["trial", "checkpoint"]), help="Evaluate every one of these in a run.")
@click.option("--env-kwargs", metavar="YAML", help="Changes to the environment's arguments, as in '{g: 5}'.")
@click.option("--vary", multiple=True, metavar="NAME=A,B,...", help="Values of an argument to try. Repeat for a grid.")
@click.option("--max-steps", type=int, metavar="N", help="Cut episodes here. Default: their time limit, else 10,000.")
@click.option("--full-quality", is_flag=True, help="Shadows, reflections, smooth edges and more frames. Far slower.")
@click.option("--skip-errors", is_flag=True, help="An exception in the environment ends only its episode.")
@click.option("--gpus", default=0.0, metavar="SHARE", help="Each worker's share of a GPU. Default: none.")
@click.option("--address", metavar="HOST:PORT", help="A Ray cluster. Default: RAY_ADDRESS, else local processes.")
@json_option
@import_flags
def evaluate(
    source: str,
    out: str,
    env_kwargs: str | None,
    vary: tuple[str, ...],
    as_json: bool,
    import_options: dict[str, Any],
    **options: Any,
) -> None:
    """Score a policy on seeded episodes, and render some.

    SOURCE is a run, a trial, a checkpoint, a policy file or another tool's checkpoint. The same command
    finishes an interrupted evaluation, and repeats a finished one.
    """
    from dataclasses import asdict

    from longrein import _evaluate
    from longrein_base.storage import Location
    from longrein_experiments.evaluation.conditions import condition_text, read_vary
    from longrein_experiments.pages import number
    from longrein_training import process
    from longrein_training.configure.text import parse_yaml

    if not options["gpus"]:
        process.keep_jax_on_cpu()  # This process makes the environment too, to check it.
    changes = None if env_kwargs is None else parse_yaml(env_kwargs, "--env-kwargs")
    result = _evaluate.evaluate(source, out, env_kwargs=changes, vary=read_vary(vary), **options, **import_options)
    if as_json:
        click.echo(json.dumps(asdict(result), indent=2))
        return
    lines = []
    for score in result.policies:
        line = f"{score.name}: return {number(score.return_mean)} ± {number(score.return_std)}"
        if "success_rate" in score.metrics:
            line += f", success rate {number(score.metrics['success_rate'])}"
        diverged = f", diverged: {score.diverged:,}" if score.diverged else ""
        lines.append(f"{line} (episodes: {score.episodes:,}{diverged})")
    for one in result.conditions:
        name = (f"{one.name}, " if len(result.policies) > 1 else "") + condition_text(one.condition)
        figures = f"return {number(one.return_mean)} ± {number(one.return_std)}, falls {number(one.termination_rate)}"
        lines.append(f"  {name}: {figures}" + (f" (diverged: {one.diverged:,})" if one.diverged else ""))
    click.echo(printable("\n".join([*lines, *result.videos, str(Location.parse(out) / "index.html")])))
