//! Gathers records into batches, by partition.

use super::{BatchBuilder, Record};

/// Partitions are told apart by a slot, which is any small number that the caller chooses. Each batch keeps the tag
/// that came with its first record.
#[derive(Debug, Default)]
pub(crate) struct Batcher<Tag = ()> {
    /// By slot.
    open: Vec<(BatchBuilder, Tag)>,
    /// The slots whose open batch has records, so that idle partitions cost nothing.
    in_use: Vec<usize>,
    full: Vec<(usize, BatchBuilder, Tag)>,
    bytes: usize,
}

impl<Tag: Default> Batcher<Tag> {
    /// Adds a record, in a new batch if the open one might outgrow `limit_bytes`. A larger record stays alone.
    #[inline]
    pub fn push(&mut self, slot: usize, record: &Record<'_>, limit_bytes: usize, tag: Tag) {
        if slot >= self.open.len() {
            self.open.resize_with(slot + 1, Default::default);
        }
        let (builder, own_tag) = &mut self.open[slot];
        if builder.is_empty() {
            self.in_use.push(slot);
            *own_tag = tag;
        } else if !builder.has_room(record, limit_bytes) {
            self.full.push((slot, std::mem::take(builder), std::mem::replace(own_tag, tag)));
        }
        let before = builder.size();
        builder.push(record);
        self.bytes += builder.size() - before;
    }

    /// The size of the records that it holds.
    #[inline]
    pub fn size(&self) -> usize {
        self.bytes
    }

    /// Takes out the batch that [`Self::push`] would close, for a caller that sends it before it adds the record.
    #[inline]
    pub fn take_if_full(
        &mut self,
        slot: usize,
        record: &Record<'_>,
        limit_bytes: usize,
    ) -> Option<(BatchBuilder, Tag)> {
        let open =
            self.open.get_mut(slot).filter(|(open, _)| !open.is_empty() && !open.has_room(record, limit_bytes))?;
        self.bytes -= open.0.size() - super::HEADER_BYTES;
        Some(std::mem::take(open))
    }

    /// Takes out all batches. Each slot's come in order.
    pub fn take_all(&mut self) -> Vec<(usize, BatchBuilder, Tag)> {
        for slot in self.in_use.drain(..) {
            let (builder, tag) = std::mem::take(&mut self.open[slot]);
            self.full.extend((!builder.is_empty()).then_some((slot, builder, tag)));
        }
        self.bytes = 0;
        std::mem::take(&mut self.full)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::testing::{numbered, records_of};
    use crate::batch::{Codec, OwnedRecord};

    #[test]
    fn each_slot_keeps_its_order_its_limit_and_its_first_tag() {
        let (mut batcher, mut buffer) = (Batcher::default(), Vec::new());
        let large = OwnedRecord { value: Some(vec![0; 500]), ..numbered(0) };
        for number in 0..10 {
            let record = if number == 7 { large.clone() } else { numbered(number) };
            batcher.push(3 * (number as usize % 2), &record.as_record(&mut buffer), 160, number);
        }
        let shape = |batches: Vec<(usize, BatchBuilder, i64)>| {
            let count = |mut builder: BatchBuilder| records_of(&builder.finish(Codec::None).unwrap()).len();
            Vec::from_iter(batches.into_iter().map(|(slot, builder, tag)| (slot, tag, count(builder))))
        };
        let large = large.as_record(&mut buffer);
        assert_eq!(batcher.take_if_full(0, &large, 160).map(|(_, tag)| tag), Some(6));
        assert!(batcher.take_if_full(0, &large, 160).is_none() && batcher.size() > 500);
        assert_eq!(shape(batcher.take_all()), [(0, 0, 3), (3, 1, 3), (3, 7, 1), (3, 9, 1)]);
        assert_eq!((batcher.size(), batcher.take_all().len()), (0, 0));
    }
}
