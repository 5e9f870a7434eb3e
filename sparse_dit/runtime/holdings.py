"""All that outlives a pass, and when it is freed."""

from collections.abc import Callable

from sparse_dit.runtime.forecaster import Forecaster
from sparse_dit.runtime.orders import OrderCache
from sparse_dit.runtime.samples import Moment, Rows, Samples, Track
from sparse_dit.runtime.schedule import Schedule

MOST_IDLE_SAMPLES = 4
"""Kept beside those of the latest two steps, for requests that take turns. Moving windows would pile up."""


class Holdings:
    """Loops that only call `set_step` hand theirs on, since an earlier request may be paused rather than over."""

    def __init__(self) -> None:
        self.samples, self.orders, self.forecaster = Samples(), OrderCache(), Forecaster()
        self.turn = 0
        """How many times the step has changed."""

    def identify(self, rows: Rows, now: Moment) -> list[Track]:
        """Each row's track. Tracks that turn out to be branches of one sample give up the orders that they had."""
        known = {track.sample for track in self.samples.tracks}
        tracks = self.samples.identify(rows, now)
        if lost := known - {track.sample for track in self.samples.tracks}:
            self.orders.drop(lambda key, _: key.sample in lost)
        return tracks

    def next_turn(self, schedule: Schedule) -> None:
        """Free what has gone unused for so long that it would have to be renewed anyway."""
        self.turn += 1
        tracks, interval = self.samples.tracks, schedule.renewal_interval
        # Requests that take turns lie at different steps, and each of them makes a turn pass.
        patience = interval * max(len({track.seen.step for track in tracks}) - 1, 1)
        recent = sorted({track.seen.turn for track in tracks})[-2:]
        last_seen = {track.sample: track.seen for track in tracks}
        idle = sorted((seen.turn, sample) for sample, seen in last_seen.items() if seen.turn not in recent)
        surplus = {sample for _, sample in idle[:-MOST_IDLE_SAMPLES]}
        self.forget(lambda track: track.sample in surplus or self.turn - track.seen.turn > patience)
        self.orders.drop(lambda key, entry: abs(last_seen[key.sample].step - entry.used_at) > interval)

    def forget(self, unwanted: Callable[[Track], bool]) -> None:
        """Drop some tracks, with their past outputs, and the orders of the samples that have none left."""
        self.samples.tracks = [track for track in self.samples.tracks if not unwanted(track)]
        known = {track.sample for track in self.samples.tracks}
        self.orders.drop(lambda key, _: key.sample not in known)
        followed = {track.number for track in self.samples.tracks}
        self.forecaster.drop(lambda branch: not followed.issuperset(branch.tracks))

    def forget_named_branches(self) -> None:
        """Drop the past outputs that only their names, and no track, tie to a request."""
        self.forecaster.drop(lambda branch: not branch.tracks)

    def forget_if_complete(self, seen: list[Track]) -> None:
        """After a pass of the last step: drop each of its samples whose every branch of the step before has come."""
        for track in seen:
            own = [other for other in self.samples.tracks if other.sample == track.sample]
            steps_before = {other.previous_step for other in own if other.seen.step == track.seen.step} - {None}
            # A track that began in that step may yet turn out to be one of its branches.
            possible = [*own, *(other for other in self.samples.tracks if other.previous_step is None)]
            if steps_before and not any(other.seen.step in steps_before for other in possible):
                self.forget(own.__contains__)

    def drop_orders_if_alone(self) -> None:
        """No sparse step is to come, or another transformer takes over. Requests at other steps still need theirs."""
        if len({track.seen.step for track in self.samples.tracks}) == 1:
            self.orders = OrderCache()

    def clear(self) -> None:
        self.forget(lambda _: True)
        self.forget_named_branches()
