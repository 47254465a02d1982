"""Saving a run's checkpoints: how, and when the clock calls for one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from megatron_rl.base.errors import InputError
from megatron_rl.base.timer import naming_phase
from megatron_rl.distributed import ranks
from megatron_rl.engine import Engine
from megatron_rl.training.data_state import DataState
from megatron_rl.training.run_folder import AUTOSAVE, RunFolder


class Saver:
    """Saves the last step that was finished. Every rank must call its methods."""

    def __init__(self, engine: Engine, folder: RunFolder, replica: ranks.Replica) -> None:
        self._engine = engine
        self._folder = folder
        self._replica = replica
        self._unsaved: tuple[int, DataState] | None = None

    @property
    def unsaved_step(self) -> int | None:
        return None if self._unsaved is None else self._unsaved[0]

    def note(self, step: int, progress: DataState) -> None:
        """Remember a finished step, with the position in the data that the next step will move."""
        self._unsaved = step, progress.copy()

    def save(self, *, is_autosave: bool = False) -> None:
        """Write the noted step's checkpoint. An autosave is marked, so that it is removed once there are newer ones."""
        assert self._unsaved is not None
        (step, progress), folder, replica = self._unsaved, self._folder, self._replica

        def add_files(checkpoint: Path) -> None:
            progress.write(checkpoint, scratch=folder.scratch, replica=replica)
            if is_autosave:
                (checkpoint / AUTOSAVE).touch()

        with folder.writing(folder.checkpoint(step)), naming_phase("saving"):
            with ranks.all_ranks_raise():
                progress.write_pending(folder.scratch, replica)
            self._engine.save_state(folder.checkpoint(step), extra=add_files)
            ranks.on_first_rank(partial(folder.saved, step))
        self._unsaved = None

    @contextmanager
    def saving_on_failure(self) -> Iterator[None]:
        """Save before a failed reward or server ends the run, since the weights are still the last step's."""
        try:
            yield
        except ranks.SharedError as cause:
            if self._unsaved is None:
                raise
            step = self._unsaved[0]
            try:
                self.save()
            except InputError as error:
                raise InputError(f"{cause}\nSaving failed too: {error}") from None
            raise InputError(f"{cause}\nStep {step} is saved, and the same command goes on from it.") from None


class SaveTimer:
    """Tells by this rank's clock when a checkpoint is due, and when the run's time is up."""

    def __init__(self, autosave_minutes: float | None, exit_minutes: float | None, started: float) -> None:
        self._autosave_minutes = autosave_minutes
        self._exit_at = started + 60 * exit_minutes if exit_minutes else None
        self._saved_at = self._step_began = time.monotonic()
        self._evaluation_seconds = 0.0

    def after_step(self, will_evaluate: bool) -> tuple[bool, bool]:
        """Return whether to save now, and whether to exit."""
        now = time.monotonic()
        # The next chance to save comes only after this step's evaluation and another step.
        wait = now - self._step_began + (self._evaluation_seconds if will_evaluate else 0)
        self._step_began = now
        is_due = self._autosave_minutes is not None and now + wait - self._saved_at >= 60 * self._autosave_minutes
        return is_due, self._exit_at is not None and now >= self._exit_at

    def saved(self) -> None:
        self._saved_at = self._step_began = time.monotonic()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Time an evaluation, which counts as no part of a step."""
        began = time.monotonic()
        yield
        self._step_began = time.monotonic()
        self._evaluation_seconds = self._step_began - began
