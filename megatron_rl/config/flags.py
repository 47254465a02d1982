"""Megatron's command-line flags, read from a launch script. Nothing is run, and the environment is not consulted.

Variables are followed as text. No condition is evaluated: every branch is read, and an argument on which the branches
disagree becomes `Unresolved`, as does one whose value needs a shell.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from megatron_rl.base.errors import InputError, brief, require, warn
from megatron_rl.config.megatron_arguments import KNOWN, SWITCHES, UNUSED, Layer, Unresolved, closest, lookup

__all__ = ["Unresolved", "parse_flags"]

_LAUNCHER_FLAG = re.compile(
    r"nproc_per_node|nnodes|node_rank|master_(addr|port)|rdzv_\w+|standalone|max_restarts|monitor_interval|role|tee"
    r"|start_method|redirects|log_dir|local_(addr|ranks_filter)|no_python|module|run_path|use_env"
    r"|nodes|nodelist|ntasks\w*|gpus\w*|gres|cpus_per_task|cpu_bind|mem|mem_per_\w+|time|partition|account|qos|mpi"
    r"|job_name|output|error|exclusive|exclude|dependency|constraint|export|label|wait|signal|requeue|kill_on_bad_exit"
    r"|(no_)?container_\w+"
)
_FLAG = re.compile(r"(?<![^\s\"'])--[A-Za-z]")
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?:\[[@*]\])?(?::?[-=](.*))?\})", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_BLANK = re.compile(r"(?:[ \t]|\\[ \t]*(?:\n|\Z)|\\[ \t]+(?=#)|#.*)*")
_OPERATOR = re.compile(r"<<<|<<-?|\d*[<>]+&?|&>+|;;|&&|\|\||[\n;&|()]")
_CLOSERS = {"$(": ")", "${": "}", "(": ")", '"': '"', "'": "'", "`": "`"}
_SETS_UP_SHELL = re.compile(r"activate|conda|bashrc|profile|modules?\b")
_SCRIPTS_OWN_ARGUMENTS = re.compile(r"\$\{?[@*]")
_MAX_SIZE = 100_000  # Of a variable, which a script can double on every line.


@dataclass(frozen=True)
class _Word:
    text: str
    line: int
    literal: bool = True

    @property
    def is_flag(self) -> bool:
        return bool(_FLAG.match(self.text))


@dataclass(frozen=True)
class _Choice:
    """Lists of words of which a shell would take one."""

    branches: list[list["_Word | _Choice"]]


_Items = list[_Word | _Choice]


@dataclass
class _Block:
    """An open `if`, `case` or loop: the variables before it, and after each branch so far."""

    before: dict[str, _Items]
    after: list[dict[str, _Items]] = field(default_factory=list)
    exhaustive: bool = False
    live: bool = True


def parse_flags(text: str, where: str) -> Layer:
    """The arguments that the script `text` gives to Megatron, by name. `where` names the file in errors."""
    script = _Script(where)
    try:
        for command in script.commands(text.replace("\r\n", "\n").removeprefix("\ufeff")):
            script.follow(command)
        require(not script.blocks, f"{where}: an `if`, `case` or loop is never closed. Close it.")
        # A file that launches nothing is there to be sourced, so all of its variables count.
        blocks = [script.variables[""]] if script.variables[""] else filter(_has_flags, script.variables.values())
        arguments = {name: value for items in blocks for name, (value, _) in script.read(items).items()}
    except RecursionError:
        raise InputError(f"{where}: it is nested too deeply to read. Put the flags in a file of their own.") from None
    for line, text in sorted(script.skipped.items()):
        warn(
            f"{where}, line {line}: skipped {brief(text)}, since the script is never run. Any Megatron flags that come "
            "from there are missing. Let the script pass its flags after `--`, or set them as key=value."
        )
    require(arguments, f"{where}: found no Megatron flags, such as --num-layers 32. Name a launch script or YAML file.")
    return arguments


def _words(items: _Items) -> Iterator[_Word]:
    for item in items:
        if isinstance(item, _Word):
            yield item
        else:
            for branch in item.branches:
                yield from _words(branch)


def _has_flags(items: _Items) -> bool:
    return any(word.is_flag for word in _words(items))


def _may_hold_flags(word: _Word, previous: "_Word | _Choice | None") -> bool:
    """An unknown variable or a substitution, where no flag awaits its value."""
    if (
        word.literal
        or word.is_flag
        or not word.line
        or word.text[:1] not in "$`"
        or _SCRIPTS_OWN_ARGUMENTS.match(word.text)
    ):
        return False
    if not isinstance(previous, _Word) or not previous.is_flag:
        return True
    return "=" in previous.text or lookup(previous.text)[0] in SWITCHES


def _after_script(items: _Items) -> _Items:
    """Drop the launcher and its own flags."""
    ends = (i for i, item in enumerate(items) if isinstance(item, _Word) and item.text.rstrip("\"'").endswith(".py"))
    return items[next(ends, -1) + 1 :]


def _is_launch(items: _Items) -> bool:
    words = [word for word in _words(items) if word.text]
    names = [lookup(word.text.partition("=")[0])[0] for word in _words(_after_script(items)) if word.is_flag]
    names = [name for name in names if not _LAUNCHER_FLAG.fullmatch(name)]
    if not names or words[0].text in ("echo", "printf", "[", "[[", "test"):
        return False
    trains = any(re.search(r"train[^/]*\.py", word.text) for word in words)
    return trains or words[0].is_flag or 2 * sum(name in KNOWN for name in names) > len(names)


def _join_branches(name: str, branches: list[_Items]) -> _Items:
    first = branches[0]
    if not any(map(_has_flags, branches)):
        values = {tuple((word.text, word.literal) for word in _words(branch)) for branch in branches}
        return first if len(values) == 1 else [_Word(f"${name}", 0, literal=False)]
    shared = 0
    while all(shared < len(branch) and branch[shared] is first[shared] for branch in branches):
        shared += 1
    tails = [branch[shared:] for branch in branches]
    return [*first[:shared], _Choice(tails)] if any(tails) else first


class _Script:
    def __init__(self, where: str) -> None:
        self.where = where
        self.variables: dict[str, _Items] = {"": []}  # The nameless one collects the commands that launch Megatron.
        self.blocks: list[_Block] = []
        self.skipped: dict[int, str] = {}  # By line, what may bring flags that only a shell could find.

    # Text -> commands

    def piece_end(self, text: str, start: int, line: int) -> int:
        """Where the quotation, substitution, escape or character at `start` ends."""
        opener = next((opener for opener in _CLOSERS if text.startswith(opener, start)), None)
        if opener is None:
            name = re.match(r"\$([A-Za-z_]\w*|[\d@*#?!$])|\\.", text[start : start + 200], re.DOTALL)
            return start + (name.end() if name else 1)
        nested = {"'": "", "`": "\\", '"': "\\$`", "${": "\\$`\"'"}.get(opener, "\\$`\"'(")
        at = start + len(opener)
        while at < len(text) and text[at] != _CLOSERS[opener]:
            at = self.piece_end(text, at, line) if text[at] in nested else at + 1
        require(at < len(text), f"{self.where}, line {line}: {opener} is never closed. Add {_CLOSERS[opener]}.")
        return at + 1

    def tokens(self, text: str, line: int, quoted: bool = False) -> Iterator[_Word]:
        """Words with their quotes still on, and operators. Inside quotes, parentheses are part of a value."""
        separators = " \t\n;&|<>" if quoted else " \t\n;&|<>()"
        at, previous, heredoc = 0, "", ""
        while (start := _BLANK.match(text, at).end()) < len(text):  # type: ignore[union-attr]
            line += text.count("\n", at, start)
            operator = None if quoted and text[start] in "()" else _OPERATOR.match(text, start)
            at = operator.end() if operator else start
            while not operator and at < len(text) and text[at] not in separators:
                at = self.piece_end(text, at, line)
            token = text[start:at]
            yield _Word(token, line)
            if previous in ("<<", "<<-"):
                heredoc = token.strip("\\\"'")
            elif heredoc and token == "\n":
                end = re.compile(rf"^\s*{re.escape(heredoc)}$", re.MULTILINE).search(text, at)
                at, heredoc = end.end() if end else at, ""
            line += text.count("\n", start, at)
            previous = token

    def commands(self, text: str) -> Iterator[list[_Word]]:
        command: list[_Word] = []
        tokens = self.tokens(text, 1)
        for token in tokens:
            if token.text == "(" and command and command[-1].text.endswith("="):
                command.append(token)
                while (item := next(tokens, None)) and item.text != ")":
                    command += [] if _OPERATOR.match(item.text) else [item]
                require(item, f"{self.where}, line {token.line}: ( is never closed. Add ).")
            elif not _OPERATOR.match(token.text):
                command.append(token)
            elif token.text.strip("0123456789&")[:1] in ("<", ">"):
                next(tokens, None)
            else:
                yield [*command, token] if token.text == ")" and [word.text for word in command] == ["*"] else command
                command = [token] if token.text in ("&&", "||") else []
                if token.text == ";;":
                    yield [token]
        yield command

    # Commands -> variables

    def follow(self, command: list[_Word]) -> None:
        if not command:
            return
        head, rest = command[0].text, command[1:]
        if head in ("if", "case", "for", "while", "until"):
            self.blocks.append(_Block(dict(self.variables)))
            if head == "if":
                self.follow(rest)
            elif head == "for" and rest:
                self.variables[rest[0].text] = [_Word(f"${rest[0].text}", rest[0].line, literal=False)]
        elif head in ("&&", "||"):
            rest = [word for word in rest if word.text != "export"]
            # `cd somewhere && torchrun ...` is meant to run, whereas `[ test ] && TP=2` is a branch.
            if rest and _ASSIGNMENT.match(rest[0].text):
                self.blocks.append(_Block(dict(self.variables)))
                self.follow(rest)
                self.end_block()
            elif rest and rest[0].text != "exit":
                self.follow(rest)
        elif head in ("then", "do", "{", "export", "local", "declare", "readonly"):
            self.follow([word for word in rest if not re.fullmatch(r"-[a-z]+", word.text)])
        elif head in ("elif", "else", ";;") and self.blocks:
            self.end_branch()
            self.blocks[-1].live = head != ";;"
            self.blocks[-1].exhaustive |= head == "else"
            self.follow(rest if head == "else" else [])
        elif head in ("fi", "esac", "done") and self.blocks:
            self.end_block()
        elif head == "*" and self.blocks:
            self.blocks[-1].exhaustive = self.blocks[-1].live = True
        elif head == "exit" and self.blocks:  # A branch that gives up before launching has no say.
            self.blocks[-1].live = self.variables[""] is not self.blocks[-1].before[""]
        elif head in ("source", ".") and rest:
            if not _SETS_UP_SHELL.search(rest[0].text):
                self.skipped[command[0].line] = " ".join(word.text for word in command)
        elif assignment := _ASSIGNMENT.fullmatch(head):
            self.assign(assignment[1], bool(assignment[2]), assignment[3], command[0].line, rest)
        else:
            if self.blocks:  # This may be the pattern that opens the next branch of a `case`.
                self.blocks[-1].live = True
            items = [item for word in command for item in self.expand(word)]
            if _is_launch(items):
                self.variables[""] = [*self.variables[""], _Choice([items])]

    def assign(self, name: str, append: bool, value: str, line: int, rest: list[_Word]) -> None:
        is_array = bool(rest) and rest[0].text == "("
        items = [item for word in (rest[1:] if is_array else [_Word(value, line)]) for item in self.expand(word)]
        if append and not is_array and not _has_flags(items + self.variables.get(name, [])):
            items = self.expand(_Word(f"${{{name}}}{value}", line))
        elif append:
            items = self.variables.get(name, []) + items
        size = sum(len(word.text) + 1 for word in _words(items))
        require(size < _MAX_SIZE, f"{self.where}, line {line}: {name} is too long to read. Shorten it.")
        self.variables[name] = items
        self.follow([] if is_array else rest)

    def end_branch(self) -> None:
        block = self.blocks[-1]
        if block.live:
            block.after.append(self.variables)
        self.variables = dict(block.before)

    def end_block(self) -> None:
        self.end_branch()
        block = self.blocks.pop()
        outcomes = block.after if block.exhaustive and block.after else [*block.after, block.before]
        for name in dict.fromkeys(name for outcome in outcomes for name in outcome):
            branches = [outcome.get(name, []) for outcome in outcomes]
            if not name:  # A branch that launches nothing has no say in how Megatron is launched.
                branches = [branch for branch in branches if branch] or [[]]
            self.variables[name] = _join_branches(name, branches)

    def expand(self, word: _Word, quoted: bool = False) -> _Items:
        """Take the quotes off a word and fill in its variables. A quoted block of flags becomes many words."""
        parts: list[_Items] = []
        at = 0
        while at < len(word.text):
            line = word.line + word.text.count("\n", 0, at)
            start, at = at, self.piece_end(word.text, at, line) if not quoted or word.text[at] in "\\$`" else at + 1
            parts.append(self.expand_piece(word.text[start:at], line))
        if len(parts) == 1:
            return parts[0]
        items: _Items = []
        for has_flags, run in groupby(parts or [[]], _has_flags):
            joined = [item for part in run for item in part]
            words = list(_words(joined))
            whole = _Word("".join(each.text for each in words), word.line, all(each.literal for each in words))
            items += joined if has_flags else [whole]
        return items

    def expand_piece(self, piece: str, line: int) -> _Items:
        if len(piece) == 1 or piece[0] in "\\(":
            return [_Word(piece.removeprefix("\\").strip("\n"), line)]
        if piece[0] in "\"'":
            inner = piece[1:-1]
            items: _Items = [_Word(inner, line)] if piece[0] == "'" else self.expand(_Word(inner, line), quoted=True)
            if not (_FLAG.search(inner) or _has_flags(items)):
                return items
            try:
                tokens = list(self.tokens(inner.replace('\\"', '"'), line, quoted=True))
            except InputError:  # Prose, with an apostrophe in it.
                return [_Word(piece, line, literal=False)]
            return [item for token in tokens if token.text != "\n" for item in self.expand(token)]
        if variable := _VARIABLE.fullmatch(piece):
            name, default = variable[1] or variable[2], variable[3]
            value = self.variables.get(name)
            if default is not None and not name.isdigit() and not any(word.text for word in _words(value or [])):
                return self.expand(_Word(default, line))
            if value is not None:
                return value
        return [_Word(piece, line, literal=False)]

    # Words -> arguments

    def read(self, items: _Items) -> dict[str, tuple[Any, Unresolved]]:
        """Each argument's value, and the marker that stands for it if another branch disagrees. The last flag wins."""
        found: dict[str, tuple[Any, Unresolved]] = {}
        items = _after_script(items)
        for index, item in enumerate(items):
            if isinstance(item, _Word) and _may_hold_flags(item, items[index - 1] if index else None):
                self.skipped.setdefault(item.line, item.text)
            if isinstance(item, _Choice):
                branches = [found | self.read(branch) for branch in item.branches]
                for name, (value, marker) in {name: entry for each in branches for name, entry in each.items()}.items():
                    agreed = all(name in each and each[name][0] == value for each in branches)
                    found[name] = (value if agreed else marker, marker)
            elif item.text == "|":  # A quoted command goes on to another program.
                break
            elif item.is_flag:
                values = []
                for following in items[index + 1 :]:
                    if isinstance(following, _Choice) or following.is_flag or _OPERATOR.fullmatch(following.text):
                        break
                    values.append(following)
                found |= self.read_flag(item, values)
        return found

    def read_flag(self, word: _Word, values: list[_Word]) -> dict[str, tuple[Any, Unresolved]]:
        flag, equals, attached = word.text.partition("=")
        name, opposite = lookup(flag)
        place = f"{self.where}, line {word.line}: {flag}"
        if _LAUNCHER_FLAG.fullmatch(name):
            return {}
        if name not in KNOWN:
            match = closest(name)
            remedy = (
                f"Did you mean --{match.replace('_', '-')}?" if match else "Pass the flags after `--` to ignore it."
            )
            raise InputError(f"{place} is not a flag of Megatron's. {remedy}")
        values = [_Word(attached, word.line, word.literal)] if equals else values
        # After the value, an unknown variable such as "$@" stands for more flags, and a plain run has none.
        needed = 0 if name in SWITCHES else 1
        values = values[:needed] + [value for value in values[needed:] if value.literal and value.text]
        texts = [value.text for value in values]
        marker = Unresolved(self.where, word.line, " ".join([flag, *texts]))
        if name in SWITCHES:
            require(not values, f"{place} is a switch, but is followed by '{' '.join(texts)}'. Remove the value.")
            return {name: (not opposite, marker)}
        if not values or not values[0].literal:
            require(values or name in UNUSED, f"{place} needs a value. Add one.")
            return {name: (marker, marker)}
        return {name: (texts[0] if len(texts) == 1 else texts, marker)}
