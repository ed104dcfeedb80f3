//! `ktape count`.

mod faults;
mod recovery;
mod refusals;
mod results;
mod streams;

use std::collections::BTreeMap;

use crate::support::*;

/// One word count, with topics of its own.
struct App<'a> {
    kafka: &'a Kafka,
    id: String,
    input: String,
    output: String,
    /// How often each word of [`Self::say`] has been written.
    said: BTreeMap<String, i64>,
    random: fastrand::Rng,
}

impl<'a> App<'a> {
    fn new(kafka: &'a Kafka, inputs: usize, outputs: usize) -> Self {
        let (input, output) = (kafka.topic("sentences", inputs, &[]), kafka.topic("word-count", outputs, &[]));
        Self { kafka, id: unique("app"), input, output, said: BTreeMap::new(), random: fastrand::Rng::with_seed(7) }
    }

    fn line(&self, flags: &str) -> String {
        format!("count --application-id {} --input {} --output {} {flags}", self.id, self.input, self.output)
    }

    fn count(&self, flags: &str) -> Ktape {
        self.kafka.ktape(self.line(flags))
    }

    /// `count top` or `count reset`.
    fn action(&self, line: &str) -> Ktape {
        self.kafka.ktape(format!("count {line} --application-id {}", self.id))
    }

    fn write(&self, sentences: &[&str]) {
        self.kafka.produce(&self.input, &sentences.iter().map(|text| Record::new(*text)).collect::<Vec<_>>());
    }

    /// Writes seeded sentences of five words, over all the partitions.
    fn say(&mut self, count: usize) {
        let sentence = |_| {
            let words: Vec<_> =
                (0..5).map(|_| format!("w{}", self.random.u8(..40).min(self.random.u8(..40)))).collect();
            words.iter().for_each(|word| *self.said.entry(word.clone()).or_default() += 1);
            Record::new(words.join(" ")).keyed(self.random.u32(..).to_string()).in_partition(Record::BY_KEY)
        };
        let records: Vec<_> = (0..count).map(sentence).collect();
        self.kafka.produce(&self.input, &records);
    }

    /// The committed output, by partition and then offset.
    fn counts(&self) -> Vec<(String, i64)> {
        let count = |record: &Record| i64::from_be_bytes(record.value.clone().unwrap().try_into().unwrap());
        self.kafka.dump(&self.output).iter().map(|record| (record.key_text().to_owned(), count(record))).collect()
    }

    #[track_caller]
    fn assert_counts(&self, expected: &[(&str, i64)]) {
        assert_eq!(self.counts(), expected.iter().map(|(word, n)| ((*word).to_owned(), *n)).collect::<Vec<_>>());
    }

    /// Waits for all that was said, and asserts that each word reads exactly 1, 2, … n.
    #[track_caller]
    fn assert_exact(&self) {
        let words = self.said.values().sum::<i64>() as usize;
        let counts = wait_for("every word's count", || Some(self.counts()).filter(|counts| counts.len() >= words));
        let mut seen = BTreeMap::<String, i64>::new();
        for (word, count) in counts {
            let before = seen.insert(word.clone(), count).unwrap_or(0);
            assert_eq!(count, before + 1, "{word}");
        }
        assert_eq!(seen, self.said);
    }

    /// Waits until the group's members have so many partitions each.
    fn wait_for_shares(&self, shares: &[&str]) {
        wait_until("the group to settle", || self.kafka.judge(format!("members {}", self.id)) == shares);
    }
}
