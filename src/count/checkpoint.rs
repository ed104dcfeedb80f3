//! The metadata that is committed with each offset, which ties a position to the counts that go with it.

use serde::{Deserialize, Serialize};

use super::word_list::newer_format;
use super::{Application, Split};
use crate::kafka::Committed;
use crate::{Error, Parameter, Result};

const VERSION: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Checkpoint {
    /// The version of the format.
    pub ktape: u8,
    pub split: Split,
    /// How many partitions the internal topics have.
    pub partitions: i32,
    /// In the repartition topic, the sum of that partition's counts. In the input, 0.
    pub total: i64,
    /// How many numbered lists of words the task has sent or counted.
    #[serde(default)]
    pub lists: i64,
    /// Stands for the ids of the input and the internal topics, so it changes when they are restored.
    #[serde(default)]
    pub topics: u64,
}

impl Checkpoint {
    pub fn new(split: Split, partitions: i32, topics: u64) -> Self {
        Self { ktape: VERSION, split, partitions, total: 0, lists: 0, topics }
    }

    /// Nothing if another program committed the offset.
    pub fn read(committed: &Committed) -> Result<Option<Self>> {
        let fields: serde_json::Value = serde_json::from_str(&committed.metadata).unwrap_or_default();
        match fields["ktape"].as_u64().and_then(|version| u8::try_from(version).ok()) {
            Some(version) if version > VERSION => Err(newer_format("group's position", version)),
            _ => Ok(serde_json::from_value(fields).ok()),
        }
    }

    pub fn write(self) -> Result<String> {
        serde_json::to_string(&self).map_err(Error::failed)
    }

    /// The checkpoint of a position, which must have been committed under the same rules as this one.
    pub fn matching(self, application: &Application, position: Option<&Committed>) -> Result<Self> {
        let Some(committed) = position else {
            let problem = "there are counts, but no offset to continue from: the topic was re-created, the counts are \
                of another input, or an older ktape made them and its offsets have expired";
            return Err(application.refusal(problem));
        };
        let moved = "the group's offset was moved by another program, so it no longer matches the counts";
        let found = Self::read(committed)?.ok_or_else(|| application.refusal(moved))?;
        if found.split != self.split {
            let problem = format!("the counts so far were made with the split rule \"{}\"", found.split);
            return Err(application.or_start_again(
                Error::failed(problem).hint_with("continue", Parameter::Split(found.split.to_string())),
            ));
        }
        if found.partitions != self.partitions {
            let (then, now) = (found.partitions, self.partitions);
            let problem = format!("the internal topics were made with {then} partitions, and now have {now}");
            return Err(application.refusal(problem));
        }
        Ok(found)
    }

    /// Refuses a changelog whose counts have another sum.
    pub fn check_total(self, application: &Application, kept: i64) -> Result<()> {
        if kept == self.total {
            return Ok(());
        }
        let problem =
            format!("{} words were counted up to the committed offset, but the changelog has {kept}", self.total);
        Err(application.refusal(problem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_stays_as_documented() {
        let read = |metadata: &str| Checkpoint::read(&Committed { offset: 0, metadata: metadata.to_owned() });
        let checkpoint = Checkpoint { total: 7, lists: 2, ..Checkpoint::new(Split::Space, 3, 9) };
        let text = r#"{"ktape":1,"split":"space","partitions":3,"total":7,"lists":2,"topics":9}"#;
        let first_release = r#"{"ktape":1,"split":"space","partitions":3,"total":7}"#;
        assert_eq!(read(first_release).unwrap(), Some(Checkpoint { lists: 0, topics: 0, ..checkpoint }));
        assert_eq!((checkpoint.write().unwrap().as_str(), read(text).unwrap()), (text, Some(checkpoint)));
        assert_eq!((read("").unwrap(), read("AgAAAZQ=").unwrap()), (None, None));
        assert!(read(r#"{"ktape":2}"#).unwrap_err().to_string().contains("format 2"));
    }
}
