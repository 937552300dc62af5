"""Follow a source, and keep its newest version that is fit to serve."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from longrein_base.errors import InputError
from longrein_policy.file import to_bytes, version_of
from longrein_policy.policy import Policy
from longrein_serving.served import Served, check_compatible


@dataclass(frozen=True)
class PolicySource:
    load: Callable[[], Policy]
    stamp: Callable[[], str]  # A cheap fingerprint, which changes whenever `load` may give another policy.


class Watch:
    """Polls one policy's source, and keeps the newest version that the callers of the first can use."""

    def __init__(self, first: Served, source: PolicySource) -> None:
        # Empty until the source has been read, so a restarted watch never turns replicas back to the first version.
        self.newest: tuple[str, bytes] | None = None  # The version and its policy file.
        self._first = first
        self._known = first.policy  # What new versions must match. It gains a robot or period that one adds.
        self._source = source
        self._stamp: str | None = None
        self._problem: str | None = None

    def poll(self) -> str | None:
        """Check the source once, and return a line for the log if something has changed."""
        name = self._first.name
        version = self.newest[0] if self.newest else self._first.version
        stamp = None
        try:
            stamp = self._source.stamp()  # Taken first, so a write during the load is seen next time.
            if stamp == self._stamp:
                return None
            policy = self._source.load()
            check_compatible(self._known, policy)
            self.newest = version_of(policy), to_bytes(policy)
        except Exception as error:  # Whatever a source does, the server goes on.
            # A bad file stays bad until it changes. A failed read is worth another try.
            self._stamp = stamp if isinstance(error, InputError) else None
            reported, self._problem = self._problem, str(error) or repr(error)
            return None if reported == self._problem else f"{name}: keeping version {version}. {self._problem}"
        self._stamp, self._problem = stamp, None
        robot, period = self._known.robot or policy.robot, self._known.control_period or policy.control_period
        self._known = replace(self._known, robot=robot, control_period=period)
        return None if self.newest[0] == version else f"{name}: now serving version {self.newest[0]}."
