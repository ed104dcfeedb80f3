"""ktape and its peers, each told the same job in its own words."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from .bucket import Bucket
from .process import output_of


@dataclass(frozen=True)
class Route:
    """How a program reaches the broker and its storage."""

    bootstrap: str
    certificates: Path | None = None
    s3: dict[str, str] = field(default_factory=dict)
    """The variables of `tools/s3`. Without them, storage is the local disk."""
    age_key: Path | None = None
    """With it, ktape encrypts. Its peers do not."""

    def tls_files(self) -> dict[str, str]:
        """By librdkafka's keys."""
        files = {
            "ssl.ca.location": "ca.pem",
            "ssl.certificate.location": "client.pem",
            "ssl.key.location": "client.key",
        }
        return {key: str(self.certificates / name) for key, name in files.items()} if self.certificates else {}

    def flags(self) -> list[str]:
        """For ktape and kcat alike."""
        settings = {"security.protocol": "SSL", **self.tls_files()} if self.certificates else {}
        return ["-b", self.bootstrap, *(word for pair in settings.items() for word in ("-X", "=".join(pair)))]


@dataclass(frozen=True)
class Cassette:
    """Where one recording goes: a local folder, or its name as a prefix in the bucket."""

    route: Route
    folder: Path

    def __str__(self) -> str:
        return f"s3://{self.route.s3['S3_BUCKET']}/{self.folder.name}" if self.route.s3 else str(self.folder)

    def size_mb(self) -> float:
        if not (s3 := self.route.s3):
            return sum(path.stat().st_size for path in self.folder.rglob("*") if path.is_file()) / 1e6
        return sum(Bucket(s3).sizes(self.folder.name)) / 1e6

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


@dataclass(frozen=True)
class Ktape:
    binary: Path
    name = "ktape"

    def record(self, topic: str, cassette: Cassette) -> list[str]:
        key = cassette.route.age_key
        flags = [
            *cassette.route.flags(),
            *(["--encrypt-to", output_of(["age-keygen", "-y", key]).strip()] if key else []),
        ]
        return [str(self.binary), "record", *flags, "-t", topic, "--until", "now", "--cassette", str(cassette)]

    def restore(self, topic: str, cassette: Cassette, target: str) -> list[str]:
        flags = [
            *cassette.route.flags(),
            *(["--identity", str(cassette.route.age_key)] if cassette.route.age_key else []),
        ]
        return [str(self.binary), "restore", *flags, str(cassette), "--topic-map", f"{topic}={target}"]


@dataclass(frozen=True)
class KafkaBackup:
    """With its defaults, except that it stops at the present, adds no headers and serves no metrics."""

    binary: Path
    name = "kafka-backup"

    def record(self, topic: str, cassette: Cassette) -> list[str]:
        options = {"stop_at_current_offsets": True, "include_offset_headers": False}
        return self._command(cassette, mode="backup", source=self._cluster(topic, cassette.route), backup=options)

    def restore(self, topic: str, cassette: Cassette, target: str) -> list[str]:
        options = {"topic_mapping": {topic: target}}
        return self._command(cassette, mode="restore", target=self._cluster(topic, cassette.route), restore=options)

    def _command(self, cassette: Cassette, **job: object) -> list[str]:
        storage: dict[str, object] = {"backend": "filesystem", "path": str(cassette.folder)}
        if s3 := cassette.route.s3:
            storage = {"backend": "s3", "bucket": s3["S3_BUCKET"], "prefix": cassette.folder.name}
            storage |= {"endpoint": s3["AWS_ENDPOINT_URL"], "region": s3["AWS_REGION"]}
            storage |= {"access_key": s3["AWS_ACCESS_KEY_ID"], "secret_key": s3["AWS_SECRET_ACCESS_KEY"]}
            storage |= {"path_style": True, "allow_http": True}
        config = {"backup_id": "bench", "storage": storage, "metrics": {"enabled": False}, **job}
        return [str(self.binary), json.dumps(config)]

    @staticmethod
    def _cluster(topic: str, route: Route) -> dict[str, object]:
        files = {key.replace(".", "_"): path for key, path in route.tls_files().items()}
        security = {"security_protocol": "SSL", **files} if files else {}
        return {"bootstrap_servers": [route.bootstrap], "topics": {"include": [topic]}, "security": security}


class Kcat:
    """It writes a line of key and value for each record to a local file, and has no restore."""

    name = "kcat"

    def record(self, topic: str, cassette: Cassette) -> list[str]:
        script = 'mkdir "$0" && "$@" >"$0/records" && sync "$0/records"'
        return [
            "sh",
            "-c",
            script,
            str(cassette.folder),
            "kcat",
            *cassette.route.flags(),
            "-Ceq",
            "-K",
            ":",
            "-t",
            topic,
        ]

    def records_in(self, cassette: Cassette) -> int:
        return int(output_of(["wc", "-l", cassette.folder / "records"]).split()[0])
