import java.io.Writer;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.ExecutionException;
import org.apache.kafka.clients.admin.*;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.Node;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.TopicPartitionInfo;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.GroupIdNotFoundException;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** The verbs that look at or change topics and groups. Each change has taken effect when its verb returns. */
final class TopicsAdmin {
    static void run(String verb, Topics.Arguments args) throws Exception {
        switch (verb) {
            case "list" -> new TreeSet<>(Topics.admin().listTopics().names().get()).forEach(Topics.out()::println);
            case "partitions" -> printPartitions(args.last("TOPIC"));
            case "settings" -> settings(args.last("TOPIC")).forEach((key, value) -> Topics.out().println(key + "=" + value));
            case "configure" -> configure(args.next("TOPIC"), Topics.pairs(args.rest()));
            case "grow" -> grow(args.next("TOPIC"), args.nextNumber("PARTITIONS"));
            case "trim" -> Topics.trim(args.next("TOPIC"), args.nextNumber("PARTITION"), args.nextNumber("OFFSET"));
            case "lead" -> lead(args.next("TOPIC"), args.nextNumber("BROKER"));
            case "committed" -> printCommitted(args.last("GROUP"));
            case "commit" -> Topics.admin().alterConsumerGroupOffsets(args.next("GROUP"), Map.of(
                    new TopicPartition(args.next("TOPIC"), args.nextNumber("PARTITION")),
                    new OffsetAndMetadata(args.nextNumber("OFFSET")))).all().get();
            case "members" -> printMembers(args.last("GROUP"));
            case "join" -> join(args.next("GROUP"), args.last("TOPIC"));
            default -> throw new IllegalArgumentException("unknown verb " + verb + "; see --help");
        }
    }

    private static List<TopicPartitionInfo> partitions(String topic) throws Exception {
        return Topics.admin().describeTopics(List.of(topic)).allTopicNames().get().get(topic).partitions();
    }

    private static ListOffsetsResult offsets(String topic, int partitions, OffsetSpec which) {
        var wanted = new HashMap<TopicPartition, OffsetSpec>();
        for (int p = 0; p < partitions; p++) wanted.put(new TopicPartition(topic, p), which);
        return Topics.admin().listOffsets(wanted);
    }

    private static void printPartitions(String topic) throws Exception {
        var partitions = partitions(topic);
        var starts = offsets(topic, partitions.size(), OffsetSpec.earliest()).all().get();
        var ends = offsets(topic, partitions.size(), OffsetSpec.latest()).all().get();
        for (var info : partitions) {
            var partition = new TopicPartition(topic, info.partition());
            Topics.out().printf("%d %d %d %d %d%n", info.partition(), starts.get(partition).offset(),
                    ends.get(partition).offset(), leader(info), info.isr().size());
        }
    }

    private static int leader(TopicPartitionInfo partition) {
        return partition.leader() == null ? -1 : partition.leader().id();
    }

    private static Map<String, String> settings(String topic) throws Exception {
        var resource = new ConfigResource(ConfigResource.Type.TOPIC, topic);
        var settings = new TreeMap<String, String>();
        var described = Topics.admin().describeConfigs(List.of(resource)).all().get().get(resource);
        described.entries().forEach(entry -> settings.put(entry.name(), entry.value()));
        return settings;
    }

    private static void configure(String topic, Map<String, String> wanted) throws Exception {
        var changes = new ArrayList<AlterConfigOp>();
        wanted.forEach((key, value) -> changes.add(new AlterConfigOp(new ConfigEntry(key, value), AlterConfigOp.OpType.SET)));
        Topics.admin().incrementalAlterConfigs(Map.of(new ConfigResource(ConfigResource.Type.TOPIC, topic), changes)).all().get();
        Topics.await("the new settings", () -> settings(topic).entrySet().containsAll(wanted.entrySet()));
    }

    private static void grow(String topic, int partitions) throws Exception {
        Topics.admin().createPartitions(Map.of(topic, NewPartitions.increaseTo(partitions))).all().get();
        Topics.awaitLeaders(topic, partitions);
    }

    /** Puts the broker first among each partition's replicas, and holds elections until it leads them all. */
    private static void lead(String topic, int broker) throws Exception {
        var orders = new HashMap<TopicPartition, Optional<NewPartitionReassignment>>();
        for (var info : partitions(topic)) {
            var replicas = info.replicas().stream().map(Node::id).sorted(Comparator.comparing(id -> id != broker)).toList();
            orders.put(new TopicPartition(topic, info.partition()), Optional.of(new NewPartitionReassignment(replicas)));
        }
        Topics.admin().alterPartitionReassignments(orders).all().get();
        Topics.await("broker " + broker + " to lead " + topic, () -> {
            Topics.admin().electLeaders(ElectionType.PREFERRED, orders.keySet()).partitions().get();
            return partitions(topic).stream().allMatch(info -> leader(info) == broker);
        });
    }

    private static void printCommitted(String group) throws Exception {
        Topics.admin().listConsumerGroupOffsets(group).partitionsToOffsetAndMetadata().get().forEach((partition, at) -> {
            if (at != null) Topics.out().printf("%s %d %d %s%n", partition.topic(), partition.partition(), at.offset(), at.metadata());
        });
    }

    private static void printMembers(String group) throws Exception {
        try {
            for (var member : Topics.admin().describeConsumerGroups(List.of(group)).all().get().get(group).members()) {
                Topics.out().println(member.assignment().topicPartitions().size());
            }
        } catch (ExecutionException failure) {
            if (!(failure.getCause() instanceof GroupIdNotFoundException)) throw failure;
        }
    }

    private static void join(String group, String topic) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", Topics.bootstrap(), "group.id", group,
                "enable.auto.commit", false, "enable.metrics.push", false, "fetch.max.wait.ms", 50);
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(topic));
            Topics.await("an assignment", () -> {
                consumer.poll(Duration.ofMillis(20));
                return !consumer.assignment().isEmpty();
            });
            Topics.out().println("joined");
            Topics.out().flush();
            Topics.in().transferTo(Writer.nullWriter()); // heartbeats go on in the background
        }
    }
}
