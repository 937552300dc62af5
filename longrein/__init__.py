"""Train a control policy on any cluster, stop it anywhere and lose nothing, run it on any CPU.

Names load on first use, so `load_policy` on a policy file needs only NumPy and safetensors.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from longrein_policy.errors import InputError as InputError
    from longrein_policy.errors import LongreinError as LongreinError
    from longrein_policy.policy import Policy as Policy

_HOMES = {
    "Client": "longrein_serving.client",
    "evaluate": "longrein_cluster.evaluation",
    "export": "longrein._convert",
    "load_policy": "longrein._convert",
    "serve_app": "longrein._serve",
    "InputError": "longrein_policy.errors",
    "LongreinError": "longrein_policy.errors",
    "Policy": "longrein_policy.policy",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'longrein' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
