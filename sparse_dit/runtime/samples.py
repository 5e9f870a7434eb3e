"""Works out which batch rows belong together, within a step and from one step to the next.

A *track* is one guidance branch of one sample, followed through the steps. A sample's tracks share its orders.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparse_dit.runtime.sketch import Sketch

SECOND_EVALUATION = 0.05
"""Latents that one step has moved lie nearer than this, and other windows of a video further."""
MOST_STEPS_BACK = 2
"""How far a sampler that looks ahead may fall back, in a loop that nobody has declared to be one run."""


class Likeness(NamedTuple):
    """How alike the sketches of one sample's rows are."""

    equal_share: float
    """Its branches in one step have at least this share of equal values."""
    distance: float
    """Its rows lie at most this far apart, as `Sketch.distance` measures."""


LATENTS = Likeness(1.0, 0.5)
"""Branches denoise the same latents."""
PIPELINE_LATENTS = Likeness(0.25, 0.5)
"""Some pipelines noise the condition frames afresh for each branch, so only the other frames are equal."""
PROJECTIONS = Likeness(0.0, 0.25)
"""Queries, keys and values depend on the prompt too. Unrelated clips share their positions, so they lie nearer."""


class Rows(NamedTuple):
    """What a host knows of one pass's batch."""

    kind: Hashable
    """Rows of different kinds, such as different grids, never belong together."""
    names: Sequence[Hashable]
    """Nor do rows of different names. Rows of one pass that share a name are branches, unless it is None: unknown."""
    sketch: Sketch | None
    """None to take the names on trust."""
    likeness: Likeness


class Moment(NamedTuple):
    """When a pass is made."""

    run: int
    step: int
    total: int | None
    turn: int
    """How many times the step has changed, in this run and in the loops before it."""
    is_declared: bool
    """Whether the host has said where the run starts and ends, so that no other request's pass can come."""


@dataclass(eq=False)
class Track:
    number: int
    """It stays while the track goes on with one prompt."""
    sample: int
    rows: Rows
    row: int
    seen: Moment
    previous_step: int | None = None
    """The step that it was seen in before that."""
    drift: float = math.inf
    """How far its values have moved since; infinite for a new track or a new prompt."""
    repeats: bool = False
    """Whether an earlier pass of the step had its prompt, and values near its own but not equal to them."""
    has_equalled: bool = False
    """Whether it has ever had the very values of another track. Then they do not depend on the prompt."""


class Samples:
    def __init__(self) -> None:
        self.tracks: list[Track] = []
        """In the order that they were last seen."""
        self._numbers = itertools.count()

    def identify(self, rows: Rows, now: Moment) -> list[Track]:
        """Each row's track. Waits for the sketch's copy, if there is anything to compare it with."""
        return [self._identify(rows, row, now) for row in range(len(rows.names))]

    def _identify(self, rows: Rows, row: int, now: Moment) -> Track:
        kin = self._kin(rows, row, now)
        in_this_step = [track for track in kin if track.seen.step == now.step and track.seen.run == now.run]
        waiting = [track for track in kin if track not in in_this_step and _may_lead_to(track.seen, now)]
        distances = {each: _distance(each, rows, row) for each in waiting}
        track = _nearest(distances, rows.likeness, now)
        # A sampler may replace all the noise in a step, and a prompt may change. A declared run is still one request.
        if track is None and now.is_declared and _has_no_windows(kin):
            track = next((each for each in waiting if each.row == row), None)
        twin = next((each for each in in_this_step if _is_branch(each, rows, row, track, now)), None)
        if twin is not None:
            sample = twin.sample
        elif track is not None and all(other.sample != track.sample for other in in_this_step):
            sample = track.sample
        else:
            sample = next(self._numbers)
        drift = math.inf if track is None else distances[track]
        number = next(self._numbers) if track is None or drift == math.inf else track.number
        earlier = [] if twin else [each for each in in_this_step if each.rows is not rows]
        repeats = any(0 < _distance(each, rows, row) <= SECOND_EVALUATION for each in earlier)
        found = Track(number, sample, rows, row, now, None if track is None else track.seen.step, drift, repeats)
        found.has_equalled = track is not None and track.has_equalled
        for each in in_this_step:
            if not (each.has_equalled and found.has_equalled) and _equal_share(each, rows, row) == 1:
                each.has_equalled = found.has_equalled = True
        self.tracks = [*(each for each in self.tracks if each is not track), found]
        return found

    def likely(self, rows: Rows, now: Moment) -> list[int] | None:
        """Each row's sample, if only one is known that it can be. It may yet be a new one."""
        known = [{track.sample for track in self._kin(rows, row, now)} for row in range(len(rows.names))]
        return [samples.pop() for samples in known] if all(len(samples) == 1 for samples in known) else None

    def _kin(self, rows: Rows, row: int, now: Moment) -> list[Track]:
        wanted = rows.kind, rows.names[row], now.total
        return [each for each in self.tracks if (each.rows.kind, each.rows.names[each.row], each.seen.total) == wanted]


def _is_branch(twin: Track, rows: Rows, row: int, past: Track | None, now: Moment) -> bool:
    """Whether the row is another guidance branch of the sample that `twin`, seen in this step, belongs to."""
    in_one_pass, is_named = twin.rows is rows, rows.names[row] is not None
    if rows.sketch is None or twin.rows.sketch is None or (in_one_pass and is_named):
        return True
    # Until a step has moved them apart, two prompts that start from the same noise look like branches.
    has_past = past is not None or twin.previous_step is not None
    if not (is_named or has_past or (now.is_declared and not in_one_pass and twin.row == row)):
        return False
    if rows.likeness.equal_share:
        return _equal_share(twin, rows, row) >= rows.likeness.equal_share
    # Such prompts stay alike for many steps. But where values do not depend on the prompt, branches stay equal.
    if not now.is_declared and (twin.has_equalled or (past is not None and past.has_equalled)):
        return _equal_share(twin, rows, row) == 1
    return rows.sketch.distance(row, twin.rows.sketch, twin.row) <= rows.likeness.distance


def _nearest(distances: dict[Track, float], likeness: Likeness, now: Moment) -> Track | None:
    """Of the tracks that are alike enough, the one of the nearest step, then the most alike."""
    ranks = {}
    for track, distance in distances.items():
        if distance <= likeness.distance:
            # An earlier loop was more likely cancelled than paused, and may have had the same seed.
            gap, is_earlier_loop = now.step - track.seen.step, track.seen.run != now.run
            ranks[track] = gap < 0, abs(gap), distance * (1 + is_earlier_loop), is_earlier_loop
    return min(ranks, key=ranks.__getitem__, default=None)


def _distance(track: Track, rows: Rows, row: int) -> float:
    """Infinite for another prompt, and 0 where the names are taken on trust."""
    mine, theirs = rows.sketch, track.rows.sketch
    if mine is None or theirs is None:
        return 0.0
    return mine.distance(row, theirs, track.row) if mine.has_prompt_of(row, theirs, track.row) else math.inf


def _equal_share(track: Track, rows: Rows, row: int) -> float:
    mine, theirs = rows.sketch, track.rows.sketch
    return 0.0 if mine is None or theirs is None else mine.equal_share(row, theirs, track.row)


def _has_no_windows(kin: list[Track]) -> bool:
    """Whether each batch row has held one sample only, rather than several windows or tiles in turn."""
    samples_by_row: dict[int, set[int]] = {}
    for track in kin:
        samples_by_row.setdefault(track.row, set()).add(track.sample)
    return all(len(samples) == 1 for samples in samples_by_row.values())


def _may_lead_to(earlier: Moment, now: Moment) -> bool:
    gap = now.step - earlier.step
    return gap == 1 if earlier.run != now.run else now.is_declared or gap >= -MOST_STEPS_BACK
