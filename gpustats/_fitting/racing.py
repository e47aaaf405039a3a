"""A race between starts: all take a few steps, the better ones some more, and the best go on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpustats._fitting.surface import Course
from gpustats._runtime import checks
from gpustats._runtime.progress import Progress
from gpustats._runtime.reductions import across

_SAME_SCORE = 0.01  # nats
_SAMPLE_MARGIN = _CONTENDING = 5.0  # nats
_COLLAPSE_COST = 20.0  # nats
N_FINALISTS, _MOST_HEATS = 4, 4
_REMATCH_RATIO, _REMATCH_STEPS = 4, 30  # its rows over the first sample's, and its longer laps
# Short data has more local maxima, and its starts cost less: together they see about these rows.
_ROWS_SEEN, _USUAL_STARTS, _MOST_STARTS = 48_000, 32, 128
MOST_N_INIT = 100_000  # that the user may ask for
# A fit that may take fewer iterations is meant to be quick, so it has no rematch and no probes.
LEAST_MAX_ITER = 20

# From some leaders, their owners and the number of the heat: (leaders, starts, size).
Variations = Callable[[np.ndarray, np.ndarray, int], np.ndarray]


def checked_n_init(n_init: Any) -> int | None:
    return None if n_init is None else checks.as_integer(n_init, "n_init", 1, MOST_N_INIT)


class Field(NamedTuple):
    """Each member's runners, best first."""

    points: np.ndarray  # (members, runners, size)
    scores: np.ndarray  # (members, runners); -inf for one that failed

    def best(self, count: int, kinds: np.ndarray | None = None) -> "Field":
        """A runner that only repeats a better one's score goes last, and ties go to the earlier.

        If there is room, the best of each of the runners' `kinds` is among those kept.
        """
        behind = np.rint((across(np.maximum, self.scores, True) - self.scores) / _SAME_SCORE)
        order = behind.argsort(axis=1, kind="stable")
        behind = np.take_along_axis(behind, order, 1)
        rank = np.where(np.diff(behind, axis=1, prepend=-1) == 0, 2, 1)
        if kinds is not None and kinds.max() + 1 < count:
            for kind in range(kinds.max() + 1):
                rank[np.arange(len(rank)), (kinds[order] == kind).argmax(axis=1)] -= 1
        rank[~np.isfinite(behind)] = 3
        kept = np.sort(rank.argsort(axis=1, kind="stable")[:, :count], axis=1)
        chosen = np.arange(len(order))[:, None], np.take_along_axis(order, kept, 1)
        return Field(self.points[chosen], self.scores[chosen])

    def n_contenders(self) -> int:
        """How many places hold a runner that may well overtake its leader in the end."""
        return max(int((self.scores[:, :1] - self.scores < _CONTENDING).sum(axis=1).max()), 1)

    def within(self, margin: float) -> "Field":
        """Only the runners that come that near their leader, and do not repeat the one before.

        A member with fewer of them than others has its leader again.
        """
        gaps = -np.diff(self.scores, axis=1, prepend=np.inf)
        near = (self.scores[:, :1] - self.scores < margin) & (gaps > 10 * _SAME_SCORE)
        near[:, 0] = True
        places = np.where(near, np.arange(near.shape[1]), 0)[:, near.any(axis=0)]
        chosen = np.arange(len(places))[:, None], places
        return Field(self.points[chosen], self.scores[chosen])

    def beside(self, other: "Field") -> "Field":
        return Field._make(np.concatenate(pair, axis=1) for pair in zip(self, other, strict=True))

    def admit(self, members: np.ndarray, rivals: "Field") -> np.ndarray:
        """Rivals take the places of worse runners. Returns what those members' leads gain."""
        before = Field(self.points[members], self.scores[members])
        after = before.beside(rivals).best(self.scores.shape[1])
        self.points[members], self.scores[members] = after
        return after.scores[:, 0] - before.scores[:, 0]


class Schedule(NamedTuple):
    """The size of a race. It follows from the whole job, never from the device or the pieces."""

    n_starts: int
    n_heats: int  # after the first, each of which tries variations of the leader
    steps: tuple[int, int] = (20, 40)  # of all starts, and then of the better third
    margin: float = 0.5  # nats by which a heat must raise the lead to earn another
    rematch_rows: int = 0  # of each member; 0 for no rematch

    @classmethod
    def affordable(
        cls, n_init: int | None, n_starts: float, least: int, rows: np.ndarray | None = None
    ) -> "Schedule":
        """From the number of starts that the job can afford. The user's can raise it, or be 1.

        Given how many `rows` of each member's the race sees, short data gets more than is usual.
        """
        more = 0 if rows is None else _ROWS_SEEN * len(rows) // max(rows.sum(), 1)
        wanted = min(max(n_starts, least), max(more, _USUAL_STARTS), _MOST_STARTS)
        count = 1 if n_init == 1 else max(int(wanted), n_init or 0)
        n_heats = 1 if n_starts < _USUAL_STARTS else _MOST_HEATS
        return cls(count, 0 if count == 1 or n_starts < least else n_heats)

    def on_sample(self, steps: tuple[int, int], n_parameters: int) -> "Schedule":
        """There, small gains fit only the sample, and a heat costs little beside the whole fit."""
        margin = max(_SAMPLE_MARGIN, n_parameters / 10)
        return Schedule(self.n_starts, _MOST_HEATS * (self.n_heats > 0), steps, margin)

    def with_rematch(self, n_sampled: int, affordable: float, max_iter: int) -> "Schedule":
        """If the rows of each member that a heat can afford are at least twice those sampled."""
        size = int(min(_REMATCH_RATIO * n_sampled, affordable))
        wanted = self.n_heats and max_iter >= LEAST_MAX_ITER and size >= 2 * n_sampled
        return self._replace(rematch_rows=size) if wanted else self


def lap(course: Course, points: np.ndarray, owners: np.ndarray, n_steps: int) -> Field:
    """Some steps from (members, runners, size) points."""
    flat = points.reshape(-1, points.shape[2])
    ends, scores = course.run(flat, owners.repeat(points.shape[1]), n_steps)
    scores = np.where(np.isnan(scores), -np.inf, scores)
    return Field(ends.reshape(points.shape), scores.reshape(points.shape[:2]))


def heat(
    course: Course,
    starts: np.ndarray,
    owners: np.ndarray,
    steps: tuple[int, int],
    bar: Progress,
    kinds: np.ndarray | None = None,
) -> Field:
    """The finalists among some starts. After Ctrl-C, they are the leaders so far."""
    field = Field(starts, np.zeros(starts.shape[:2]))
    with bar.until_interrupted():
        field = lap(course, starts, owners, steps[0])
        if not bar.interrupted:
            field = field.best(max(starts.shape[1] // 3, 2), kinds)
            field = lap(course, field.points, owners, steps[1])
    return field.best(N_FINALISTS)


def race(
    course: Course,
    starts: np.ndarray,
    owners: np.ndarray,
    kinds: np.ndarray,
    schedule: Schedule,
    bar: Progress,
    vary: Variations | None = None,
) -> Field:
    """The finalists. A member has another heat for as long as the last one found a new leader."""
    if starts.shape[1] == 1:
        return Field(starts, np.zeros((len(starts), 1)))
    field = heat(course, starts, owners, schedule.steps, bar, kinds)
    if vary is not None:
        _further_heats(course, field, owners, schedule, bar, vary)
    return field


def rematch(
    course_of: Callable[[int], Course],
    field: Field,
    owners: np.ndarray,
    schedule: Schedule,
    bar: Progress,
    vary: Variations,
) -> Field:
    """The finalists of a sample go on to a longer one, where variations challenge them again.

    Real data often has maxima that lie a few hundredths of a nat a row apart. A short sample cannot
    rank those, though over all the rows they differ by thousands of nats.
    """
    if schedule.rematch_rows and not bar.interrupted:
        schedule = schedule._replace(steps=(schedule.steps[0], _REMATCH_STEPS))
        with bar.until_interrupted():
            course = course_of(schedule.rematch_rows)
            field = lap(course, field.points, owners, _REMATCH_STEPS).best(N_FINALISTS)
            _further_heats(course, field, owners, schedule, bar, vary, first=_MOST_HEATS)
    return field


def _further_heats(
    course: Course,
    field: Field,
    owners: np.ndarray,
    schedule: Schedule,
    bar: Progress,
    vary: Variations,
    first: int = 0,
) -> None:
    """Their numbers, which choose the variations, count from the `first`."""

    def rivals(leaders: np.ndarray, own: np.ndarray, number: int) -> Field:
        return heat(course, vary(leaders, own, first + number), own, schedule.steps, bar)

    challenge(field, owners, rivals, schedule.n_heats, schedule.margin, bar)


def challenge(
    field: Field,
    owners: np.ndarray,
    rivals: Callable[[np.ndarray, np.ndarray, int], Field],
    n_rounds: int,
    margin: float,
    bar: Progress,
    among: np.ndarray | bool = True,
) -> None:
    """Rounds in which the field admits the `rivals` of some leaders, their owners and the round's
    number. Each member `among` those marked goes on while a round raises its lead by the margin."""
    hopeful = np.flatnonzero(among & np.isfinite(field.scores[:, 0]))
    with bar.until_interrupted():
        for number in range(n_rounds):
            if bar.interrupted or not len(hopeful):
                break
            found = rivals(field.points[hopeful, 0], owners[hopeful], number)
            if not bar.interrupted:
                hopeful = hopeful[field.admit(hopeful, found) > margin]


def hopeless(values: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """Which of (members, runners) would not reach the leader if they kept up their pace since the
    `earlier` values for four times as long. It suits methods that converge fast at the end."""
    best = across(np.fmax, values, True)
    return values + 4 * (values - earlier) < best


def discount(
    rows: np.ndarray, log_peaks: np.ndarray, thin: np.ndarray, collapsed: np.ndarray
) -> np.ndarray:
    """The nats that each model owes to Gaussians which have closed in on a few or repeated rows.

    A likelihood has no bound there. So such a Gaussian counts as no higher than the model's others
    are on average, and one that has collapsed costs extra. A far outlier still wins its own, since
    to share one would cost far more. All arguments are (runs, Gaussians).
    """
    flawed = thin | collapsed
    owed, own = np.zeros(len(rows)), np.flatnonzero(across(np.logical_or, flawed))
    rows, log_peaks, collapsed, flawed = rows[own], log_peaks[own], collapsed[own], flawed[own]
    sound = np.where(flawed, 0, rows)
    usual = np.vecdot(sound, np.where(flawed, 0, log_peaks)) / sound.sum(axis=1)
    usual = np.where(sound.any(axis=1), usual, log_peaks.min(axis=1))
    excess = np.where(flawed, rows * (log_peaks - usual[:, None]).clip(0), 0).sum(axis=1)
    # If all have collapsed, the likelihood says nothing, and the model is a last resort.
    last_resort = np.where(collapsed.all(axis=1), 1e3 * rows.sum(axis=1), 0)
    owed[own] = excess + _COLLAPSE_COST * collapsed.sum(axis=1) + last_resort
    return owed
