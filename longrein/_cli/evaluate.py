"""`longrein evaluate`."""

import json
import os
from typing import Any

import click

from longrein._cli.convert import fact_options
from longrein._cli.options import address_option, json_option
from longrein_cluster.console import printable
from longrein_policy.errors import InputError


@click.command()
@click.argument("source")
@click.option("--out", required=True, metavar="DIR", help="A folder or URI for the scores, videos and page.")
@click.option("--episodes", default=10, show_default=True, metavar="N", help="Episodes for each policy.")
@click.option("--videos", default=1, show_default=True, metavar="N", help="How many of them to film.")
@click.option("--seed", default=0, show_default=True, metavar="N", help="The first episode's seed; the rest count up.")
@click.option("--each", type=click.Choice(["trial", "checkpoint"]), help="Evaluate every one of these in a run.")
@click.option("--env-kwargs", metavar="YAML", help="Changes to the environment's arguments, as in '{g: 5}'.")
@click.option("--max-steps", type=int, metavar="N", help="Cut episodes here. Default: their time limit, else 10,000.")
@click.option("--full-quality", is_flag=True, help="Shadows, reflections, smooth edges and more frames. Far slower.")
@click.option("--gpus", default=0.0, metavar="SHARE", help="Each worker's share of a GPU. Default: none.")
@address_option
@json_option
@fact_options
def evaluate(
    source: str, out: str, env_kwargs: str | None, as_json: bool, facts: dict[str, Any], **options: Any
) -> None:
    """Score a policy on seeded episodes, and film some.

    SOURCE is a run, a trial, a checkpoint, a policy file or another tool's checkpoint. Episodes that DIR already
    holds are skipped, so the same command finishes an interrupted job.
    """
    from dataclasses import asdict

    import yaml

    from longrein_cluster import evaluation
    from longrein_cluster.pages import number
    from longrein_policy.storage import Location

    if not options["gpus"]:
        os.environ["JAX_PLATFORMS"] = "cpu"  # This process makes the environment too, to check it.
    try:
        changes = None if env_kwargs is None else yaml.safe_load(env_kwargs)
    except yaml.YAMLError:
        raise InputError(f"--env-kwargs takes YAML such as '{{g: 5}}', not {env_kwargs!r}.") from None
    result = evaluation.evaluate(source, out, env_kwargs=changes, **options, **facts)
    if as_json:
        click.echo(json.dumps(asdict(result), indent=2))
        return
    lines = [
        f"{s.name}: return {number(s.return_mean)} ± {number(s.return_std)} (episodes: {s.episodes:,})"
        for s in result.policies
    ]
    click.echo(printable("\n".join([*lines, *result.videos, str(Location.parse(out) / "index.html")])))
