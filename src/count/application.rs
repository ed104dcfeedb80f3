//! The names that follow from an application id.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::sync::Arc;

use crate::kafka::{Cluster, Group};
use crate::{Error, Parameter, Result, check_topic_name};

/// One word count, however many instances run it. Its id is also that of its consumer group.
#[derive(Clone, Debug)]
pub struct Application {
    pub(super) id: Arc<str>,
}

impl FromStr for Application {
    type Err = Error;

    fn from_str(id: &str) -> Result<Self> {
        let application = Self { id: id.into() };
        if id.is_empty() || check_topic_name(&application.repartition()).is_err() {
            return Err(Error::usage("an application id is 1 to 237 letters, digits, '.', '_' and '-'"));
        }
        Ok(application)
    }
}

impl Display for Application {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.id)
    }
}

impl Application {
    pub(super) fn repartition(&self) -> Arc<str> {
        format!("{self}-repartition").into()
    }

    pub(super) fn changelog(&self) -> Arc<str> {
        format!("{self}-changelog").into()
    }

    /// The error for state that cannot be trusted.
    pub(super) fn refusal(&self, problem: impl Display) -> Error {
        self.or_start_again(Error::failed(problem))
    }

    /// Adds the two ways to count from the beginning.
    pub(super) fn or_start_again(&self, error: Error) -> Error {
        error
            .hint_with("to count from the beginning, use another id", Parameter::ApplicationId)
            .hint_with("or delete these counts", Parameter::CountReset(self.to_string()))
    }

    pub(super) async fn is_running(&self, cluster: &Cluster) -> Result<bool> {
        Group::new(cluster, &self.id).has_members().await
    }

    pub(super) async fn require_stopped(&self, cluster: &Cluster) -> Result<()> {
        if self.is_running(cluster).await? {
            return Err(Error::failed(format_args!("an instance of {self} is running")).hint(
                "stop it first (a killed ktape stays in its group for 8 s, and a stopped Kafka Streams for 45 s)",
            ));
        }
        Ok(())
    }
}
