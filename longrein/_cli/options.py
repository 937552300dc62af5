"""Options that several commands share."""

import click

address_option = click.option(
    "--address", metavar="HOST:PORT", help="The Ray cluster to join. Default: RAY_ADDRESS, else an embedded Ray."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
