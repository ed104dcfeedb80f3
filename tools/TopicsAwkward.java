import java.util.*;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.header.Header;

/** Small topics that are legal but easy to get wrong. Each is the same on every run, unless it says "now". */
final class TopicsAwkward {
    /** Timestamps count from 2024-01-01T00:00:00Z, so every topic is made with retention.ms=-1. */
    static final long EPOCH = 1_704_067_200_000L;
    static final long HOUR = 3_600_000;
    private static final List<String> CODECS = List.of("none", "gzip", "snappy", "lz4", "zstd");
    private static final byte[] EMPTY = {};

    interface Filler {
        void fill(String topic) throws Exception;
    }

    record Case(String name, String description, int partitions, Filler filler, String... settings) {}

    static final List<Case> CASES = List.of(
            new Case("null-vs-empty", "every mix of null, empty and present key, value and header value", 3,
                    TopicsAwkward::nullVsEmpty),
            new Case("headers", "repeated names, binary values, and 200 headers on one record", 1, TopicsAwkward::headers),
            new Case("binary-keys", "keys of every byte, with delimiters, and invalid as UTF-8", 3, TopicsAwkward::binaryKeys),
            new Case("timestamps", "by partition: all 0; out of order; 0 and now in one batch; -1 alone and mixed in", 4,
                    TopicsAwkward::timestamps),
            codec("none"), codec("gzip"), codec("snappy"), codec("lz4"), codec("zstd"),
            new Case("mixed-codecs", "all five codecs, twice over, in one partition", 1, TopicsAwkward::mixedCodecs),
            new Case("tiny-batches", "5,000 batches of one record", 1, topic -> write(topic, 0, 0, 5000, "batch.size=0")),
            new Case("sparse", "6 partitions, 1 record (in partition 4)", 6, topic -> write(topic, 4, 0, 1)),
            new Case("empty", "3 partitions, no records", 3, topic -> {}),
            new Case("transactions", "two producers interleave commits and aborts; logs end in markers; partition 2 is all aborted",
                    3, TopicsAwkward::transactions),
            new Case("compacted", "cleaned by the broker: batches lost their head, middle, tail or all; tombstones", 1,
                    TopicsAwkward::compacted, "cleanup.policy=compact", "min.cleanable.dirty.ratio=0",
                    "segment.ms=" + HOUR, "delete.retention.ms=" + 24 * 3650 * HOUR),
            new Case("log-append-time", "the broker's time (now) hides the producer's, which is still inside the batches", 1,
                    TopicsAwkward::logAppendTime, "message.timestamp.type=LogAppendTime"),
            new Case("large-record", "an incompressible 7 MB record between two small ones; the topic allows 8 MiB", 1,
                    TopicsAwkward::largeRecord, "max.message.bytes=" + (8 << 20)),
            new Case("trimmed", "the log starts at offset 15, inside a batch: plain in partition 0, zstd in 1", 2,
                    TopicsAwkward::trimmed),
            new Case("many-partitions", "200 partitions of 0 to 6 records", 200, TopicsAwkward::manyPartitions),
            new Case("manifest", "an ordinary topic whose name ends in .manifest", 1, topic -> write(topic, 0, 0, 10)),
            new Case("groups", "offset gaps; awkward-readers is committed inside a batch, inside a gap, and at the end", 3,
                    TopicsAwkward::groups));

    static void make(String prefix, List<Case> cases, Topics.Arguments args) throws Exception {
        if (args.flag("--list")) {
            cases.forEach(c -> Topics.out().printf("%-22s%s%n", c.name(), c.description()));
            return;
        }
        var chosen = new ArrayList<Case>();
        for (String name : new LinkedHashSet<>(List.of(args.rest()))) {
            chosen.add(cases.stream().filter(c -> c.name().equals(name)).findAny()
                    .orElseThrow(() -> new IllegalArgumentException("unknown case " + name + "; see --list")));
        }
        if (chosen.isEmpty()) chosen.addAll(cases);
        Topics.delete(chosen.stream().map(c -> prefix + c.name()).toArray(String[]::new));
        for (Case c : chosen) {
            String topic = prefix + c.name();
            var settings = new ArrayList<>(List.of(c.settings()));
            settings.add("retention.ms=-1");
            Topics.create(topic, c.partitions(), settings.toArray(String[]::new));
            c.filler().fill(topic);
            Topics.out().println(topic);
        }
    }

    /** Sends the numbered records from `first` up to `end`, 10 ms apart. Each value starts with the label. */
    static void send(Topics.Writer writer, int partition, String label, int first, int end) {
        for (int n = first; n < end; n++) {
            writer.send(partition, EPOCH + 10L * n, Topics.bytes("key-" + n),
                    Topics.bytes(label + " " + n + ": the same few words, so that there is something to compress"));
        }
    }

    static void batch(Topics.Writer writer, int partition, String label, int first, int end) throws Exception {
        send(writer, partition, label, first, end);
        writer.endBatch();
    }

    /** Writes numbered records from a producer of their own. */
    static void write(String topic, int partition, int first, int end, String... settings) throws Exception {
        try (var writer = new Topics.Writer(topic, settings)) {
            send(writer, partition, "record", first, end);
        }
    }

    static byte[] noise(Random random, int length) {
        var bytes = new byte[length];
        random.nextBytes(bytes);
        return bytes;
    }

    static void awaitCleaner(String topic, int survivors) throws Exception {
        Topics.await("the log cleaner", () -> {
            var records = new AtomicInteger();
            Topics.read(topic, true, record -> records.incrementAndGet());
            if (records.get() != survivors) Thread.sleep(250);
            return records.get() == survivors;
        });
    }

    private static void nullVsEmpty(String topic) throws Exception {
        byte[][] kinds = {null, EMPTY, Topics.bytes("null")};
        try (var writer = new Topics.Writer(topic)) {
            for (int n = 0; n < 27; n++) {
                writer.send(n % 3, EPOCH + n, kinds[n / 9], kinds[n / 3 % 3], Topics.header("h", kinds[n % 3]));
            }
            writer.send(0, EPOCH + 27, null, null);
            writer.send(0, EPOCH + 28, EMPTY, EMPTY, Topics.header("null", null), Topics.header("empty", EMPTY));
        }
    }

    private static void headers(String topic) throws Exception {
        var everyByte = new byte[256];
        for (int n = 0; n < everyByte.length; n++) everyByte[n] = (byte) n;
        var many = new Header[200];
        Arrays.setAll(many, n -> text("h" + n % 7, "" + n));
        Header[][] lists = {
            {text("a", "1"), text("a", "2"), text("b", "3")},
            {text("z", "1"), text("a", "2"), text("z", "1"), text("A", "3"), text("z", null)},
            {Topics.header("every-byte", everyByte), Topics.header("not-utf8", new byte[] {(byte) 0xc3, 0x28})},
            {text("x-b3.trace id", "a=b,c:d\n"), text("quote\"back\\slash", "\0")},
            {},
            many,
        };
        try (var writer = new Topics.Writer(topic)) {
            for (int n = 0; n < lists.length; n++) writer.send(0, EPOCH + n, null, Topics.bytes("record " + n), lists[n]);
        }
    }

    private static Header text(String name, String value) {
        return Topics.header(name, Topics.bytes(value));
    }

    private static void binaryKeys(String topic) throws Exception {
        var random = new Random(1);
        var keys = new ArrayList<byte[]>();
        for (int n = 0; n < 256; n++) keys.add(new byte[] {(byte) n});
        for (String key : List.of("a:b", "a\tb", "a\r\nb", "a\0b", "\"a\",\\", "00ff")) keys.add(Topics.bytes(key));
        for (int length : new int[] {63, 64, 8191, 8192}) keys.add(noise(random, length)); // where varints grow
        try (var writer = new Topics.Writer(topic)) {
            for (int n = 0; n < keys.size(); n++) writer.send(n % 3, EPOCH + n, keys.get(n), noise(random, 16));
        }
    }

    private static void timestamps(String topic) throws Exception {
        long now = System.currentTimeMillis();
        long[][][] batchesByPartition = {
            {{0, 0, 0}},
            {{EPOCH + 500, EPOCH + 900, EPOCH + 100, EPOCH + 700}, {EPOCH + 300, EPOCH, EPOCH + 300}, {EPOCH + 1000}},
            {{0, now}, {now, 0}},
            {{-1, -1}, {EPOCH, -1, EPOCH + 1}, {-1, EPOCH + 2}},
        };
        try (var writer = new Topics.Writer(topic)) {
            int n = 0;
            for (int partition = 0; partition < batchesByPartition.length; partition++) {
                for (long[] batch : batchesByPartition[partition]) {
                    for (long timestamp : batch) writer.send(partition, timestamp, null, Topics.bytes("record " + n++));
                    writer.endBatch();
                }
            }
        }
    }

    private static Case codec(String codec) {
        return new Case("codec-" + codec, "1,500 records with compression.type=" + codec + "; some batches unpack to 90 KB",
                2, topic -> {
                    try (var writer = new Topics.Writer(topic, "compression.type=" + codec, "batch.size=262144")) {
                        batch(writer, 0, codec, 0, 1);
                        batch(writer, 0, codec, 1, 1100); // more than one snappy or lz4 block
                        for (int n = 1100; n < 1500; n += 100) batch(writer, n / 100 % 2, codec, n, n + 100);
                    }
                });
    }

    private static void mixedCodecs(String topic) throws Exception {
        for (int n = 0; n < 10; n++) write(topic, 0, 20 * n, 20 * n + 20, "compression.type=" + CODECS.get(n % 5));
    }

    /** A value starts with "aborted" exactly when a read_committed consumer must not see it. */
    private static void transactions(String topic) throws Exception {
        try (var a = new Topics.Writer(topic, "transactional.id=" + topic + "-a");
                var b = new Topics.Writer(topic, "transactional.id=" + topic + "-b", "compression.type=lz4");
                var plain = new Topics.Writer(topic, "enable.idempotence=false")) {
            batch(a, 0, "committed", 0, 5);
            a.commit();
            batch(a, 0, "aborted", 5, 10);
            batch(b, 0, "committed", 10, 15);
            batch(plain, 0, "plain", 15, 20);
            batch(a, 0, "aborted", 20, 25);
            batch(a, 1, "aborted", 25, 30);
            batch(b, 1, "committed", 30, 35);
            b.commit();
            a.abort();
            batch(b, 0, "aborted", 35, 40);
            batch(a, 0, "committed", 40, 45); // the same producer, straight after its abort
            batch(b, 1, "aborted", 45, 50);
            batch(b, 2, "aborted", 50, 55);
            b.abort();
            a.commit();
        }
    }

    private static void compacted(String topic) throws Exception {
        try (var plain = new Topics.Writer(topic); var zstd = new Topics.Writer(topic, "compression.type=zstd")) {
            for (int n = 0; n < 60; n += 10) batch(n / 10 % 2 == 0 ? plain : zstd, 0, "first", n, n + 10);
            // Of those six batches: gaps, gaps, no tail, nothing left, no head, untouched.
            int[] replaced = {2, 5, 6, 13, 17, 27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39, 40, 41};
            for (int n : replaced) {
                byte[] value = n % 4 == 1 ? null : Topics.bytes("second " + n);
                plain.send(0, EPOCH + 1000 + n, Topics.bytes("key-" + n), value);
            }
            plain.endBatch();
            // Only closed segments are cleaned, and a timestamp more than segment.ms later closes one.
            plain.send(0, EPOCH + 2 * HOUR, Topics.bytes("last"), Topics.bytes("in the active segment"));
        }
        awaitCleaner(topic, 61);
    }

    private static void logAppendTime(String topic) throws Exception {
        for (int n = 0; n < 5; n++) {
            write(topic, 0, 10 * n, 10 * n + 10, "compression.type=" + CODECS.get(n));
            Thread.sleep(20);
        }
    }

    private static void largeRecord(String topic) throws Exception {
        try (var writer = new Topics.Writer(topic)) {
            batch(writer, 0, "small", 0, 1);
            writer.send(0, EPOCH + 10, Topics.bytes("large"), noise(new Random(2), 7_000_000));
            writer.endBatch();
            batch(writer, 0, "small", 2, 3);
        }
    }

    private static void trimmed(String topic) throws Exception {
        for (int partition = 0; partition < 2; partition++) {
            try (var writer = new Topics.Writer(topic, "compression.type=" + (partition == 0 ? "none" : "zstd"))) {
                for (int n = 0; n < 30; n += 10) batch(writer, partition, "record", n, n + 10);
            }
            Topics.trim(topic, partition, 15);
        }
    }

    private static void manyPartitions(String topic) throws Exception {
        try (var writer = new Topics.Writer(topic)) {
            for (int p = 0; p < 200; p++) send(writer, p, "record", 10 * p, 10 * p + p % 7);
        }
    }

    /** Each partition has records at offsets 0-9, 22-31 and 33-42; the rest are markers and an aborted batch. */
    private static void groups(String topic) throws Exception {
        try (var writer = new Topics.Writer(topic, "transactional.id=" + topic)) {
            for (int round = 0; round < 4; round++) {
                int first = 11 * round; // so that a record's number is its offset
                for (int p = 0; p < 3; p++) send(writer, p, round == 1 ? "aborted" : "committed", first, first + 10);
                if (round == 1) writer.abort();
                else writer.commit();
            }
        }
        // With the gaps closed up, these are offsets 15, 10 and 30.
        Topics.admin().alterConsumerGroupOffsets("awkward-readers", Map.of(
                new TopicPartition(topic, 0), new OffsetAndMetadata(27, "inside a batch"),
                new TopicPartition(topic, 1), new OffsetAndMetadata(15, "inside a gap"),
                new TopicPartition(topic, 2), new OffsetAndMetadata(44, "at the end"))).all().get();
    }
}
