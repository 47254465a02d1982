"""Cuts one text, as two tokenizers spell it, at the bytes where both have a boundary. Each part is a span."""

import re
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import accumulate

from megatron_rl.base.errors import require
from megatron_rl.text.tokenizer import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_WINDOW = 64  # bytes, within which two texts that have parted must meet again

# Byte-level BPE writes a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_UNPRINTABLE)}


class TokenBytes:
    """The bytes that each id of a byte-level BPE or SentencePiece tokenizer stands for."""

    def __init__(self, tokenizer: Tokenizer, whose: str) -> None:
        try:
            spaced = "".join(tokenizer.tokenize("a b"))
        except Exception:  # What `tokenizers` raises for a word that it has no token for.
            spaced = ""
        self._is_byte_level = "Ġ" in spaced
        require(
            self._is_byte_level or "▁" in spaced,
            f"{whose} tokenizer is neither byte-level BPE nor SentencePiece, so the bytes of its tokens are unknown.",
        )
        self._pieces = {token: piece for piece, token in tokenizer.get_vocab().items()}
        self.added = {token: added.content for token, added in tokenizer.added_tokens_decoder.items()}
        self.adds_space = spaced.startswith(("Ġ", "▁"))  # before the first word of a text
        self._byte_ids = {}
        for token, piece in self._pieces.items():
            is_one_byte = len(piece) == 1 if self._is_byte_level else _BYTE_TOKEN.fullmatch(piece)
            if is_one_byte:
                self._byte_ids[self._of(token)] = token

    def __call__(self, ids: Sequence[int]) -> list[bytes]:
        """Return each id's bytes. A spare row of the embedding, which has no token, gets U+FFFD's."""
        return [self._of(token) for token in ids]

    def id_of(self, byte: int) -> int | None:
        """Return the id that stands for this byte alone, if there is one."""
        return self._byte_ids.get(bytes([byte]))

    def _of(self, token: int) -> bytes:
        piece = self._pieces.get(token, "\ufffd")
        if self._is_byte_level:
            is_text = token in self.added or not all(character in _BYTE_OF for character in piece)
            return piece.encode() if is_text else bytes(_BYTE_OF[character] for character in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()


def common_spans(ours: Sequence[bytes], theirs: Sequence[bytes]) -> list[tuple[int, int]]:
    """Cut two spellings of a text wherever both have a boundary. Return how many tokens of each precede every cut.

    The last cut is the end of both. The two may differ here and there, as by a leading space or Unicode normalization.
    What differs then lies within a span.
    """
    if not ours or not theirs:
        return []
    our_counts, their_counts = _counts_by_end(ours), _counts_by_end(theirs)
    cuts = []
    for our_start, their_start, length in _equal_stretches(b"".join(ours), b"".join(theirs)):
        for offset in range(1, length + 1):
            our_count, their_count = our_counts.get(our_start + offset), their_counts.get(their_start + offset)
            if our_count and their_count and our_count < len(ours) and their_count < len(theirs):
                cuts.append((our_count, their_count))
    return [*cuts, (len(ours), len(theirs))]


def _counts_by_end(pieces: Sequence[bytes]) -> dict[int, int]:
    """Map the byte at which each token ends to the number of tokens through that one."""
    return {end: count for count, end in enumerate(accumulate(map(len, pieces)), 1)}


def _equal_stretches(first: bytes, second: bytes) -> Iterator[tuple[int, int, int]]:
    """Find where two nearly equal texts agree, as (start in the first, start in the second, length)."""
    i = j = 0
    while True:
        length, most = 0, min(len(first) - i, len(second) - j)
        while length < most and first[i + length] == second[j + length]:
            length += 1
        yield i, j, length
        i, j = i + length, j + length
        matcher = SequenceMatcher(None, first[i : i + _WINDOW], second[j : j + _WINDOW], autojunk=False)
        block = matcher.get_matching_blocks()[0]
        if not block.size:
            return
        i, j = i + block.a, j + block.b
