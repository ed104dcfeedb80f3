"""The bucket of `tools/s3`, through curl, and a count of the requests that a program makes to it."""

import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from .process import output_of
from .relay import relay

FILES_AT_ONCE = 500


@dataclass(frozen=True)
class Bucket:
    variables: dict[str, str]

    def url(self, prefix: str) -> str:
        return f"s3://{self.variables['S3_BUCKET']}/{prefix}"

    def sizes(self, prefix: str) -> list[int]:
        """Of up to 1,000 objects."""
        listing = self._curl([f"{self._address()}?list-type=2&prefix={prefix}"])
        return [int(size) for size in re.findall(r"<Size>(\d+)</Size>", listing)]

    def upload(self, prefix: str, files: Iterable[tuple[str, bytes]]) -> None:
        rest = iter(files)
        while some := list(islice(rest, FILES_AT_ONCE)):
            with tempfile.TemporaryDirectory(prefix="ktape-bench.") as folder:
                words = ["--parallel", "--parallel-max", "4", "--fail-early", "--no-progress-meter", "--retry", "5"]
                for number, (key, content) in enumerate(some):
                    Path(folder, str(number)).write_bytes(content)
                    words += ["-T", f"{folder}/{number}", f"{self._address()}/{prefix}/{key}"]
                self._curl(words)

    @contextmanager
    def counted(self) -> Iterator[tuple[dict[str, str], list[bytes]]]:
        """Gives variables that lead through a relay, and the methods of the requests that have passed it."""
        methods: list[bytes] = []
        server = self.variables["AWS_ENDPOINT_URL"].removeprefix("http://")

        def count(sent: bytes) -> None:
            methods.extend(re.findall(rb"([A-Z]+) /\S* HTTP/1\.1\r\n", sent))

        with relay("127.0.0.1:0", server, round_trip_s=0, watch=count) as port:
            yield self.variables | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}, methods

    def _address(self) -> str:
        return f"{self.variables['AWS_ENDPOINT_URL']}/{self.variables['S3_BUCKET']}"

    def _curl(self, words: list[str]) -> str:
        keys = f"{self.variables['AWS_ACCESS_KEY_ID']}:{self.variables['AWS_SECRET_ACCESS_KEY']}"
        login = ["--aws-sigv4", "aws:amz:us-east-1:s3", "-u", keys, "-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"]
        return output_of(["curl", "-fsS", *login, *words])
