"""Track the conversion of one checkpoint: the user's options, the side files, and what the user must be told."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.importers.activations import activation_layers, is_activation
from longrein_policy.importers.options import ImportOptions, flag
from longrein_policy.importers.readers.files import read_settings
from longrein_policy.importers.readers.trees import fields_of, walk
from longrein_policy.layers import Layer


class ConversionError(InputError):
    """A checkpoint cannot be converted. The message already names it."""


@dataclass
class Conversion:
    location: Location
    options: ImportOptions
    notes: list[str] = field(default_factory=list)  # Printed.
    assumptions: list[str] = field(default_factory=list)  # Printed, and recorded in the policy.
    warnings: list[str] = field(default_factory=list)  # Printed, and recorded in the policy.
    used: set[str] = field(default_factory=set)  # The options that an importer has read.
    damage: str | None = None  # What is wrong with a settings file that could not be read.

    def take(self, option: str) -> Any:
        """Return an option's value or None, and mark it as used. An option that no importer uses is refused."""
        self.used.add(option)
        return getattr(self.options, option)

    def note_clip(self, limit: float) -> None:
        if not self.options.action_bounds:
            self.notes.append(
                f"The environment clips actions to ±{limit}. To do that here, give --action-bounds=-{limit},{limit}."
            )

    def refuse(self, problem: str) -> InputError:
        return ConversionError(f"Cannot convert {self.location}: {problem}")

    def assume(self, assumption: str, *options: str) -> None:
        """Record an assumption. If a damaged settings file may say otherwise, require one of `options` instead."""
        if self.damage and not any(getattr(self.options, option) for option in options):
            flags = " or ".join(map(flag, options))
            raise self.refuse(f"{self.damage} Without it the actions may be wrong. Restore it, or give {flags}.")
        self.assumptions.append(assumption)

    def check_custom_class(self, name: str) -> None:
        """Refuse a network of the user's own class, which may ignore the stored activation, until they name it."""
        if not self.options.activation:
            raise self.refuse(
                f"its class {name} is custom, so the stored settings may not describe it. "
                "If it only applies its layers in order, with one activation between them, give --activation."
            )
        self.warnings.append(f"The class {name} is custom. Only its standard layers are converted.")

    def require_normalizer(self, reason: str) -> None:
        """Refuse a checkpoint that lacks its observation statistics, unless the user gives them or says `none`."""
        if not self.options.normalizer:
            raise self.refuse(
                f"{reason}. Without the statistics its actions would be wrong. "
                "Give --normalizer FILE, or --normalizer none if observations were not normalised."
            )

    def activation(
        self, stored: Any, default: str | None = None, reason: str = "", approximate_gelu: bool = False
    ) -> list[Layer]:
        """Choose the user's activation, else the stored one, else the default. `reason` explains the default."""
        if given := self.take("activation"):
            layers = activation_layers(given, approximate_gelu)
            if is_activation(stored) and repr(layers) != repr(activation_layers(stored, approximate_gelu)):
                self.warnings.append(f"The activation is {given}, as given, but the checkpoint says {stored}.")
            return layers
        if stored is not None:
            if not is_activation(stored):
                name = stored[:80] if isinstance(stored, str) else "a custom function"
                raise self.refuse(
                    f"its activation is {name}, which is unknown. If one of ours equals it, give --activation."
                )
            return activation_layers(stored, approximate_gelu)
        if default is None:
            raise self.refuse("it does not store its activation. Give --activation, such as tanh or relu.")
        self.assume(f"The activation is {default}, {reason}. If not, give --activation.", "activation")
        return activation_layers(default, approximate_gelu)

    def choose(self, networks: Mapping[str, str]) -> int:
        """Return the position of the network that --network picks. `networks` maps names to descriptions."""
        names, given = list(networks), self.take("network")
        numbers = [str(number) for number in range(len(names))]
        if given is None and len(names) == 1:
            return 0
        if given not in names + numbers:
            rows = [f"  {number}: {name} {networks[name]}".rstrip() for number, name in enumerate(names)]
            problem = f"it holds {len(names)} networks" if given is None else f"it has no network {given}"
            shown = rows if len(rows) <= 100 else [*rows[:90], "  ...", *rows[-9:]]
            raise self.refuse(f"{problem}. Choose one with --network N:\n" + "\n".join(shown))
        index = numbers.index(given) if given in numbers else names.index(given)
        self.notes.append(f"Network {index} is {names[index]}.")
        return index

    def folders(self, count: int) -> Iterator[Location]:
        """Yield up to `count` folders above the checkpoint, nearest first."""
        folder = self.location
        for _ in range(count):
            if not folder.is_local and "/" not in folder.path:
                return
            folder = folder.parent
            yield folder

    def settings(
        self, names: Sequence[str], fits: Callable[[dict[Any, Any]], bool], folders: int = 1
    ) -> dict[Any, Any]:
        """Search the named side files in the folders above for the first mapping that fits, or return an empty one."""
        trees = (self.side_file(folder / name) for folder in self.folders(folders) for name in names)
        mappings = (fields_of(node) for tree in trees for _, node in walk(tree))
        return next(filter(fits, mappings), {})

    def side_file(self, location: Location) -> Any:
        """Read a settings file. Return None if it is absent, and None with a warning if it is damaged."""
        try:
            return read_settings(location) if location.is_file() else None
        except InputError as error:
            self.damage = str(error).replace(str(location), location.name)
            self.warnings.append(f"{self.damage} Its settings are not used.")
            return None
