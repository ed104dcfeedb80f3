//! What we know of a cluster: its brokers, and who leads each partition.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use kafka_protocol::ResponseError;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse};
use uuid::Uuid;

use super::Settings;
use super::api::{Api, api, check, text};
use super::connection::Connection;
use super::link::Link;
use crate::batch::TopicPartition;
use crate::retry::{Retry, is_retriable};
use crate::{At, Error, ErrorKind, Result};

api!(MetadataRequest, 4..=12);

/// Long enough to ride out a hiccup, short enough that a wrong address is reported at once.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(3);
const WARN_AFTER: Duration = Duration::from_secs(3);
const WARN_EVERY: Duration = Duration::from_secs(20);

/// A topic, as the cluster last described it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topic {
    /// Its name.
    pub name: Arc<str>,
    /// What tells it from an earlier topic of that name. Brokers before 2.8 have none.
    pub id: Option<Uuid>,
    /// Whether it is one of Kafka's own.
    pub internal: bool,
    /// The address of each partition's leader.
    leaders: Vec<Option<Arc<str>>>,
}

impl Topic {
    /// How many partitions it has.
    pub fn partition_count(&self) -> i32 {
        self.leaders.len() as i32
    }

    /// Its partitions, in order.
    pub fn partitions(&self) -> impl Iterator<Item = TopicPartition> + '_ {
        (0..self.partition_count()).map(|index| TopicPartition::new(Arc::clone(&self.name), index))
    }
}

/// A handle to one cluster. Clones share connections and knowledge.
#[derive(Clone, Debug)]
pub struct Cluster {
    settings: Arc<Settings>,
    state: Arc<Mutex<State>>,
}

#[derive(Debug, Default)]
struct State {
    id: Option<String>,
    /// Whom to ask when any broker will do, best first. One that fails goes to the back.
    contacts: Vec<Arc<str>>,
    broker_count: usize,
    controller: Option<Arc<str>>,
    topics: HashMap<Arc<str>, Topic>,
    links: HashMap<Arc<str>, Link>,
    warned_at: Option<Instant>,
}

impl Cluster {
    /// Makes first contact, through whichever bootstrap server answers first.
    pub async fn connect(settings: Settings) -> Result<Self> {
        if settings.bootstrap_servers.is_empty() {
            return Err(Error::usage("no broker is named").hint("give --bootstrap-servers"));
        }
        let cluster = Self { settings: Arc::new(settings), state: Arc::default() };
        let mut retry = Retry::default();
        loop {
            let asked_at = Instant::now();
            let Err(error) = cluster.first_contact().await else { return Ok(cluster) };
            let slow = asked_at.elapsed() > FIRST_CONTACT_TIMEOUT;
            match retry.after(error.clone(), Instant::now(), FIRST_CONTACT_TIMEOUT) {
                Ok(wait) if !slow => tokio::time::sleep(wait).await,
                _ if error.kind() == ErrorKind::Network => {
                    if !slow && let Some(error) = Connection::missing_login(cluster.settings()).await {
                        return Err(error);
                    }
                    return Err(error
                        .at("cannot reach Kafka")
                        .hint("check --bootstrap-servers, and that a broker runs there"));
                }
                _ => return Err(error),
            }
        }
    }

    async fn first_contact(&self) -> Result<()> {
        let attempts = self.settings.bootstrap_servers.iter().map(|address| {
            let address: Arc<str> = address.as_str().into();
            let answer = self.link(&address).send(metadata_request(Some(&[])));
            answer.map(|answer| answer.map(|response| (address, response)))
        });
        let (address, response) = first_success(attempts.collect()).await?;
        let others = self.settings.bootstrap_servers.iter().filter(|other| **other != *address);
        self.state().contacts =
            std::iter::once(Arc::clone(&address)).chain(others.map(|other| other.as_str().into())).collect();
        self.state().learn(response).map(drop)
    }

    /// The settings that it was reached with.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The cluster's id, if it has one.
    pub fn id(&self) -> Option<String> {
        self.state().id.clone()
    }

    /// Describes a topic that must exist.
    pub async fn topic(&self, name: &str) -> Result<Topic> {
        let found = self.find_topics(&[name.into()]).await?.pop();
        found.ok_or_else(|| Error::failed(format_args!("there is no topic {name}")))
    }

    /// Describes those of the topics that exist. It never creates one.
    pub async fn find_topics(&self, names: &[Arc<str>]) -> Result<Vec<Topic>> {
        self.retrying(|| self.refresh(Some(names))).await
    }

    /// Describes every topic that we may see.
    pub async fn all_topics(&self) -> Result<Vec<Topic>> {
        self.retrying(|| self.refresh(None)).await
    }

    /// Asks once for the present state of these topics, or of all. They come sorted by name.
    pub(super) async fn refresh(&self, names: Option<&[Arc<str>]>) -> Result<Vec<Topic>> {
        let response = self.ask_any(metadata_request(names)).await?;
        self.state().learn(response)
    }

    /// The topic as last described, with no request.
    pub(super) fn known_topic_id(&self, name: &str) -> Option<Option<Uuid>> {
        self.state().topics.get(name).map(|topic| topic.id)
    }

    /// The address of the partition's leader as last described, with no request.
    pub(super) fn leader(&self, partition: &TopicPartition) -> Result<Arc<str>> {
        let state = self.state();
        let leaders = state.topics.get(&partition.topic).map(|topic| topic.leaders.as_slice()).unwrap_or_default();
        match usize::try_from(partition.index).ok().and_then(|index| leaders.get(index)) {
            Some(leader) => leader.clone().ok_or_else(|| ResponseError::LeaderNotAvailable.into()),
            None => Err(ResponseError::UnknownTopicOrPartition.into()),
        }
    }

    pub(crate) fn broker_count(&self) -> usize {
        self.state().broker_count.max(1)
    }

    /// Sends a request that any broker can answer, once.
    pub(crate) async fn ask_any<R: Api>(&self, request: R) -> Result<R::Response> {
        let contact = self.state().contacts.first().cloned().ok_or(ResponseError::BrokerNotAvailable)?;
        let answer = self.link(&contact).send(request).await;
        let contacts = &mut self.state().contacts;
        if answer.as_ref().is_err_and(is_retriable) && contacts.first() == Some(&contact) {
            contacts.rotate_left(1);
        }
        answer
    }

    /// Sends a request that changes the cluster, once.
    pub(crate) async fn ask_controller<R: Api>(&self, request: R) -> Result<R::Response> {
        self.refresh(Some(&[])).await?;
        let controller = self.state().controller.clone().ok_or(ResponseError::NotController)?;
        self.link(&controller).send(request).await
    }

    /// The shared line to a broker, for requests that are answered at once.
    pub(super) fn link(&self, address: &Arc<str>) -> Link {
        self.state().links.entry(Arc::clone(address)).or_insert_with(|| self.new_link(address)).clone()
    }

    /// A line of one's own: a broker serves one request at a time on each.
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
        let wait = retry.after(error.clone(), now, self.settings.retry_timeout)?;
        let warned_at = &mut self.state().warned_at;
        if retry.failing_for(now) >= WARN_AFTER && warned_at.is_none_or(|then| now - then >= WARN_EVERY) {
            *warned_at = Some(now);
            tracing::warn!("{error}; still trying");
        }
        Ok(wait)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn learn(&mut self, response: MetadataResponse) -> Result<Vec<Topic>> {
        let id = response.cluster_id.map(|id| id.to_string());
        if self.id.is_some() && id.is_some() && self.id != id {
            return Err(Error::failed("another cluster now answers at the brokers' addresses"));
        }
        self.id = id.or(self.id.take());
        let brokers = response.brokers.iter().map(|broker| (broker.node_id, address(&broker.host, broker.port)));
        let brokers: HashMap<_, _> = brokers.collect();
        self.broker_count = brokers.len();
        self.controller = brokers.get(&response.controller_id).or(brokers.values().next()).cloned();
        for broker in brokers.values() {
            if !self.contacts.contains(broker) {
                self.contacts.push(Arc::clone(broker));
            }
        }

        let mut found = Vec::new();
        for described in response.topics {
            let Some(name) = described.name.map(|name| Arc::<str>::from(name.as_str())) else { continue };
            if described.error_code == ResponseError::UnknownTopicOrPartition.code() {
                self.topics.remove(&name);
                continue;
            }
            check(described.error_code).at(format_args!("topic {name}"))?;
            let mut partitions = described.partitions;
            partitions.sort_by_key(|partition| partition.partition_index);
            let leaders = partitions.iter().map(|partition| brokers.get(&partition.leader_id).cloned()).collect();
            let id = Some(described.topic_id).filter(|id| !id.is_nil());
            let topic = Topic { name: Arc::clone(&name), id, internal: described.is_internal, leaders };
            self.topics.insert(name, topic.clone());
            found.push(topic);
        }
        found.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(found)
    }
}

/// If all fail, a broker's refusal says more than another's silence.
async fn first_success<T>(mut attempts: FuturesUnordered<impl Future<Output = Result<T>>>) -> Result<T> {
    let mut failure = Error::from(ResponseError::BrokerNotAvailable);
    while let Some(attempt) = attempts.next().await {
        match attempt {
            Ok(value) => return Ok(value),
            Err(error) if is_retriable(&failure) => failure = error,
            Err(_) => {}
        }
    }
    Err(failure)
}

pub(super) fn address(host: &str, port: i32) -> Arc<str> {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }.into()
}

fn metadata_request(names: Option<&[Arc<str>]>) -> MetadataRequest {
    let topic = |name: &Arc<str>| MetadataRequestTopic::default().with_name(Some(text(name).into()));
    MetadataRequest::default()
        .with_topics(names.map(|names| names.iter().map(topic).collect()))
        .with_allow_auto_topic_creation(false)
}
