//! The names that follow from an application id.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::sync::Arc;

use crate::kafka::{Cluster, Group};
use crate::{Error, Result, check_topic_name};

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

    /// What is left to do when the state cannot be trusted.
    pub(super) fn way_out(&self) -> String {
        format!(
            "use another --application-id, or count from the beginning after `ktape count reset --application-id {self}`"
        )
    }

    pub(super) fn refusal(&self, problem: impl Display) -> Error {
        Error::failed(problem).hint(self.way_out())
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
