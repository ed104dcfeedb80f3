//! A cassette in object storage: whole objects, each of which is durable once it is acknowledged.

use std::error::Error as Cause;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{HttpError, HttpErrorKind};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode, PutPayload, RetryConfig, RetryError};
use tokio::sync::Semaphore;

use super::Entry;
use crate::retry::Retry;
use crate::{Error, ErrorKind, Result};

/// Bounds the open connections.
const REQUESTS_AT_ONCE: usize = 32;
/// A wrong address is reported at once, and an outage is waited out.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(3);
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Debug)]
pub(super) struct Bucket {
    /// With no `/` at its end.
    pub url: String,
    client: Arc<dyn ObjectStore>,
    root: Path,
    /// The prefix of the environment's variables that describe the account.
    variables: &'static str,
    turns: Semaphore,
    has_answered: AtomicBool,
}

impl Bucket {
    /// Makes no request.
    pub fn new(scheme: &str, place: &str) -> Result<Self> {
        let (scheme, place) = (scheme.to_ascii_lowercase(), place.trim_end_matches('/'));
        let (name, root) = place.split_once('/').unwrap_or((place, ""));
        // It is not shown, as it may hold a key.
        if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte)) {
            return Err(Error::usage("the cassette's URL does not name a bucket")
                .hint("write s3://bucket/folder, and give the keys in the environment"));
        }
        let once = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let (client, variables) = match scheme.as_str() {
            "s3" => (AmazonS3Builder::from_env().with_bucket_name(name).with_retry(once).build().map(erased), "AWS_"),
            "gs" => (
                GoogleCloudStorageBuilder::from_env().with_bucket_name(name).with_retry(once).build().map(erased),
                "GOOGLE_",
            ),
            "az" => (
                MicrosoftAzureBuilder::from_env().with_container_name(name).with_retry(once).build().map(erased),
                "AZURE_",
            ),
            _ => {
                return Err(Error::usage(format_args!("a cassette cannot be kept at {scheme}://"))
                    .hint("give a folder, or an s3://, gs:// or az:// URL"));
            }
        };
        let url = format!("{scheme}://{place}");
        let unusable = |cause| Error::failed(cause).at(&url).hint(format_args!("check the {variables} variables"));
        let (client, root) = (client.map_err(unusable)?, Path::parse(root).map_err(Error::usage)?);
        Ok(Self::with_client(url, client, root, variables))
    }

    pub fn with_client(url: String, client: Arc<dyn ObjectStore>, root: Path, variables: &'static str) -> Self {
        Self { url, client, root, variables, turns: Semaphore::new(REQUESTS_AT_ONCE), has_answered: false.into() }
    }

    pub async fn scan<T: Clone>(&self, folder: &str, depth: usize, start: T, visit: fn(&mut T, Entry)) -> Result<T> {
        let prefix = self.path(folder)?;
        let deepest = prefix.parts().count() + depth;
        let attempt = || async {
            let (mut objects, mut state) = (self.client.list(Some(&prefix)), start.clone());
            while let Some(object) = objects.try_next().await? {
                if let Some(key) = self.key(&object.location).filter(|_| object.location.parts().count() <= deepest) {
                    visit(&mut state, Entry { key, length: object.size });
                }
            }
            Ok(state)
        };
        self.retrying(attempt).await
    }

    /// Stores list keys in order, so this takes one request however many there are.
    pub async fn first_key(&self, folder: &str, accept: fn(&str) -> bool) -> Result<Option<String>> {
        let prefix = self.path(folder)?;
        let first = || async {
            let keys = self.client.list(Some(&prefix)).map_ok(|object| self.key(&object.location).unwrap_or_default());
            keys.try_filter(|key| std::future::ready(accept(key))).next().await.transpose()
        };
        self.retrying(first).await
    }

    /// A whole object, or as little as shows that it is past the limit.
    pub async fn read(&self, key: &str, limit_bytes: usize) -> Result<Option<Bytes>> {
        let path = self.path(key)?;
        let get = || async {
            let Some(object) = unless_missing(self.client.get(&path).await)? else { return Ok(None) };
            let (mut pieces, mut bytes) = (object.into_stream(), Vec::new());
            while let Some(piece) = pieces.try_next().await?.filter(|_| bytes.len() <= limit_bytes) {
                bytes.extend_from_slice(&piece);
            }
            Ok(Some(bytes.into()))
        };
        self.retrying(get).await
    }

    pub async fn read_range(&self, key: &str, range: Range<u64>) -> Result<Option<Bytes>> {
        let path = self.path(key)?;
        self.retrying(|| async { unless_missing(self.client.get_range(&path, range.clone()).await) }).await
    }

    pub async fn put(&self, key: &str, payload: PutPayload) -> Result<()> {
        let path = self.path(key)?;
        self.retrying(|| self.client.put(&path, payload.clone())).await.map(drop)
    }

    pub async fn put_new(&self, key: &str, payload: PutPayload) -> Result<bool> {
        let path = self.path(key)?;
        let attempt = || async {
            match self.client.put_opts(&path, payload.clone(), PutMode::Create.into()).await {
                Err(object_store::Error::AlreadyExists { .. }) => Ok(false),
                outcome => outcome.map(|_| true),
            }
        };
        self.retrying(attempt).await
    }

    pub async fn remove(&self, key: &str) -> Result<()> {
        let path = self.path(key)?;
        self.retrying(|| async { unless_missing(self.client.delete(&path).await) }).await.map(drop)
    }

    fn path(&self, key: &str) -> Result<Path> {
        Path::parse(format!("{}/{key}", self.root)).map_err(Error::failed)
    }

    fn key(&self, path: &Path) -> Option<String> {
        Some(path.prefix_match(&self.root)?.collect::<Path>().into())
    }

    /// Every request of ours may be repeated: an object is only ever written with one content, or replaced whole.
    async fn retrying<T, F: Future<Output = object_store::Result<T>>>(&self, attempt: impl Fn() -> F) -> Result<T> {
        let _turn = self.turns.acquire().await.map_err(Error::failed)?;
        let mut retry = Retry::default();
        loop {
            let error = match attempt().await {
                Ok(value) => {
                    self.has_answered.store(true, Ordering::Relaxed);
                    return Ok(value);
                }
                Err(error) => self.explain(&error),
            };
            let patience = if self.has_answered.load(Ordering::Relaxed) { TIMEOUT } else { FIRST_CONTACT_TIMEOUT };
            tokio::time::sleep(retry.after(error, tokio::time::Instant::now().into_std(), patience)?).await;
        }
    }

    /// An answer's body may repeat the request's credentials, so only its code is passed on.
    fn explain(&self, error: &object_store::Error) -> Error {
        let causes = || std::iter::successors(Some(error as &(dyn Cause + 'static)), |&cause| cause.source());
        let check = |what: &str| format!("check {what} in the {} variables", self.variables);
        let answer = causes().find_map(|cause| cause.downcast_ref::<RetryError>());
        if let Some((status, answer)) = answer.and_then(|answer| Some((answer.status()?, answer))) {
            let code = answer.body().and_then(|body| Some(body.split_once("<Code>")?.1.split_once('<')?.0));
            let said =
                format!("the store answered {status}{}", code.map_or(String::new(), |code| format!(" ({code})")));
            return match status.as_u16() {
                408 | 429 | 500 | 502.. => Error::new(ErrorKind::Network, said),
                401 | 403 => Error::failed(said).hint(check("the credentials")),
                404 => Error::failed(said).hint("there is no such bucket: check its name, or create it"),
                _ => Error::failed(said).hint(check("the region and the credentials")),
            };
        }
        let root_cause = causes().last().map_or(String::new(), ToString::to_string);
        match causes().find_map(|cause| cause.downcast_ref::<HttpError>()).map(HttpError::kind) {
            None | Some(HttpErrorKind::InvalidRequest) => Error::failed(root_cause).hint(check("the settings")),
            Some(_) => Error::new(ErrorKind::Network, format_args!("cannot reach the store: {root_cause}"))
                .hint(check("the endpoint and the credentials")),
        }
    }
}

fn erased(client: impl ObjectStore) -> Arc<dyn ObjectStore> {
    Arc::new(client)
}

fn unless_missing<T>(outcome: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}
