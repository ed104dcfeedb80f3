//! One partition's batches, and the rules that keep them in order and unrepeated. No I/O.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use tokio::sync::OwnedSemaphorePermit;

use super::Identity;
use crate::batch::{Batch, Stamp, merge_front};
use crate::retry::is_retriable;
use crate::{Error, Result};

/// A broker recognises a repeat of only its producer's last five batches.
const WINDOW: usize = 5;
/// A broker forgets an idle producer, and then takes any sequence from it.
const TRUST_LASTS: Duration = Duration::from_secs(60);

/// Stands for one batch as it was handed in, and holds its share of the budget.
#[derive(Debug)]
pub(super) struct Ticket {
    pub records: u32,
    pub bytes: usize,
    pub due: Option<Instant>,
    pub _permit: Option<Arc<OwnedSemaphorePermit>>,
}

#[derive(Debug, PartialEq)]
enum State {
    Unsent,
    /// `first` is whether all before it were acknowledged when it went.
    Sent {
        first: bool,
    },
    Stored {
        offset: Option<i64>,
    },
}

/// A batch that has its sequence number, and so can never change again.
#[derive(Debug)]
struct Flight {
    sequence: i32,
    batch: Batch,
    tickets: Vec<Ticket>,
    state: State,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    waiting: VecDeque<(Batch, Ticket)>,
    window: VecDeque<Flight>,
    next_sequence: i32,
    /// Until a batch is stored the broker checks no sequence, so a later batch could overtake a failed one.
    last_stored_at: Option<Instant>,
    /// Nothing more is sent until all in flight have come back and the leader is looked up again.
    setback: Option<Error>,
    pub max_batch_bytes: usize,
}

impl Queue {
    pub fn push(&mut self, batch: Batch, ticket: Ticket) {
        self.waiting.push_back((batch, ticket));
    }

    /// The size of the batch that could go now, before any merging.
    pub fn ready_bytes(&self, now: Instant) -> Option<usize> {
        if self.setback.is_some() {
            return None;
        }
        let trusted = self.last_stored_at.is_some_and(|then| now.saturating_duration_since(then) < TRUST_LASTS);
        let window = if trusted { WINDOW } else { 1 };
        match self.window.iter().position(|flight| flight.state == State::Unsent) {
            Some(place) => (place < window).then(|| self.window[place].batch.size()),
            None => self.waiting.front().filter(|_| self.window.len() < window).map(|(batch, _)| batch.size()),
        }
    }

    /// Takes the batch that [`Self::ready_bytes`] spoke of, with its sequence number.
    pub fn take(&mut self, identity: &Identity, timestamp_ms: Option<i64>) -> Result<Option<(i32, Batch)>> {
        if !self.window.iter().any(|flight| flight.state == State::Unsent) {
            self.number_next(identity, timestamp_ms)?;
        }
        let unsent = self.window.iter_mut().enumerate().find(|(_, flight)| flight.state == State::Unsent);
        Ok(unsent.map(|(place, flight)| {
            flight.state = State::Sent { first: place == 0 };
            (flight.sequence, flight.batch.clone())
        }))
    }

    fn number_next(&mut self, identity: &Identity, timestamp_ms: Option<i64>) -> Result<()> {
        let merged = merge_front(self.waiting.iter().map(|(batch, _)| batch), self.max_batch_bytes)?;
        let Some((batch, count)) = merged.or_else(|| self.waiting.front().map(|(batch, _)| (batch.clone(), 1))) else {
            return Ok(());
        };
        let sequence = self.next_sequence;
        self.next_sequence = sequence.wrapping_add_unsigned(batch.record_count()) & i32::MAX;
        let batch = batch.stamped(Stamp {
            producer_id: identity.producer_id,
            producer_epoch: identity.epoch,
            sequence,
            transactional: identity.transactional_id.is_some(),
            timestamp_ms,
        });
        let tickets = self.waiting.drain(..count).map(|(_, ticket)| ticket).collect();
        self.window.push_back(Flight { sequence, batch, tickets, state: State::Unsent });
        Ok(())
    }

    /// Takes the broker's answer for one batch: its offset, or an error. Fails if there is no way on.
    pub fn answer(&mut self, sequence: i32, answer: Result<i64>, now: Instant) -> Result<()> {
        let Some(flight) = self.window.iter_mut().find(|flight| flight.sequence == sequence) else { return Ok(()) };
        let behind_another = flight.state == State::Sent { first: false };
        flight.state = match answer {
            Ok(offset) => State::Stored { offset: (offset >= 0).then_some(offset) },
            Err(error) if error.is(ResponseError::DuplicateSequenceNumber) => State::Stored { offset: None },
            Err(error) if error.is(ResponseError::OutOfOrderSequenceNumber) => {
                if !behind_another {
                    return Err(error.hint("the broker has lost records that it had acknowledged"));
                }
                self.setback.get_or_insert_with(|| ResponseError::NetworkException.into());
                State::Unsent
            }
            Err(error) if is_retriable(&error) => {
                self.setback = Some(error);
                State::Unsent
            }
            Err(error) => return Err(error),
        };
        if matches!(flight.state, State::Stored { .. }) {
            self.last_stored_at = Some(now);
        }
        Ok(())
    }

    /// The oldest batch's offset and tickets, if it is stored.
    pub fn pop_stored(&mut self) -> Option<(Option<i64>, Vec<Ticket>)> {
        let State::Stored { offset } = self.window.front()?.state else { return None };
        self.window.pop_front().map(|flight| (offset, flight.tickets))
    }

    /// The failure to recover from, once nothing is in flight.
    pub fn take_setback(&mut self) -> Option<Error> {
        let settled = !self.window.iter().any(|flight| matches!(flight.state, State::Sent { .. }));
        self.setback.take_if(|_| settled)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::Codec;
    use crate::batch::testing::numbered_batch;

    const IDENTITY: Identity = Identity { producer_id: 1, epoch: 0, transactional_id: None };

    /// Batches of two records, with no room to merge them.
    fn queue_of(batches: usize) -> Queue {
        let mut queue = Queue::default();
        for _ in 0..batches {
            queue.push(numbered_batch(0..2, Codec::None), Ticket { records: 2, bytes: 0, due: None, _permit: None });
        }
        queue
    }

    fn send_all(queue: &mut Queue, now: Instant) -> Vec<i32> {
        std::iter::from_fn(|| queue.ready_bytes(now).map(|_| queue.take(&IDENTITY, None).unwrap().unwrap().0)).collect()
    }

    fn store(queue: &mut Queue, sequence: i32, now: Instant) -> usize {
        queue.answer(sequence, Ok(sequence.into()), now).unwrap();
        std::iter::from_fn(|| queue.pop_stored()).count()
    }

    #[test]
    fn one_batch_flies_until_the_first_is_stored_and_then_five() {
        let (mut queue, now) = (queue_of(9), Instant::now());
        assert_eq!(send_all(&mut queue, now), [0]);
        store(&mut queue, 0, now);
        assert_eq!(send_all(&mut queue, now), [2, 4, 6, 8, 10]);
        assert_eq!(store(&mut queue, 4, now), 0);
        assert_eq!(send_all(&mut queue, now), [0; 0], "a sixth would push the oldest out of the broker's memory");
        assert_eq!(store(&mut queue, 2, now), 2);
        assert_eq!(send_all(&mut queue, now + TRUST_LASTS), [0; 0]);
        assert_eq!(send_all(&mut queue, now), [12, 14]);
    }

    #[test]
    fn after_a_failure_the_same_sequences_go_again_in_order() {
        let (mut queue, now) = (queue_of(4), Instant::now());
        send_all(&mut queue, now);
        store(&mut queue, 0, now);
        assert_eq!(send_all(&mut queue, now), [2, 4, 6]);
        queue.answer(4, Err(ResponseError::OutOfOrderSequenceNumber.into()), now).unwrap();
        queue.answer(2, Err(ResponseError::NotLeaderOrFollower.into()), now).unwrap();
        assert!(queue.take_setback().is_none() && send_all(&mut queue, now).is_empty());
        queue.answer(6, Err(ResponseError::OutOfOrderSequenceNumber.into()), now).unwrap();
        assert!(queue.take_setback().unwrap().is(ResponseError::NotLeaderOrFollower));
        assert_eq!(send_all(&mut queue, now), [2, 4, 6]);
        assert!(queue.answer(2, Err(ResponseError::OutOfOrderSequenceNumber.into()), now).is_err());
    }

    #[test]
    fn small_batches_go_as_one() {
        let mut queue = Queue { max_batch_bytes: 1 << 20, ..queue_of(50) };
        assert_eq!(queue.take(&IDENTITY, None).unwrap().unwrap().1.record_count(), 100);
    }
}
