"""The clients' checkpoints, each in `save`/models/MODEL/KIND/NAME. Hidden folders beside them are work under way."""

import json
import re
import shutil
import threading
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from megatron_rl.base.errors import brief, require
from megatron_rl.base.files import Staged
from megatron_rl.service.calls import Checkpoint, CheckpointInfo, Lora, ModelInfo, NotFoundError

_INFO = "tinker.json"
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,199}")
_REPLACED = ".replaced"


def check_name(name: str) -> None:
    """Refuse a model's id or a checkpoint's name that is no plain name of one folder."""
    require(
        _NAME.fullmatch(name),
        f"{brief(name)} is no valid name. Use up to 200 letters, digits and _.:-, and start with a letter or a digit.",
    )


class Store:
    """Finds, publishes and removes checkpoints. Only the first rank touches the disk, from any of its threads."""

    def __init__(self, save: Path) -> None:
        self._root = save / "models"
        self._renaming = threading.Lock()

    def path(self, checkpoint: Checkpoint) -> Path:
        parts = (checkpoint.model, checkpoint.kind, checkpoint.name)
        for part in parts:
            check_name(part)
        return self._root.joinpath(*parts)

    def info(self, checkpoint: Checkpoint) -> CheckpointInfo:
        """Describe a checkpoint that has not expired, or raise a `NotFoundError`."""
        info = self._read(self.path(checkpoint))
        if info is None or _has_expired(info):
            raise NotFoundError(f"There is no checkpoint {checkpoint}. It was never saved, was deleted or has expired.")
        return info

    def infos(self, model: str | None = None) -> list[CheckpointInfo]:
        """List the checkpoints of one model, or of all, oldest first."""
        if model is not None:
            check_name(model)
        found = [info for info in self._read_all(model or "*") if not _has_expired(info)]
        return sorted(found, key=lambda info: info.time)

    def staging(self, checkpoint: Checkpoint) -> Path:
        """Name the folder in which a checkpoint is written, before `publish`."""
        return Staged(self.path(checkpoint)).path

    def publish(self, info: CheckpointInfo) -> CheckpointInfo:
        """Give a written checkpoint its name. After a kill at any moment, `recover` finds it or the one before."""
        staged = Staged(self.path(info.checkpoint))
        replaced = staged.path.with_suffix(_REPLACED)
        try:
            info = replace(info, size_bytes=sum(path.stat().st_size for path in staged.path.rglob("*")))
            (staged.path / _INFO).write_text(json.dumps(asdict(info), indent=1))
            with self._renaming:
                if staged.target.exists():
                    staged.target.rename(replaced)
                staged.commit()
        finally:
            _tidy(replaced)
            _tidy(staged.path)
        return info

    def delete(self, checkpoint: Checkpoint) -> None:
        hidden = self.staging(checkpoint)
        self.path(checkpoint).rename(hidden)  # A kill then leaves no part of it under its name.
        shutil.rmtree(hidden)

    def recover(self) -> None:
        """Clear away what a killed server left half done."""
        for hidden in self._root.glob("*/*/.*"):
            if hidden.suffix in (".partial", _REPLACED):
                _tidy(hidden)

    def delete_expired(self) -> None:
        for info in filter(_has_expired, self._read_all("*")):
            with suppress(OSError):  # The next call tries again.
                self.delete(info.checkpoint)

    def _read_all(self, models: str) -> list[CheckpointInfo]:
        return [info for folder in self._root.glob(f"{models}/*/[!.]*") if (info := self._read(folder))]

    def _read(self, folder: Path) -> CheckpointInfo | None:
        try:
            with self._renaming:
                stored = json.loads((folder / _INFO).read_bytes())
        except (OSError, ValueError):
            return None
        # The folder's own place counts, so that a checkpoint may be copied to another name.
        model, kind, name = folder.parts[-3:]
        lora = stored["model"]["lora"] and Lora(**stored["model"]["lora"])
        stored["model"] = ModelInfo(**stored["model"] | {"model": model, "lora": lora})
        stored["checkpoint"] = Checkpoint(model, "weights" if kind == "weights" else "sampler_weights", name)
        return CheckpointInfo(**stored)


def _has_expired(info: CheckpointInfo) -> bool:
    return info.expires_at is not None and info.expires_at <= time.time()


def _tidy(hidden: Path) -> None:
    """Remove a hidden folder, or put it back if it is a checkpoint whose replacement never came."""
    if not hidden.exists():
        return
    original = hidden.with_name(hidden.stem[1:])
    if hidden.suffix == _REPLACED and not original.exists():
        hidden.rename(original)
    else:
        shutil.rmtree(hidden, ignore_errors=True)
