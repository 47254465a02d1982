"""Finds and opens the files of the data sets that a config names as `prompts` or `samples`."""

import glob
import hashlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from megatron_rl.base.errors import brief, require
from megatron_rl.base.options import at_least, build, convert
from megatron_rl.data import generated
from megatron_rl.data.tables import Table, is_table, open_table

# What the `datasets` package writes beside its data.
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|test|val|valid|validation|dev|eval)(?![a-z])")


@dataclass(frozen=True, kw_only=True)
class Source:
    """One data set, as the config names it."""

    path: list[str]  # files, folders and globs
    weight: float = 1.0  # how often its rows are drawn relative to the other sets', whatever its size

    def __post_init__(self) -> None:
        at_least(self, 0, "weight")
        require(self.path and all(self.path), "path: it is empty. Name a file, a folder or a glob.")

    def __str__(self) -> str:
        return ", ".join(self.path)


Sources = dict[str | None, Source]  # by name. A lone set may have none.


@dataclass(frozen=True)
class OpenSet:
    """A data set whose files have been found and checked."""

    name: str | None
    source: Source
    tables: list[Table]


def as_sources(given: object, where: str) -> Sources:
    """Read the value of a data key. A data set with weight 0, or set to null, is left out."""
    if not isinstance(given, Mapping):
        paths = convert(list[str], given, where)
        require(paths and all(paths), f"{where}: it is empty. Name a file, a folder or a glob.")
        return {None: Source(path=paths)}
    if "path" in given and given.keys() <= {"path", "weight"}:
        return {None: build(Source, given, where)}
    sources: Sources = {}
    for name, options in given.items():
        if options is not None:
            source = build(Source, options if isinstance(options, Mapping) else {"path": options}, f"{where}.{name}")
            if source.weight:
                sources[str(name)] = source
    require(sources, f"{where}: no set has a weight above 0. Give one.")
    return sources


def open_sets(sources: Sources, columns: Collection[str] = ()) -> list[OpenSet]:
    """Find and scan the files. `columns` are the names by which a CSV file's header is known."""
    return [
        OpenSet(name, source, [table for path in source.path for table in _tables(path, columns)])
        for name, source in sources.items()
    ]


def digest(sets: Sequence[OpenSet]) -> str:
    """Hash the files and the weights, which decide the order of rows. A lone file keeps its own digest."""
    if len(sets) == 1 and len(sets[0].tables) == 1:
        return sets[0].tables[0].digest
    total = sum(one.source.weight for one in sets)
    parts = [(one.source.weight / total, [table.digest for table in one.tables]) for one in sets]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _tables(source: str, columns: Collection[str]) -> list[Table]:
    """Open the tables that a file, a folder, a glob or `generated:NAME` stands for."""
    if source.startswith(generated.PREFIX):
        return [generated.generate(source)]
    path = Path(source).expanduser()
    if path.is_dir():
        files = _files_in(path)
        _refuse_mixed_splits(path, files)
    elif path.exists() or glob.escape(source) == source:
        files = [path]
    else:
        found = [Path(name) for name in sorted(glob.glob(str(path), recursive=True))]
        inside = (file for match in found for file in (_files_in(match) if match.is_dir() else [match]))
        files = [file for file in dict.fromkeys(inside) if _is_data(file)]
    require(
        files,
        f"{source}: no .jsonl, .json, .csv, .tsv or .parquet file is there. Check the path; a relative one starts at "
        f"{Path.cwd()}.",
    )
    return [open_table(file, columns) for file in files]


def _files_in(folder: Path) -> list[Path]:
    """List the data files in a folder and its subfolders, in the order of their names."""
    names = sorted(glob.glob("**/*", root_dir=folder, recursive=True))  # Hidden files and folders are passed over.
    return [folder / name for name in names if _is_data(folder / name) and "__MACOSX" not in name]


def _is_data(path: Path) -> bool:
    return is_table(path) and path.name not in _METADATA and not path.is_dir()


def _refuse_mixed_splits(folder: Path, files: list[Path]) -> None:
    """Refuse a folder with both training and held-out files, since training on those would go unnoticed."""
    splits = {file: _SPLIT.findall(str(file.relative_to(folder)).lower()) for file in files}
    held_out = [file.name for file, found in splits.items() if found and not any(found)]
    require(
        len(held_out) in (0, len(files)),
        f"{folder}: among its files is {brief(min(held_out, default=''))}, which looks held out. Name the files that "
        f"you mean with a glob, such as '{folder}/**/train*', or '{folder}/**' for all.",
    )
