//! kcr's cassettes: a manifest, and a file of JSON lines for each partition.
//!
//! One pass over the files gives an index of blocks, after which they read like packs of our own.

mod blocks;
mod line;
mod listing;
mod scan;

use std::sync::Arc;

use self::blocks::Lines;
pub(crate) use self::line::write_line;
use self::line::{Flaw, LineParser, Values};
use self::listing::{Listing, PartitionFile, manifest_key};
pub(crate) use self::listing::{partition_key, save_manifest};
use self::scan::{Findings, PartitionLines};
use crate::batch::{Loss, LossCause, TopicPartition};
use crate::cassette::{
    Cassette, Entry, File, Foreign, RecordedPartition, RecordedTopic, Store, TopicDescription, Traffic, is_native,
};
use crate::topic::check_partition_count;
use crate::{At, Error, Result};

/// A remark names no more files or partitions than this.
const NAMES_SHOWN: usize = 5;

/// Gathers the findings of one file after another into a cassette.
struct Assembly<'a> {
    store: &'a Store,
    topic: Arc<str>,
    values: Values,
    partitions: Vec<RecordedPartition>,
    traffic: Traffic,
    renumbered_files: Vec<String>,
}

/// The cassette in a store, if it is kcr's. Its one topic is left out unless `wanted` accepts it.
pub(crate) async fn open(store: &Store, wanted: impl Fn(&str) -> bool) -> Result<Option<Cassette>> {
    if is_native(store).await? {
        return Ok(None);
    }
    let Some(listing) = Listing::of(store).await? else { return Ok(None) };
    let values = listing.values.unwrap_or(Values::Hex);
    let findings = scan::scan(store, &listing.files, values).await?;
    check_readable(store, &listing, &findings)?;

    let (topic, traffic) = (listing.topic.as_str().into(), Traffic::default());
    let mut assembly = Assembly { store, topic, values, partitions: Vec::new(), traffic, renumbered_files: Vec::new() };
    let mut strays = listing.strays.clone();
    for (file, findings) in listing.files.iter().zip(findings) {
        if listing.is_own(file) || !findings.partitions.is_empty() {
            assembly.add(file, findings);
        } else {
            strays.push(file.entry.key.clone());
        }
    }
    check_partition_count(assembly.partitions.len()).at(store)?;
    let renumbered = remark("offsets do not rise, so records are counted from 0 in", &assembly.renumbered_files);
    let topic = assembly.into_topic(listing.partitions);
    let assumption = "no manifest names the version; every value is hex, so the cassette is read as kcr 2.0's";
    let remarks = [
        listing.values.is_none().then(|| assumption.to_owned()),
        remark("skipped, as they are not named <topic>-<partition> or hold no records:", &strays),
        remark("there is no file for partition", &topic.description.left_out),
        renumbered,
    ];
    let topics = wanted(&listing.topic).then_some(topic).into_iter().collect();
    let remarks = remarks.into_iter().flatten().collect();
    Ok(Some(Cassette::foreign(store, topics, remarks)))
}

/// Refuses a cassette whose values could be either version's, or in which no line is a record.
fn check_readable(store: &Store, listing: &Listing, findings: &[Findings]) -> Result<()> {
    let files = || listing.files.iter().zip(findings).filter(|(file, _)| listing.is_own(file));
    let place = |file: &PartitionFile, number| format!("{}, line {number}", store.show(&file.entry.key));
    let not_hex = files().find_map(|(file, findings)| Some(place(file, findings.not_hex?)));
    if let (None, Some(place)) = (listing.values, not_hex) {
        let manifest = store.show(&manifest_key(&listing.topic));
        return Err(Error::failed("the value is not hex, and no manifest says which version of kcr wrote it")
            .at(place)
            .hint(format_args!("write version:0.1 in {manifest} if the values are text, or version:2.0 if hex")));
    }
    let first_bad =
        files().find_map(|(file, findings)| Some((file, findings.bad_lines.iter().find(|bad| !bad.is_cut_off)?)));
    match first_bad.filter(|_| findings.iter().all(|findings| findings.partitions.is_empty())) {
        Some((file, bad)) => {
            Err(Error::failed(&bad.flaw).at(place(file, bad.number)).hint("no line there is a record of kcr's"))
        }
        None => Ok(()),
    }
}

impl Assembly<'_> {
    /// kcr sends a line to the partition that it names, and plays files side by side. So a file gives a part of each
    /// partition that its lines name, and an edited cassette may have one partition several times.
    fn add(&mut self, file: &PartitionFile, mut findings: Findings) {
        self.traffic.merge(&findings.traffic);
        findings.partitions.entry(file.partition).or_default();
        if findings.partitions.values().any(|lines| lines.is_disordered) {
            self.renumbered_files.push(file.entry.key.clone());
        }
        for (partition, mut lines) in std::mem::take(&mut findings.partitions) {
            if lines.is_disordered {
                lines.renumber();
            }
            let losses = if partition == file.partition { self.losses(file, &findings, &lines) } else { Vec::new() };
            let mut recorded = self.partition(file, partition, lines);
            recorded.losses = losses;
            self.partitions.push(recorded);
        }
    }

    fn partition(&self, file: &PartitionFile, index: i32, lines: PartitionLines) -> RecordedPartition {
        let PartitionLines { blocks, offsets, is_disordered, .. } = lines;
        let ends = blocks.iter().map(|block| (block.position, block.until)).collect();
        let decoder = Box::new(Lines { values: self.values, partition: index, renumbered: is_disordered, ends });
        let (file, mut from) =
            (File::Foreign(Arc::new(Foreign { key: file.entry.key.clone(), decoder })), offsets.start);
        let entries = blocks.into_iter().map(|block| {
            let offsets = std::mem::replace(&mut from, block.until)..block.until;
            Entry::block(offsets, file.clone(), block.position, block.length, block.checksum, block.stats)
        });
        let partition = TopicPartition::new(Arc::clone(&self.topic), index);
        RecordedPartition::foreign(self.store, partition, entries.collect(), offsets)
    }

    fn losses(&self, file: &PartitionFile, findings: &Findings, own: &PartitionLines) -> Vec<Loss> {
        let name = self.store.show(&file.entry.key);
        let loss = |offset, cause, detail| Loss { detail: Some(detail), ..Loss::new(offset..offset, cause) };
        let named = findings.bad_lines.iter().map(|bad| {
            let offset = if own.is_disordered { bad.records_before as i64 } else { bad.next_offset };
            let (offset, place) = (offset.max(own.offsets.start), format!("{name}, line {}", bad.number));
            match bad.is_cut_off {
                true => loss(offset, LossCause::CutOff, place),
                false => loss(offset, LossCause::BadLine, format!("{place}: {}", bad.flaw)),
            }
        });
        let mut losses: Vec<_> = named.collect();
        if let (Some(last), count @ 1..) = (losses.last(), findings.unnamed_bad_lines) {
            let further = loss(last.from, LossCause::BadLine, format!("{name}, {count} further lines"));
            losses.push(Loss { until: own.offsets.end.saturating_add(1), ..further });
        }
        losses
    }

    fn into_topic(mut self, promised_partitions: i32) -> RecordedTopic {
        let is_blank = |own: &RecordedPartition| own.stats().records == 0 && own.losses.is_empty();
        self.partitions.sort_by_key(|own| (own.partition().index, is_blank(own)));
        self.partitions.dedup_by(|later, earlier| later.partition() == earlier.partition() && is_blank(later));
        let indexes: Vec<_> = self.partitions.iter().map(|own| own.partition().index).collect();
        let partitions = indexes.last().map_or(1, |last| last + 1).max(promised_partitions);
        let left_out = (0..partitions).filter(|index| indexes.binary_search(index).is_err()).collect();
        let name = self.topic.to_string();
        RecordedTopic {
            description: TopicDescription { name, partitions, left_out, ..TopicDescription::default() },
            partitions: self.partitions.into_iter().map(Arc::new).collect(),
            traffic: self.traffic,
            ..RecordedTopic::default()
        }
    }
}

/// The words and some of the names, if there are any.
fn remark(words: &str, names: &[impl ToString]) -> Option<String> {
    let shown: Vec<_> = names.iter().take(NAMES_SHOWN).map(ToString::to_string).collect();
    let more =
        if names.len() > NAMES_SHOWN { format!(" and {} more", names.len() - NAMES_SHOWN) } else { String::new() };
    (!names.is_empty()).then(|| format!("{words} {}{more}", shown.join(", ")))
}
