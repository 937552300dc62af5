"""Import a path: find the checkpoint, recognise its tool by the content, convert it and add probes."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from longrein_base.errors import InputError
from longrein_base.storage import Location
from longrein_policy.importers.actor import Actor, complete
from longrein_policy.importers.conversion import Conversion, ConversionError
from longrein_policy.importers.normalizers import stray_statistics
from longrein_policy.importers.options import DescribeEnv, ImportOptions, flag, with_options
from longrein_policy.importers.readers.files import MALFORMED, STABLE_BASELINES_2, read_content
from longrein_policy.importers.readers.trees import Unreadable, fields_of
from longrein_policy.importers.search import candidates, read_checkpoint, whole_checkpoint
from longrein_policy.importers.tools import (
    brax,
    cleanrl,
    flax,
    flux,
    lagom,
    onnx,
    rl_games,
    rllib,
    rsl_rl,
    sb3,
    sbx,
    skrl,
    torchscript,
)
from longrein_policy.policy import Policy, Probes
from longrein_policy.probes import verify, with_own_probes


class Importer(Protocol):
    """Maps one tool's names and conventions onto an `Actor`. Each importer is a module."""

    TOOL: str

    def recognises(self, tree: Any) -> bool: ...

    def convert(self, tree: Any, job: Conversion) -> Actor | Policy:
        """Find the actor in the tree. Longrein's own export gives a `Policy`, which needs no completing."""


# A Brax checkpoint is also a Flax tree, so specific importers come before general ones.
_EXPORTS: tuple[Importer, ...] = (onnx, torchscript)
_IMPORTERS = (*_EXPORTS, sb3, sbx, rllib, rsl_rl, rl_games, skrl, lagom, cleanrl, brax, flux, flax)
_KNOWN = "Longrein reads " + ", ".join(sorted((importer.TOOL for importer in _IMPORTERS), key=str.lower))


def import_checkpoint(
    location: Location, data: bytes | None, options: ImportOptions, describe_env: DescribeEnv | None
) -> tuple[Policy, tuple[str, ...]]:
    """Return a checkpoint's policy and the notes for the user. `data` is the file's content, or None for a folder."""
    whole = location if data is None else whole_checkpoint(location)
    if data is None or whole != location:
        job, tree, importer = _newest(whole, options)
    else:
        job, tree = Conversion(location, options), read_content(data, location)
        found = _importer_for(tree)
        if not found:
            raise InputError(f"{location} is not a policy file or a checkpoint: {_what_else(data, tree)}. {_KNOWN}.")
        importer = found
    try:
        with np.errstate(all="ignore"):
            actor = importer.convert(tree, job)
            if isinstance(actor, Policy):
                policy, option_notes = with_options(actor, options, describe_env)
                return policy, (f"Using Longrein's export {job.location}.", *job.notes, *option_notes)
            _refuse_stray_statistics(tree, actor, job)
            policy = _with_probes(complete(actor, job, describe_env), actor.probes)
    except ConversionError:
        raise
    except InputError as error:
        if str(error).startswith(str(job.location)):
            raise
        raise job.refuse(str(error)) from None
    except Unreadable as error:
        raise job.refuse(f"it {error}.") from None
    except MALFORMED as error:
        detail = f"{type(error).__name__}: {str(error)[:200]}"
        raise job.refuse(f"it is damaged, or not laid out as {importer.TOOL} saves it ({detail}).") from None
    if unused := [flag(name) for name, value in vars(options).items() if value is not None and name not in job.used]:
        raise job.refuse(f"{' and '.join(unused)} cannot apply to this {importer.TOOL} checkpoint. Leave it out.")

    assumptions, warnings = list(dict.fromkeys(job.assumptions)), list(dict.fromkeys(job.warnings))
    origin = {"tool": importer.TOOL, "algo": actor.algo, "checkpoint": job.location.absolute().name}
    recorded = {**origin, "assumptions": assumptions, "warnings": warnings}
    choice = "" if job.location == whole else ", the newest in the folder"
    notes = (
        f"Using the {importer.TOOL} checkpoint {job.location}{choice}.",
        *job.notes,
        *(f"Assumed: {text}" for text in assumptions),
        *(f"Warning: {text}" for text in warnings),
    )
    return replace(policy, origin={key: value for key, value in recorded.items() if value}), notes


def _refuse_stray_statistics(tree: Any, actor: Actor, job: Conversion) -> None:
    """Refuse an actor without a normaliser if its checkpoint seems to hold one that the user wrote."""
    if not (actor.normalizer or actor.has_spare_statistics) and (names := stray_statistics(tree, actor.sizes[0])):
        job.require_normalizer(f"{', '.join(names)} may be observation statistics, in a form that is not the tool's")


def _with_probes(policy: Policy, probes: Probes | None) -> Policy:
    """Add the probes from the tool's own runtime, or new ones if the user's options have changed the actions."""
    if probes:
        with suppress(ValueError):
            rows = zip(policy.inputs, probes.observations.values(), strict=True)
            observations = {spec.name: values.reshape(len(values), *spec.shape) for spec, values in rows}
            probed = replace(policy, probes=Probes(observations, probes.actions))
            verify(probed)
            return probed
    return with_own_probes(policy)


def _importer_for(tree: Any) -> Importer | None:
    return next((importer for importer in _IMPORTERS if importer.recognises(tree)), None)


def _newest(folder: Location, options: ImportOptions) -> tuple[Conversion, Any, Importer]:
    """Read the newest checkpoint in a folder. An export counts only if there is none, as it was made from one."""
    errors, export = [], None
    for location in candidates(folder):
        try:
            tree = read_checkpoint(location)
        except InputError as error:
            errors.append(error)
            continue
        if importer := _importer_for(tree):
            job = Conversion(location, options)
            job.notes += [f"Warning: {error} It is passed over." for error in errors[:5]]
            if importer not in _EXPORTS:
                return job, tree, importer
            export = export or (job, tree, importer)
    if export:
        return export
    raise errors[0] if errors else InputError(f"{folder} holds no run and no checkpoint. {_KNOWN}.")


def _what_else(data: bytes, tree: Any) -> str:
    """Explain why no importer recognises a file."""
    if isinstance(tree, tuple) and len(tree) == 2 and {"policy", "gamma", "n_envs"} <= fields_of(tree[0]).keys():
        return f"it {STABLE_BASELINES_2}"
    if tree is not None:
        return "it holds no network with the names that a known tool gives"
    if data.startswith(b"PK"):
        return "it is another kind of zip. Unpack it"
    if data.startswith((b"HDF5-based Julia", b"\x89HDF")):
        return "it is JLD2 or HDF5. From Julia, save the model with BSON.@save"
    return "its format is unknown" if data else "it is empty"
