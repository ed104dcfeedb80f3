//! Sources and sinks over topics and cassettes, and what lies between them: windows, pacing and counters.

mod assignments;
mod cassette_sink;
mod counters;
mod job;
mod pacer;
mod refusal;
mod schedule;
mod selection;
mod sink;
mod source;
mod target;
mod timeline;
mod topic_sink;
mod topics;
mod window;

pub(crate) use assignments::assignments;
pub use counters::{Counters, Lateness};
pub use job::{Ending, Job, Outcome};
pub use pacer::{Control, Pace};
pub(crate) use pacer::{Pacer, Verdict};
pub(crate) use schedule::Schedule;
pub use selection::Selection;
pub(crate) use sink::Sink;
pub use sink::{Destination, Timestamps};
pub use source::Location;
pub(crate) use source::Source;
pub use target::{Creation, Target};
pub(crate) use timeline::Timeline;
pub(crate) use topic_sink::{Route, TopicSink};
pub use topics::{Pattern, Renaming, TopicFilter, TopicMap};
pub use window::{Position, Window, parse_duration};
