"""Time and peak memory to play a kcr cassette of 1 GB."""

import hashlib
import random
import struct
from pathlib import Path

from .rig import COST_HEADINGS, Bench, check, cost_cells, measure

PARTITIONS = 4
BYTES = 1_000_000_000
FIRST_TIMESTAMP = 1_704_067_200_000


def run(bench: Bench) -> None:
    cassette = bench.scratch / "kcr-orders-20240101-000000"
    cassette.mkdir()
    fields = {"name": cassette.name, "partitions": PARTITIONS, "topic": "orders", "version": "2.0"}
    (cassette / "orders.manifest").write_text("---\n" + "\n".join(f"{key}:{value}" for key, value in fields.items()))
    digests = [
        write_partition(cassette, partition, bench.scaled(BYTES) // PARTITIONS) for partition in range(PARTITIONS)
    ]
    with bench.judge.topic(PARTITIONS) as target:
        cost = measure(bench.ktape(f"play {cassette} -t {target} --playback-rate 0 --timestamps original"))
        check(bench.judge(f"digest {target}") == digests, "the topic differs from the cassette")
    size = f"{bench.scaled(BYTES) / 1e6:,.0f}"
    bench.table("Playing a kcr cassette (one run)", ["Size, MB", *COST_HEADINGS], [[size, *cost_cells([cost])]])


def write_partition(cassette: Path, partition: int, size: int) -> str:
    """Gives the line that `tools/topics digest` must print for it."""
    chance, digest, offset, written = random.Random(partition), hashlib.sha256(), 0, 0
    with (cassette / f"orders-{partition}").open("w") as file:
        while written < size:
            timestamp, key, value = FIRST_TIMESTAMP + offset, f"key-{offset}", chance.randbytes(1024)
            written += file.write(
                f'{{"headers":{{}},"timestamp":{timestamp},"partition":{partition},"offset":{offset},'
                f'"key":"{key}","value":"{value.hex()}"}}\n'
            )
            digest.update(struct.pack(f">qq{len(key)}sq1024sq", timestamp, len(key), key.encode(), 1024, value, 0))
            offset += 1
    return f"{partition} {offset} {digest.hexdigest()}"
