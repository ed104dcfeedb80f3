import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Random;
import org.apache.kafka.common.header.Header;

/** Traffic: a test's own records, bulk events for benchmarks, and a known shape in time for pacing. */
final class TopicsTraffic {
    private static final HexFormat HEX = HexFormat.of();
    private static final int DEFAULT_TOPIC_LIMIT = 1_048_588;
    private static final List<String> CODECS = List.of("none", "gzip", "snappy", "lz4", "zstd");
    private static final String[] TYPES = {"cart.updated", "order.placed", "order.paid", "order.shipped", "order.returned"};
    private static final String[] COUNTRIES = {"US", "GB", "DE", "FR", "BR", "IN", "JP", "CA", "AU", "SE"};
    private static final String[] DEVICES = {"android", "ios", "desktop", "tablet"};
    private static final String[] WORDS = ("black white red green navy olive small medium large slim classic light winter "
            + "summer cotton wool linen leather denim canvas shirt jacket boots scarf dress belt socks coat bag hat "
            + "gloves sandals").split(" ");

    static void load(Topics.Arguments args) throws Exception {
        var json = new ObjectMapper();
        try (var writer = new Topics.Writer(args.next("TOPIC"), args.rest())) {
            for (String line; (line = Topics.in().readLine()) != null; ) {
                if (line.startsWith("{")) {
                    send(writer, json.readTree(line));
                    continue;
                }
                switch (line) {
                    case "flush" -> writer.endBatch();
                    case "commit" -> writer.commit();
                    case "abort" -> writer.abort();
                    default -> throw new IllegalArgumentException("unexpected line " + line);
                }
                Topics.out().println(line);
                Topics.out().flush();
            }
        }
    }

    private static void send(Topics.Writer writer, JsonNode record) {
        var headers = new ArrayList<Header>();
        for (var header : record.path("headers")) headers.add(Topics.header(header.get(0).asText(), unhex(header.get(1))));
        Integer partition = record.hasNonNull("partition") ? record.get("partition").asInt() : null;
        writer.send(partition, record.get("timestamp").asLong(), unhex(record.get("key")), unhex(record.get("value")),
                headers.toArray(Header[]::new));
    }

    private static byte[] unhex(JsonNode text) {
        return text == null || text.isNull() ? null : HEX.parseHex(text.asText());
    }

    static void fill(Topics.Arguments args) throws Exception {
        int partitions = args.number("--partitions", null, 1), records = args.number("--records", null, 0);
        int batchBytes = args.number("--batch-bytes", "131072", 0), valueBytes = args.number("--value-bytes", "1024", 64);
        String codec = args.option("--codec", null), topic = args.last("TOPIC");
        if (!CODECS.contains(codec)) throw new IllegalArgumentException("--codec takes one of " + CODECS);
        long roomForBatch = 2L * Math.max(batchBytes, valueBytes);
        if (roomForBatch > DEFAULT_TOPIC_LIMIT) Topics.create(topic, partitions, "max.message.bytes=" + roomForBatch);
        else Topics.create(topic, partitions);

        var random = new Random(3);
        long start = System.currentTimeMillis() - records, logicalBytes = 0;
        try (var writer = new Topics.Writer(topic, "compression.type=" + codec, "batch.size=" + batchBytes, "linger.ms=5000",
                "buffer.memory=" + ((32 << 20) + partitions * roomForBatch))) {
            for (int n = 0; n < records; n++) {
                int user = random.nextInt(100_000);
                byte[] key = Topics.bytes("user-" + user), value = Topics.bytes(event(random, n, user, valueBytes));
                var type = Topics.header("content-type", Topics.bytes("application/json"));
                var trace = Topics.header("trace-id", Topics.bytes(HEX.toHexDigits(random.nextLong())));
                writer.send(null, start + n, key, value, type, trace);
                logicalBytes += key.length + value.length
                        + type.key().length() + type.value().length + trace.key().length() + trace.value().length;
            }
        }
        Topics.out().println("records=" + records + " logical_bytes=" + logicalBytes); // keys, values and headers
    }

    /** A shop's event as JSON of exactly `size` bytes: as many fields and items as fit, then a note. */
    private static String event(Random random, int sequence, int user, int size) {
        var json = new StringBuilder(size).append("{\"seq\":").append(sequence).append(",\"user\":").append(user);
        int limit = size - ",\"items\":[],\"note\":\"\"}".length();
        String[] fields = {
            ",\"type\":\"" + pick(random, TYPES) + '"',
            ",\"id\":\"" + HEX.toHexDigits(random.nextLong()) + HEX.toHexDigits(random.nextLong()) + '"',
            ",\"country\":\"" + pick(random, COUNTRIES) + "\",\"device\":\"" + pick(random, DEVICES) + '"',
            ",\"basket\":\"" + HEX.toHexDigits(random.nextLong()) + "\",\"latency_ms\":" + random.nextInt(900),
        };
        for (String field : fields) if (json.length() + field.length() <= limit) json.append(field);
        json.append(",\"items\":[");
        limit = size - "],\"note\":\"\"}".length();
        for (String separator = ""; ; separator = ",") {
            String item = separator + "{\"sku\":\"SKU-" + (100_000 + random.nextInt(900_000)) + "\",\"name\":\""
                    + pick(random, WORDS) + ' ' + pick(random, WORDS) + ' ' + pick(random, WORDS)
                    + "\",\"quantity\":" + (1 + random.nextInt(4)) + ",\"price_cents\":" + (199 + random.nextInt(20_000))
                    + ",\"in_stock\":" + (random.nextInt(10) > 0) + '}';
            if (json.length() + item.length() > limit) break;
            json.append(item);
        }
        json.append("],\"note\":\"");
        while (json.length() < size - 2) json.append(pick(random, WORDS)).append(' ');
        json.setLength(size - 2);
        return json.append("\"}").toString();
    }

    private static String pick(Random random, String[] choices) {
        return choices[random.nextInt(choices.length)];
    }

    /** A stretch of traffic: its share of the whole in sixtieths, and records a second at its start and its end. */
    private record Phase(int sixtieths, double startRate, double endRate) {}

    private static final List<Phase> SHAPE = List.of(
            new Phase(15, 20, 20), new Phase(20, 20, 700), new Phase(5, 2500, 2500), new Phase(15, 0, 0), new Phase(5, 20, 20));
    private static final int LINGER_MS = 100;

    static void shape(Topics.Arguments args) throws Exception {
        long duration = 1000L * args.number("--seconds", "60", 1);
        String topic = args.last("TOPIC");
        Topics.create(topic, 3, "retention.ms=-1");
        var random = new Random(4);
        long start = System.currentTimeMillis() - duration, time = start, batchEnd = start + LINGER_MS, last = start;
        int sequence = 0;
        double due = 1; // records owed so far; the first is at the very start
        try (var writer = new Topics.Writer(topic, "batch.size=16384")) {
            for (Phase phase : SHAPE) {
                long length = duration * phase.sixtieths() / 60;
                for (long ms = 0; ms < length; ms++, time++) {
                    due += (phase.startRate() + (phase.endRate() - phase.startRate()) * ms / length) / 1000;
                    for (; due >= 1; due--, sequence++) {
                        if (time >= batchEnd) { // once one batch has lingered, a producer sends all it has for that broker
                            writer.endBatch();
                            batchEnd = time + LINGER_MS;
                        }
                        writer.send(null, time, Topics.bytes("user-" + random.nextInt(1000)),
                                Topics.bytes("{\"seq\":" + sequence + ",\"timestamp\":" + time + "}"));
                        last = time;
                    }
                }
            }
        }
        Topics.out().println("records=" + sequence + " first_timestamp=" + start + " last_timestamp=" + last);
    }
}
