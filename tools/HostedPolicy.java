import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Limits on new topics like those of a hosted Kafka, for a broker's create.topic.policy.class.name. */
public class HostedPolicy implements CreateTopicPolicy {
    @Override
    public void validate(RequestMetadata topic) {
        if (topic.numPartitions() < 2 || topic.numPartitions() > 4) {
            throw new PolicyViolationException("A topic must have 2 to 4 partitions.");
        }
        limit(topic, "max.message.bytes", 8L << 20);
        limit(topic, "retention.ms", 30 * 86_400_000L);
        if (topic.configs().containsKey("flush.ms")) {
            throw new PolicyViolationException("Config property 'flush.ms' may not be set.");
        }
    }

    private static void limit(RequestMetadata topic, String name, long most) {
        long value = Long.parseLong(topic.configs().getOrDefault(name, "0"));
        if (value < 0 || value > most) {
            throw new PolicyViolationException("Config property '" + name + "' exceeds the limit of " + most + ".");
        }
    }

    @Override
    public void configure(Map<String, ?> settings) {}

    @Override
    public void close() {}
}
