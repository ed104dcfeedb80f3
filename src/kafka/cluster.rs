//! A handle to a cluster: first contact, the connections to its brokers, and retries.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kafka_protocol::messages::MetadataResponse;
use tokio::time::Instant;
use uuid::Uuid;

use super::Settings;
use super::api::Api;
use super::connection::Connection;
use super::link::Link;
use super::metadata::{self, Metadata};
use crate::batch::TopicPartition;
use crate::retry::{Retry, is_retriable};
use crate::{Error, ErrorKind, Parameter, Result};

/// Long enough to ride out a hiccup, short enough that a wrong address is reported at once.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(3);
const WARN_AFTER: Duration = Duration::from_secs(3);
const WARN_EVERY: Duration = Duration::from_secs(20);

/// A handle to one cluster. Clones share connections and knowledge.
#[derive(Clone, Debug)]
pub struct Cluster {
    settings: Arc<Settings>,
    state: Arc<Mutex<ClusterState>>,
}

#[derive(Debug, Default)]
struct ClusterState {
    metadata: Metadata,
    /// Whom to ask when any broker will do, best first. One that fails goes to the back.
    contacts: Vec<Arc<str>>,
    links: BTreeMap<Arc<str>, Link>,
    warned_at: Option<Instant>,
}

impl Cluster {
    /// Makes first contact, through whichever bootstrap server answers first.
    pub async fn connect(settings: Settings) -> Result<Self> {
        if settings.bootstrap_servers.is_empty() {
            return Err(Error::usage("no broker is named").hint_with("name one", Parameter::BootstrapServers));
        }
        let cluster = Self { settings: Arc::new(settings), state: Arc::default() };
        let mut retry = Retry::default();
        loop {
            let asked_at = Instant::now();
            let Err(error) = cluster.first_contact().await else { return Ok(cluster) };
            let slow = asked_at.elapsed() > FIRST_CONTACT_TIMEOUT;
            match retry.after(error.clone(), Instant::now().into_std(), FIRST_CONTACT_TIMEOUT) {
                Ok(wait) if !slow => tokio::time::sleep(wait).await,
                _ if error.kind() == ErrorKind::Network => {
                    if !slow && let Some(error) = Connection::missing_login(cluster.settings()).await {
                        return Err(error);
                    }
                    return Err(error
                        .at("cannot reach Kafka")
                        .hint_with("check that a broker runs there, or name another", Parameter::BootstrapServers));
                }
                _ => return Err(error),
            }
        }
    }

    async fn first_contact(&self) -> Result<()> {
        let attempts = self.settings.bootstrap_servers.iter().map(|address| {
            let address: Arc<str> = address.as_str().into();
            let answer = self.link(&address).send(metadata::request(Some(&[])));
            answer.map(|answer| answer.map(|response| (address, response)))
        });
        let (address, response) = first_success(attempts.collect()).await?;
        let others = self.settings.bootstrap_servers.iter().filter(|other| **other != *address);
        self.state().contacts =
            std::iter::once(Arc::clone(&address)).chain(others.map(|other| other.as_str().into())).collect();
        self.state().learn_brokers(&response)
    }

    /// The settings that it was reached with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The cluster's id, if it has one.
    pub fn id(&self) -> Option<String> {
        self.state().metadata.cluster_id.clone()
    }

    /// Asks one broker, once, about these topics or about all. Of the answer, only the brokers are remembered.
    pub(super) async fn ask_metadata(&self, names: Option<&[Arc<str>]>) -> Result<MetadataResponse> {
        let response = self.ask_any(metadata::request(names)).await?;
        let learned = self.state().learn_brokers(&response);
        learned.inspect_err(|_| self.change_contact()).map(|()| response)
    }

    pub(super) fn with_metadata<T>(&self, action: impl FnOnce(&mut Metadata) -> T) -> T {
        action(&mut self.state().metadata)
    }

    /// The id of the topic as last described, if it exists. Like the next four, it makes no request.
    pub(super) fn known_topic_id(&self, name: &str) -> Option<Option<Uuid>> {
        self.state().metadata.topic(name).map(|topic| topic.id)
    }

    pub(super) fn leader(&self, partition: &TopicPartition) -> Result<Arc<str>> {
        self.state().metadata.leader(partition)
    }

    pub(super) fn leader_epoch(&self, partition: &TopicPartition) -> i32 {
        self.state().metadata.leader_epoch(partition)
    }

    pub(super) fn brokers(&self) -> Vec<Arc<str>> {
        self.state().metadata.brokers.values().cloned().collect()
    }

    pub(crate) fn broker_count(&self) -> usize {
        self.state().metadata.brokers.len().max(1)
    }

    /// From now on, asks another broker when any will do.
    pub(super) fn change_contact(&self) {
        self.state().contacts.rotate_left(1);
    }

    /// Sends a request that any broker can answer, once.
    pub(crate) async fn ask_any<R: Api>(&self, request: R) -> Result<R::Response> {
        let contact = self.state().contacts.first().cloned().ok_or_else(no_broker)?;
        let answer = self.link(&contact).send(request).await;
        let contacts = &mut self.state().contacts;
        if answer.as_ref().is_err_and(is_retriable) && contacts.first() == Some(&contact) {
            contacts.rotate_left(1);
        }
        answer
    }

    /// Sends a request that changes the cluster, once.
    pub(crate) async fn ask_controller<R: Api>(&self, request: R) -> Result<R::Response> {
        self.ask_metadata(Some(&[])).await?;
        let controller = self.state().metadata.controller.clone().ok_or_else(no_broker)?;
        self.link(&controller).send(request).await
    }

    /// The shared connection to a broker, for requests that are answered at once.
    pub(super) fn link(&self, address: &Arc<str>) -> Link {
        self.state().links.entry(Arc::clone(address)).or_insert_with(|| self.new_link(address)).clone()
    }

    /// A connection of one's own: a broker serves one request at a time on each.
    pub(super) fn new_link(&self, address: &Arc<str>) -> Link {
        Link::new(Arc::clone(address), Arc::clone(&self.settings))
    }

    /// Repeats an attempt under the retry policy.
    pub(crate) async fn retrying<T, F: Future<Output = Result<T>>>(&self, mut attempt: impl FnMut() -> F) -> Result<T> {
        let mut retry = Retry::default();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => tokio::time::sleep(self.wait_after(error, &mut retry)?).await,
            }
        }
    }

    /// Applies the retry policy, and lets the user know of trouble that lasts.
    pub(crate) fn wait_after(&self, error: Error, retry: &mut Retry) -> Result<Duration> {
        let now = Instant::now();
        let wait = retry.after(error.clone(), now.into_std(), self.settings.retry_timeout)?;
        let warned_at = &mut self.state().warned_at;
        if retry.failing_for(now.into_std()) >= WARN_AFTER && warned_at.is_none_or(|then| now - then >= WARN_EVERY) {
            *warned_at = Some(now);
            tracing::warn!("{error}; still trying");
        }
        Ok(wait)
    }

    /// The error, as one that was retried for as long as `retry` allows.
    pub(super) fn gave_up(&self, error: Error, retry: &Retry) -> Error {
        retry.give_up(error, self.settings.retry_timeout)
    }

    fn state(&self) -> MutexGuard<'_, ClusterState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClusterState {
    fn learn_brokers(&mut self, response: &MetadataResponse) -> Result<()> {
        self.metadata.learn_brokers(response)?;
        for broker in self.metadata.brokers.values() {
            if !self.contacts.contains(broker) {
                self.contacts.push(Arc::clone(broker));
            }
        }
        Ok(())
    }
}

/// If all fail, a broker's refusal says more than another's silence.
async fn first_success<T>(mut attempts: FuturesUnordered<impl Future<Output = Result<T>>>) -> Result<T> {
    let mut failure = no_broker();
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(value) => return Ok(value),
            Err(error) if is_retriable(&failure) => failure = error,
            Err(_) => {}
        }
    }
    Err(failure)
}

fn no_broker() -> Error {
    Error::new(ErrorKind::NotYet, "no broker is available")
}
