"""Export a policy as a file that another runtime can load. The file's extension chooses the format."""

from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import PurePosixPath

from longrein_base.errors import InputError, missing_extra
from longrein_base.storage import Location
from longrein_policy.policy import Policy

_EXTRAS = {"onnx": ("onnx", "onnxruntime"), "torch": ("torch",)}
# By extension: the module that writes and checks the format, and the extra that it needs.
# The module has `to_bytes`, or `to_files` if the format has several files.
_FORMATS = {
    ".safetensors": ("longrein_policy.file", ""),
    ".onnx": ("longrein_policy.exporters.to_onnx", "onnx"),
    ".pt2": ("longrein_policy.exporters.to_torch", "torch"),
    ".c": ("longrein_policy.exporters.c", ""),
}


def require_extra(extra: str, purpose: str) -> None:
    if not all(map(find_spec, _EXTRAS.get(extra, ()))):
        raise missing_extra(purpose, extra)


def unitree_writer() -> Callable[[Policy, Location, Sequence[str] | None], Policy]:
    """Give the function that writes a folder for Unitree's controller."""
    require_extra("onnx", "Writing a folder for Unitree's controller")
    from longrein_policy.exporters.to_unitree import write_folder

    return write_folder


def exporter_for(output: Location) -> Callable[[Policy], dict[Location, bytes]]:
    """Choose the exporter for a file. It checks a policy against its probes, and gives the files to write, in order."""
    suffix = PurePosixPath(output.name).suffix.lower()
    if suffix not in _FORMATS:
        raise InputError(
            f"Cannot tell which format to write to {output}. End its name in one of {', '.join(_FORMATS)}."
        )
    module, extra = _FORMATS[suffix]
    require_extra(extra, f"Writing a {suffix} file")
    exporter = import_module(module)
    if hasattr(exporter, "to_files"):
        return lambda policy: exporter.to_files(policy, output)
    return lambda policy: {output: exporter.to_bytes(policy)}
