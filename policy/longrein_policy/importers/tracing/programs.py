"""Make the actor of a followed ONNX graph or TorchScript module: choose its action, its inputs and its state."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from longrein_base.errors import InputError
from longrein_policy.importers.actor import Actor
from longrein_policy.importers.conversion import Conversion
from longrein_policy.importers.tracing.graph import Signal, Unknown
from longrein_policy.importers.tracing.lowering import as_actor, logits_of
from longrein_policy.importers.tracing.memory import fed_back, is_next_state
from longrein_policy.importers.tracing.signals import settled
from longrein_policy.inputs import Input
from longrein_policy.layers import Loop


@dataclass(frozen=True)
class Followed:
    inputs: Mapping[str, Signal]
    outputs: Mapping[str, Any]
    buffers: Sequence[tuple[Signal, Signal]] = ()  # Each state that the program keeps itself, with its next value.
    not_zero: Sequence[str] = ()  # The names of those that the file stores with other values than zeros.

    def action_and_states(self, job: Conversion) -> tuple[str, dict[str, str]]:
        """Name the output that is the action, and map each input that is a hidden state to its output."""
        names = [name for name, x in self.outputs.items() if not is_next_state(x)] or list(self.outputs)
        if not names:
            raise InputError("it has no output.")
        likely = (
            name for word in ("deterministic", "action|^mus?$") for name in names if re.search(word, name.lower())
        )
        is_given = job.options.network is not None
        action = names[job.choose(dict.fromkeys(names, ""))] if is_given else next(likely, names[0])
        self.signal(action)
        states, guessed = fed_back(self.inputs, {name: x for name, x in self.outputs.items() if name != action})
        names = [name for name in names if name not in states.values()]
        if len(names) > 1 and not is_given:
            job.assumptions.append(
                f"Of the outputs {', '.join(names)[:200]}, the action is {action[:80]}. See --network."
            )
        for name in guessed:
            job.assumptions.append(
                f"{name[:80]} is a hidden state, which starts as zeros and then takes {states[name][:80]}."
            )
        return action, states

    def signal(self, name: str) -> Signal:
        if isinstance(output := settled(self.outputs[name]), Unknown):
            raise output.refusal()
        if not isinstance(output, Signal):
            raise InputError("its output does not depend on the observation.")
        return output

    def actor(self, action: str, states: Mapping[str, str], names: Sequence[str], job: Conversion) -> Actor:
        """Build the actor, whose observation is the inputs with these names."""
        output = self.signal(action)
        logits, ending = logits_of(output)
        if ending == "softmax" and (job.options.head not in (None, "argmax") or job.options.action_bounds):
            logits, ending = output, None
        elif ending == "softmax" and not job.options.head:
            job.assumptions.append(
                "It ends in a softmax, so the action is the position of the largest value. "
                "For the values themselves, give --head none."
            )
        pairs = [*self.buffers, *((self.inputs[name], self.outputs[output]) for name, output in states.items())]
        actor = as_actor(logits, [self.inputs[name] for name in names], pairs, is_choice=bool(ending))
        if self.not_zero and any(isinstance(layer, Loop) for layer in actor.layers):
            raise InputError(
                f"its buffer {self.not_zero[0][:80]} is a state that is not stored as zeros, "
                "which is how a policy's state starts. Reset the module, and save it again."
            )
        inputs = (Input(_without_batch(self.inputs[name].shape), (name,) if len(names) > 1 else ()) for name in names)
        return replace(actor, inputs=tuple(inputs))


def nameless(actor: Actor) -> Actor:
    """Leave a lone flat input for --env or --obs-key to name."""
    is_plain = actor.inputs and len(actor.inputs) == len(actor.inputs[0].shape) == 1
    return replace(actor, inputs=None) if is_plain else actor


def _without_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape
