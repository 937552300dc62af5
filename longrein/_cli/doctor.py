"""`longrein doctor`."""

import json

import click

from longrein._cli.options import json_option
from longrein_experiments.console import printable


@click.command()
@click.option("--address", metavar="HOST:PORT", help="The Ray cluster to check. Default: RAY_ADDRESS, else embedded.")
@click.option("--storage", metavar="URI", help="A folder or URI to check, by writing and removing a small file.")
@json_option
def doctor(address: str | None, storage: str | None, as_json: bool) -> None:
    """Check devices, rendering, the cluster and storage, and say how to fix each.

    Exits with 1 if a check fails. It contacts only the cluster and the storage that you name.
    """
    from dataclasses import asdict

    from longrein_cluster.doctor import examine

    findings = []
    for finding in examine(address, storage):
        findings.append(finding)
        if not as_json:
            text = f"{finding.detail}\nFix: {finding.mend}" if finding.mend else finding.detail
            click.echo(printable(f"{finding.state:9}{finding.check:11}" + text.replace("\n", "\n" + " " * 20)))
    if as_json:
        click.echo(json.dumps({"checks": [asdict(finding) for finding in findings]}, indent=2))
    if any(finding.state == "failed" for finding in findings):
        raise SystemExit(1)
