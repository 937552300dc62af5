"""Hold one version of a served policy, and describe it to callers."""

from dataclasses import dataclass
from typing import Any, Self

from longrein_base.errors import InputError
from longrein_policy.exporters.summary import summarize_robot
from longrein_policy.file import from_bytes, version_of
from longrein_policy.heads import BoxHead
from longrein_policy.policy import Policy


@dataclass(frozen=True)
class Served:
    name: str
    policy: Policy
    version: str

    @classmethod
    def load(cls, name: str, file: bytes) -> Self:
        """Load a policy file, and verify it against its probes on this machine."""
        policy = from_bytes(file, name)
        return cls(name, policy, version_of(policy))

    def describe(self) -> dict[str, Any]:
        env, robot = self.policy.env, summarize_robot(self.policy)
        return {"name": self.name, "version": self.version, **_interface(self.policy), "env": env, "robot": robot}


def check_compatible(old: Policy, new: Policy) -> None:
    """Refuse a new version that the callers of the old one could not use unchanged."""
    before, after = _interface(old), _interface(new)
    for key in before:
        if before[key] != after[key] and None not in (before[key], after[key]):
            raise InputError(f"It is incompatible: {key!r} would change from {before[key]} to {after[key]}.")
    if old.robot and new.robot and old.robot != new.robot:
        raise InputError("It is incompatible: the robot's joints, gains, targets or observation would change.")


def _interface(policy: Policy) -> dict[str, Any]:
    head = policy.head
    action: dict[str, Any] = {"shape": head.shape, "dtype": head.dtype}
    if isinstance(head, BoxHead):
        action |= {"low": head.low.tolist(), "high": head.high.tolist()}
    else:
        action |= {"categories": head.categories, "start": head.start}
    return {
        "inputs": [{"name": spec.name, **spec.as_json()} for spec in policy.inputs],
        "action": action,
        "history": policy.history,
        "state_size": policy.state_size,
        "control_period": policy.control_period,
    }
