//! Creates topics, and reads and changes their settings.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use kafka_protocol::messages::{CreateTopicsRequest, DescribeConfigsRequest, IncrementalAlterConfigsRequest};
use kafka_protocol::protocol::StrBytes;

use super::api::{api, check_explained, text};
use super::{Cluster, Topic};
use crate::{At, Error, Result, TopicConfig};

api!(CreateTopicsRequest, 2..=7);
api!(DescribeConfigsRequest, 1..=4);
api!(IncrementalAlterConfigsRequest, 0..=1);

const SET: i8 = 0;
const DELETE: i8 = 1;
const TOPIC_RESOURCE: i8 = 2;
const SET_ON_THE_TOPIC: i8 = 1;
/// A controller refuses a request that would write more than 10,000 of its own records.
const TOPICS_PER_CREATION: usize = 20;

/// A topic to create.
#[derive(Clone, Debug)]
pub struct NewTopic {
    /// Its name.
    pub name: Arc<str>,
    /// Without a count, the broker's default.
    pub partitions: Option<i32>,
    /// Without a factor, the broker's default.
    pub replication_factor: Option<i16>,
    /// Settings of its own.
    pub config: BTreeMap<String, String>,
}

impl Cluster {
    /// The settings of each topic, in the order asked.
    pub async fn topic_configs(&self, names: &[Arc<str>]) -> Result<Vec<TopicConfig>> {
        let resources = names.iter().map(|name| {
            DescribeConfigsResource::default()
                .with_resource_type(TOPIC_RESOURCE)
                .with_resource_name(text(name))
                .with_configuration_keys(None)
        });
        let request = DescribeConfigsRequest::default().with_resources(resources.collect());
        let mut configs = self
            .retrying(|| async {
                let mut configs = HashMap::new();
                let response = unless_withheld(self.ask_any(request.clone()).await)?;
                for result in response.into_iter().flat_map(|response| response.results) {
                    let name = result.resource_name.to_string();
                    let outcome = check_explained(result.error_code, result.error_message.as_ref());
                    unless_withheld(outcome.at(format_args!("the settings of {name}")))?;
                    let entries =
                        result.configs.into_iter().map(|entry| (entry.name, entry.value, entry.config_source));
                    configs.insert(name, config_of(entries));
                }
                Ok(configs)
            })
            .await?;
        Ok(names.iter().map(|name| configs.remove(&**name).unwrap_or_default()).collect())
    }

    /// Asks whether the topics could be created, and gives the partition count and settings that each would have.
    pub async fn validate_creation(&self, topics: &[NewTopic]) -> Result<Vec<(Option<i32>, TopicConfig)>> {
        self.request_creation(topics, true).await
    }

    /// Creates those of the topics that do not exist, and waits until all can be described.
    pub async fn create_topics(&self, topics: &[NewTopic]) -> Result<Vec<Topic>> {
        self.request_creation(topics, false).await?;
        let names: Vec<_> = topics.iter().map(|topic| Arc::clone(&topic.name)).collect();
        self.retrying(|| async {
            let found = self.refresh(Some(&names)).await?;
            let unseen = Error::from(ResponseError::UnknownTopicOrPartition).at("waiting for the new topics");
            if found.len() < names.len() { Err(unseen) } else { Ok(found) }
        })
        .await
    }

    /// Sets each named setting of a topic, or with no value gives it back to the broker's default.
    pub(crate) async fn alter_topic(&self, name: &str, changes: &BTreeMap<String, Option<String>>) -> Result<()> {
        let changes = changes.iter().map(|(setting, value)| {
            AlterableConfig::default()
                .with_name(text(setting))
                .with_config_operation(if value.is_some() { SET } else { DELETE })
                .with_value(value.as_deref().map(text))
        });
        let topic = AlterConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(text(name))
            .with_configs(changes.collect());
        let request = IncrementalAlterConfigsRequest::default().with_resources(vec![topic]);
        let attempt = || async {
            let results = self.ask_any(request.clone()).await?.responses;
            results.iter().try_for_each(|result| check_explained(result.error_code, result.error_message.as_ref()))
        };
        self.retrying(attempt).await.at(format_args!("cannot change the settings of {name}"))
    }

    async fn request_creation(&self, topics: &[NewTopic], rehearsal: bool) -> Result<Vec<(Option<i32>, TopicConfig)>> {
        let mut outcomes = HashMap::new();
        for some in topics.chunks(TOPICS_PER_CREATION) {
            let request = CreateTopicsRequest::default()
                .with_topics(some.iter().map(creatable).collect())
                .with_timeout_ms(self.settings().request_timeout_ms())
                .with_validate_only(rehearsal);
            let attempt = || async {
                let results = self.ask_controller(request.clone()).await?.topics;
                // A topic may exist because an earlier attempt's answer was lost.
                for result in
                    results.iter().filter(|result| result.error_code != ResponseError::TopicAlreadyExists.code())
                {
                    check_explained(result.error_code, result.error_message.as_ref())
                        .at(format_args!("cannot create the topic {}", result.name.as_str()))?;
                }
                Ok(results)
            };
            for result in self.retrying(attempt).await? {
                let entries =
                    result.configs.into_iter().flatten().map(|entry| (entry.name, entry.value, entry.config_source));
                let partitions = Some(result.num_partitions).filter(|count| *count > 0);
                outcomes.insert(result.name.to_string(), (partitions, config_of(entries)));
            }
        }
        Ok(topics.iter().map(|topic| outcomes.remove(&*topic.name).unwrap_or_default()).collect())
    }
}

fn config_of(entries: impl Iterator<Item = (StrBytes, Option<StrBytes>, i8)>) -> TopicConfig {
    let mut config = TopicConfig::default();
    for (name, value, source) in entries {
        let Some(value) = value else { continue };
        if source == SET_ON_THE_TOPIC {
            config.overridden.insert(name.to_string());
        }
        config.values.insert(name.to_string(), value.to_string());
    }
    config
}

fn creatable(topic: &NewTopic) -> CreatableTopic {
    let config = topic.config.iter();
    let config =
        config.map(|(name, value)| CreatableTopicConfig::default().with_name(text(name)).with_value(Some(text(value))));
    CreatableTopic::default()
        .with_name(text(&topic.name).into())
        .with_num_partitions(topic.partitions.unwrap_or(-1))
        .with_replication_factor(topic.replication_factor.unwrap_or(-1))
        .with_configs(config.collect())
}

/// Turns "cannot" and "may not" into no answer.
fn unless_withheld<T>(outcome: Result<T>) -> Result<Option<T>> {
    use ResponseError::{ClusterAuthorizationFailed, TopicAuthorizationFailed, UnsupportedVersion};
    let withheld = [UnsupportedVersion, TopicAuthorizationFailed, ClusterAuthorizationFailed];
    match outcome {
        Err(error) if withheld.iter().any(|reason| error.is(*reason)) => Ok(None),
        outcome => outcome.map(Some),
    }
}
