"""Describes in JSON how one part differs from what it held at construction, and applies such a description."""

from collections.abc import Callable
from operator import is_
from typing import Any

import numpy as np

from longrein_training.envs.own_state.parts import Part, Parts, same_bits
from longrein_training.envs.own_state.plain_data import MISSING, SCALARS, Codec, Json, label

# Takes a part's path, a key in it, and the checksum of its value at construction when the state was saved.
IsEdited = Callable[[str, object, int], bool]


def changed_entries(parts: Parts, part: Part, now: Any) -> dict[Any, Any]:
    """Give the entries of `now` that are new or changed. A part without keys is one entry, under the key MISSING."""
    first = part.first
    if isinstance(now, dict):
        replaced = [key for key, value in now.items() if first.get(key, MISSING) is not value]
        return {key: now[key] for key in replaced if not _is_same(now[key], first.get(key, MISSING))}
    if isinstance(now, np.ndarray):
        return {} if same_bits(now, first) else {MISSING: now.copy()}
    if isinstance(now, tuple):
        is_same = parts.codec().write(now) == parts.codec().write(first)
    else:
        is_same = len(now) == len(first) and (all(map(is_, now, first)) or all(map(_is_same, now, first)))
    return {} if is_same else {MISSING: now}


def describe_change(parts: Parts, part: Part, codec: Codec) -> dict[str, Json]:
    """Describe how a part has changed. The description is empty if it has not."""
    first, now, write = part.first, part.content(), codec.write_or_mark_lost
    entries = changed_entries(parts, part, now)
    if not isinstance(now, dict):
        return {"was": parts.first_checksum(part.path), "is": write(entries[MISSING])} if entries else {}
    change: dict[str, Json] = {}
    if entries:
        change["set"] = [[write(key), parts.first_checksum(part.path, key), write(now[key])] for key in entries]
        change["numbers"] = [[key, first[key]] for key in entries if type(key) is str and is_number(first.get(key))]
    if not first.keys() <= now.keys():
        change["gone"] = write([key for key in first if key not in now])
    if isinstance(part.live, dict) and list(now)[: len(first)] != list(first):
        change["order"] = write(list(now))
    return change


def apply_change(part: Part, change: Json, codec: Codec, is_edited: IsEdited) -> tuple[Any, bool]:
    """Work out what a part is to hold after a described change, and tell whether that has all of the change."""
    first, now, read = part.first, part.content(), codec.read_or_missing
    if isinstance(first, dict) == ("is" in change):  # The constructor now puts another kind of thing here.
        return first, True
    if not isinstance(first, dict):
        content = read(change["is"])
        if is_edited(part.path, MISSING, change["was"]):
            return first, True
        return (now, label(now) == change["is"][1]) if content is MISSING else (content, True)
    checksums = {key: checksum for key, checksum, _ in change.get("set", ()) if isinstance(key, str)}
    # A number that the constructor draws at random is taken over, so that an earlier state can build on it.
    first |= {key: one for key, one in change.get("numbers", ()) if not is_edited(part.path, key, checksums[key])}
    content, is_whole = dict(first), True
    for written_key, checksum, written in change.get("set", ()):
        key, value = read(written_key), read(written)
        if key is MISSING or is_edited(part.path, key, checksum):
            continue
        if value is MISSING:  # What the object has made for itself by now is the best that there is.
            value = now.get(key, MISSING)
            is_whole &= written == ["lost", label(value)]
        if value is not MISSING:
            content[key] = value
    gone, order = (read(change.get(name, ["tuple", []])) for name in ("gone", "order"))
    keys = [*(() if order is MISSING else order), *content]
    removed = set(() if gone is MISSING else gone)
    return {key: content[key] for key in keys if key in content and key not in removed}, is_whole


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_same(one: Any, other: Any) -> bool:
    """Tell whether two values are one object, or equal in every bit and unchangeable."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return (type(one) in SCALARS or isinstance(one, np.generic | bytes)) and repr(one) == repr(other)
