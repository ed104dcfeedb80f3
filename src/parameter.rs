//! The options that a hint may point to. The library knows no flag names: `cli/flags.rs` spells these.

/// An option of one of the library's jobs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Parameter {
    /// Every consumer group.
    AllGroups,
    /// Permission to write to the topic that was recorded.
    AllowSource,
    /// The word count's application id.
    ApplicationId,
    /// The brokers to start from.
    BootstrapServers,
    /// Creating a missing topic.
    CreateTopic,
    /// How raw samples are encoded.
    Encoding,
    /// The topics to leave out.
    Exclude,
    /// The format of the input or the output.
    Format(&'static str),
    /// The start of the window.
    From,
    /// A consumer group to restore.
    Group,
    /// The secret keys of an encrypted cassette.
    Identity,
    /// The topics to choose.
    Include,
    /// The longest silence in playback.
    MaxGap,
    /// The partitions to choose.
    Partition,
    /// Finishing an earlier restore.
    Resume,
    /// Skipping what cannot be read.
    SkipDamaged,
    /// A setting of a new topic, as `KEY=VALUE`.
    TopicConfig(String),
    /// New names for topics.
    TopicMap,
    /// The end of the window.
    Until,
}
