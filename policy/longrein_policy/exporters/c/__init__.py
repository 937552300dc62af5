"""Export a policy as plain C99: one source file and its header. See docs/on-a-robot.md."""

from pathlib import PurePosixPath

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.exporters.c.header import MARK, header_text
from longrein_policy.exporters.c.literals import identifier
from longrein_policy.exporters.c.source import source_text
from longrein_policy.policy import Policy
from longrein_policy.probes import verify


def to_files(policy: Policy, output: Location) -> dict[Location, bytes]:
    """Generate the header and the source. There may be no compiler here, so the probes become the code's self-test."""
    stem = PurePosixPath(output.name).stem
    if not stem.isprintable() or any(character in stem for character in "\"'\\?"):
        raise InputError(f"C cannot include a file called {stem!r}. Leave out quotes, backslashes and question marks.")
    header_file = output.parent / f"{stem}.h"
    if header_file.exists() and MARK.encode() not in header_file.read_start(200):
        raise InputError(f"{header_file} is not an exported policy's header, and would be lost. Choose another name.")
    prefix = identifier(stem)
    if not prefix[:1].isalpha():
        prefix = f"policy_{prefix}".rstrip("_")
    verify(policy)
    code = source_text(policy, prefix, header_file.name)
    return {header_file: header_text(policy, prefix).encode(), output: code.encode()}
