"""Small built-in tasks, named in a config as `generated:NAME` where a file would stand."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from megatron_rl.base.errors import require, suggest
from megatron_rl.data.tables import Cells, Table

Rows = list[Cells]
PREFIX = "generated:"


def _additions(held_out: bool) -> Rows:
    """Make the sums of two numbers up to 20: either the held-out tenth of them, or the rest."""
    pairs = [(a, b) for a in range(1, 21) for b in range(1, 21) if ((3 * a + b) % 10 == 0) == held_out]
    return [
        {"prompt": f"What is {a} + {b}?", "answer": str(a + b), "completion": f"{a} + {b} = {a + b}"} for a, b in pairs
    ]


def _preferences() -> Rows:
    """Make pairs in which the brief answer to a sum is the chosen one."""
    pairs = [(a, b) for a in range(1, 21) for b in range(1, 21)]
    return [
        {"prompt": f"What is {a} + {b}?", "chosen": f"{a + b}", "rejected": f"The answer to that is {a + b}."}
        for a, b in pairs
    ]


_TASKS: dict[str, Callable[[], Rows]] = {
    "additions": lambda: _additions(held_out=False),
    "additions_held_out": lambda: _additions(held_out=True),
    "brief_additions": _preferences,
    "successors": lambda: [{"prompt": str(n), "answer": str(n + 1), "completion": str(n + 1)} for n in range(4)],
}


class _Generated(Table):
    """A table whose rows are in memory. The task's name serves as its digest."""

    def __init__(self, name: str, rows: Rows) -> None:
        self.path, self.digest, self._rows = Path(name), name, rows

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: Sequence[int]) -> Rows:
        return [dict(self._rows[index]) for index in indices]

    def between(self, start: int, stop: int) -> Iterator[Cells]:
        return map(dict, self._rows[start:stop])

    def where(self, index: int) -> str:
        return f"{self.path}, row {index + 1}"


def generate(source: str) -> Table:
    """Make the table that `generated:NAME` names."""
    name = source.removeprefix(PREFIX)
    require(name in _TASKS, f"{source}: there is no such generated task. {suggest(name, _TASKS)}")
    return _Generated(source, _TASKS[name]())
