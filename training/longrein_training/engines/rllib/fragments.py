"""Applies the health rule to the pieces of episodes that RLlib samples."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from longrein_training.engines.rllib.envs import DIVERGED, SLOT
from longrein_training.health.blow_ups import BlowUps, Peaks, Verdict, judge
from longrein_training.obs.normalizer import ObsNormalizer


class Fragment(NamedTuple):
    episode: Any  # RLlib's episode, or None if no step of it is left to learn from.
    slot: int
    verdict: Verdict  # On the steps that are left, as [time, 1].


def healthy_part(episode: Any, blow_ups: BlowUps, normalizer: ObsNormalizer) -> Fragment:
    """Cut the episode before it blows up or diverges. The rest bootstraps like one that a rollout cuts off."""
    info, is_last = episode.get_infos(-1), np.arange(len(episode))[:, None] == len(episode) - 1
    slot, rewards = info[SLOT], np.asarray(episode.get_rewards(), np.float64)[:, None]
    done, diverged = is_last & episode.is_done, is_last & (DIVERGED in info)
    is_wild = partial(normalizer.is_wild, normalizer.rms, episode.get_observations()[1:, None])
    (peak, has_blown_up, episode_peaks, steps), own = blow_ups.peaks, slice(slot, slot + 1)
    peaks = Peaks(peak, has_blown_up, episode_peaks[own], steps[own])
    peaks, rewards, verdict = judge(peaks, rewards, done, diverged, blow_ups.can_wait, is_wild)
    peak, has_blown_up, episode_peaks[own], steps[own] = peaks
    blow_ups.peaks = Peaks(peak, has_blown_up, episode_peaks, steps)
    episode.set_rewards(new_data=rewards[:, 0])
    if verdict.is_void.any():
        length = int(verdict.is_void.argmax())
        episode = episode[:length] if length else None
        verdict = verdict._replace(is_record=verdict.is_record[:length], is_pending=verdict.is_pending[:length])
    return Fragment(episode, slot, verdict)
