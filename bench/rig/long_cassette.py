"""Writes, from docs/cassette.md, what a recorder leaves after many intervals of one record in each partition."""

import json
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import zstandard

INTERVAL_MS = 60_000
MERGE_AFTER_PIECES = 16
FOLD_AT = 8
CHECKSUM_FRAME = bytes.fromhex("502a4d1804000000")
VALUE = b'{"user":42,"page":"/checkout"}'

File = tuple[str, bytes]
COMPRESSOR = zstandard.ZstdCompressor(level=1)


def document(lines: Iterable[str]) -> bytes:
    stored = COMPRESSOR.compress(("\n".join(lines) + "\n").encode()) + CHECKSUM_FRAME
    return stored + struct.pack("<I", google_crc32c.value(stored))


def batch(offset: int, time_ms: int) -> bytes:
    record = bytes([0, 0, 0, 1, 2 * len(VALUE)]) + VALUE + b"\0"
    body = struct.pack(">hiqqqhii", 0, 0, time_ms, time_ms, -1, -1, -1, 1) + bytes([2 * len(record)]) + record
    return struct.pack(">qiibI", offset, len(body) + 9, 0, 2, google_crc32c.value(body)) + body


def index_lines(cassette: Path) -> list[dict[str, Any]]:
    """Of a short cassette on a disk, oldest first."""
    pieces = sorted((cassette / "index").iterdir(), reverse=True)
    unpack = zstandard.ZstdDecompressor().stream_reader
    texts = [unpack(piece.read_bytes(), read_across_frames=True).readall() for piece in pieces]
    return [json.loads(line) for text in texts for line in text.splitlines()]


@dataclass(frozen=True)
class Entries:
    """The same entry of every partition."""

    level: int
    offsets: range
    texts: list[str]


class LongCassette:
    """It continues the topic of a real recording. The pieces before the last merged one are left out, as by a prune."""

    def __init__(self, real: Path, intervals: int, end_ms: int) -> None:
        lines = index_lines(real)
        self._origin = lines[0]["head"]["origin"]
        self._topic = next(line["topic"] for line in lines if "description" in line.get("topic", {}))
        partitions = range(self._topic["description"]["partitions"])
        self._keys = [json.dumps({"topic": self._topic["key"], "index": index}) for index in partitions]
        self._intervals, self._start_ms = intervals, end_ms - intervals * INTERVAL_MS
        self._entries: list[Entries] = []
        self._packs = 0

    def files(self) -> Iterator[File]:
        """The index ends with the most unmerged pieces that it can have."""
        yield "cassette.json", b'{"format_version":2}\n'
        last_merged = self._intervals - MERGE_AFTER_PIECES
        for offset in range(self._intervals):
            block = batch(offset, self._time_ms(offset))
            yield self._pack(0, range(offset, offset + 1), [block] * len(self._keys))
            if (last_merged - offset) % MERGE_AFTER_PIECES == 0:
                yield from self._fold()
            if offset >= last_merged:
                yield self._piece(offset, last_merged)

    def _time_ms(self, offset: int) -> int:
        return self._start_ms + offset * INTERVAL_MS

    def _fold(self) -> Iterator[File]:
        for level in range(self._entries[0].level + 1):
            children = [entries for entries in self._entries if entries.level == level]
            if len(children) < (FOLD_AT if level else 1):
                return
            del self._entries[-len(children) :]
            nodes = [document(texts) for texts in zip(*(entries.texts for entries in children), strict=True)]
            yield self._pack(level + 1, range(children[0].offsets.start, children[-1].offsets.stop), nodes)

    def _pack(self, level: int, offsets: range, items: list[bytes]) -> File:
        name, size, latest_ms = f"packs/0/{self._packs:010}.pack", len(batch(0, 0)), self._time_ms(offsets[-1])
        stats = {"records": len(offsets), "bytes": size * len(offsets), "largest_batch_bytes": size}
        stats |= {"earliest_ms": self._time_ms(offsets.start), "latest_ms": latest_ms}
        fields = {"from": offsets.start, "until": offsets.stop, "level": level, "file": name, "stats": stats}
        shared = json.dumps(fields | {"recorded_ms": latest_ms, "stored_bytes": stats["bytes"]})[:-1]
        texts, position = [], 8
        for item in items:
            checksum = google_crc32c.value(item)
            texts.append(f'{shared},"position":{position},"length":{len(item)},"checksum":{checksum}}}')
            position += len(item)
        self._entries.append(Entries(level, offsets, texts))
        self._packs += 1
        lines = [{"origin": [self._origin, []]}, {"topic": [self._topic["key"], self._topic["description"]]}]
        listed = (f'{{"item":{{"key":{key},"entry":{text}}}}}' for key, text in zip(self._keys, texts, strict=True))
        listing = document([*map(json.dumps, lines), *listed])
        return name, struct.pack("<II", position - 8, len(listing)) + b"".join(items) + listing

    def _piece(self, offset: int, last_merged: int) -> File:
        number, base, time_ms = offset + 3, last_merged + 3, self._time_ms(offset)
        head = {"number": number, "base": base, "oldest": base, "written_ms": time_ms, "required_features": []}
        writers = {"0": {"next_pack": self._packs, "packs": [[0, self._packs]]}}
        head |= {"origin": self._origin, "closed": True, "next_writer": 1, "writers": writers}
        added = self._entries if number == base else self._entries[-1:]
        traffic = {"shift": 0, "counts": {time_ms: len(self._keys) * sum(len(entries.offsets) for entries in added)}}
        topic = (self._topic if number == base else {"key": self._topic["key"]}) | {"traffic": traffic}
        state = json.dumps({"from": 0, "until": offset + 1, "started_ms": self._start_ms, "caught_up_ms": time_ms})
        partitions = (
            f'{{"partition":{{"key":{key},"state":{state},"entries":[{",".join(texts)}]}}}}'
            for key, *texts in zip(self._keys, *(entries.texts for entries in added), strict=True)
        )
        lines = [json.dumps({"head": head}), json.dumps({"topic": topic}), *partitions]
        return f"index/{999_999_999_999 - number:012}.jsonl.zst", document(lines)
