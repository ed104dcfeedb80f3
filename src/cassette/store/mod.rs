//! Where a cassette's files are kept. Keys are paths inside the cassette, with `/` between their parts.

mod bucket;
mod folder;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;

use self::bucket::Bucket;
use self::folder::Folder;
use crate::{At, Error, Result};

/// The place of one cassette, which need not exist yet. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Store(Medium);

#[derive(Clone, Debug)]
enum Medium {
    Folder(Folder),
    Bucket(Arc<Bucket>),
}

/// A file in a store.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub key: String,
    pub length: u64,
}

impl Store {
    /// The store at a location that a user gave: a folder, or an `s3://`, `gs://` or `az://` URL.
    pub fn at(location: impl AsRef<Path>) -> Result<Self> {
        let url = location.as_ref().to_str().and_then(|text| text.split_once("://"));
        Ok(Self(match url.filter(|(scheme, _)| !scheme.contains('/')) {
            Some((scheme, place)) => Medium::Bucket(Arc::new(Bucket::new(scheme, place)?)),
            None => Medium::Folder(Folder::new(location.as_ref())),
        }))
    }

    /// A store behind any client.
    #[cfg(test)]
    pub(crate) fn in_bucket(client: Arc<dyn object_store::ObjectStore>) -> Self {
        Self(Medium::Bucket(Arc::new(Bucket::with_client("s3://test".into(), client, "cassette".into(), "AWS_"))))
    }

    /// This place if it is unused, or else the first that is with `-2`, `-3`, … after its name.
    pub(crate) async fn or_next_unused(&self) -> Result<Self> {
        let (mut store, mut number) = (self.clone(), 1);
        loop {
            let is_ours = match &store.0 {
                Medium::Folder(folder) => folder.claim().await.at(&store)?,
                Medium::Bucket(_) => store.is_vacant().await?,
            };
            if is_ours {
                return Ok(store);
            }
            number += 1;
            store = Self::at(format!("{self}-{number}"))?;
        }
    }

    /// The last part of its location.
    pub fn name(&self) -> String {
        Path::new(&self.show("")).file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// How a message should name one of its files.
    pub(crate) fn show(&self, key: &str) -> String {
        match &self.0 {
            Medium::Folder(folder) => folder.path(key).display().to_string(),
            Medium::Bucket(bucket) if key.is_empty() => bucket.url.clone(),
            Medium::Bucket(bucket) => format!("{}/{key}", bucket.url),
        }
    }

    /// Whether it is in object storage, where a file that is being written stays in memory until it is finished.
    pub fn is_bucket(&self) -> bool {
        matches!(self.0, Medium::Bucket(_))
    }

    /// The files up to `depth` levels below a folder, in no order. A folder that is missing has none.
    pub(crate) async fn list(&self, key: &str, depth: usize) -> Result<Vec<Entry>> {
        self.scan(key, depth, Vec::new(), Vec::push).await
    }

    /// The same, for more files than should be held in memory.
    pub(crate) async fn scan<T: Clone + Send + 'static>(
        &self,
        key: &str,
        depth: usize,
        start: T,
        visit: fn(&mut T, Entry),
    ) -> Result<T> {
        match &self.0 {
            Medium::Folder(folder) => folder.scan(key, depth, start, visit).await.at(self.show(key)),
            Medium::Bucket(bucket) => bucket.scan(key, depth, start, visit).await.at(self.show(key)),
        }
    }

    /// Of the keys in a folder that `accept` takes, the one that sorts first.
    pub(crate) async fn first_key(&self, key: &str, accept: fn(&str) -> bool) -> Result<Option<String>> {
        match &self.0 {
            Medium::Folder(folder) => folder.first_key(key, accept).await.at(self.show(key)),
            Medium::Bucket(bucket) => bucket.first_key(key, accept).await.at(self.show(key)),
        }
    }

    /// Whether it holds nothing at all, apart from hidden files.
    pub(crate) async fn is_vacant(&self) -> Result<bool> {
        match &self.0 {
            Medium::Folder(folder) => folder.is_vacant().await.at(self),
            Medium::Bucket(bucket) => Ok(bucket.first_key("", is_content).await.at(self)?.is_none()),
        }
    }

    /// A whole file, or nothing if there is none.
    pub(crate) async fn read(&self, key: &str, limit_bytes: usize) -> Result<Option<Bytes>> {
        let found = match &self.0 {
            Medium::Folder(folder) => folder.read(key, 0..limit_bytes as u64 + 1).await.at(self.show(key))?,
            Medium::Bucket(bucket) => bucket.read(key, limit_bytes).await.at(self.show(key))?,
        };
        if found.as_ref().is_some_and(|bytes| bytes.len() > limit_bytes) {
            return Err(
                Error::failed(format_args!("it is past the limit of {} MiB", limit_bytes >> 20)).at(self.show(key))
            );
        }
        Ok(found)
    }

    /// Part of a file, which must hold all of it.
    pub(crate) async fn read_range(&self, key: &str, range: Range<u64>) -> Result<Bytes> {
        let found = match &self.0 {
            Medium::Folder(folder) => folder.read(key, range.clone()).await.at(self.show(key))?,
            Medium::Bucket(_) if range.is_empty() => Some(Bytes::new()),
            Medium::Bucket(bucket) => bucket.read_range(key, range.clone()).await.at(self.show(key))?,
        };
        let whole = found.filter(|bytes| range.start + bytes.len() as u64 == range.end);
        whole.ok_or_else(|| Error::failed("the file is missing or cut short")).at(self.show(key))
    }

    /// Writes a whole file. It appears at once and entire, and is durable when this returns.
    pub(crate) async fn put(&self, key: &str, bytes: Vec<u8>) -> Result<()> {
        match &self.0 {
            Medium::Folder(folder) => folder.put(key, bytes, true).await.map(drop).at(self.show(key)),
            Medium::Bucket(bucket) => bucket.put(key, bytes.into()).await.at(self.show(key)),
        }
    }

    /// The same, unless the file exists: then it gives `false`. That may be our own write, whose answer was lost.
    pub(crate) async fn put_new(&self, key: &str, bytes: Vec<u8>) -> Result<bool> {
        match &self.0 {
            Medium::Folder(folder) => folder.put(key, bytes, false).await.at(self.show(key)),
            Medium::Bucket(bucket) => bucket.put_new(key, bytes.into()).await.at(self.show(key)),
        }
    }

    /// Removes a file, if it is there.
    pub(crate) async fn remove(&self, key: &str) -> Result<()> {
        match &self.0 {
            Medium::Folder(folder) => folder.remove(key).await.at(self.show(key)),
            Medium::Bucket(bucket) => bucket.remove(key).await.at(self.show(key)),
        }
    }

    /// Starts a file that is written piece by piece.
    pub(crate) fn create(&self, key: String) -> Upload {
        Upload { store: self.clone(), key, buffer: Vec::new(), written_bytes: 0, synced_bytes: 0 }
    }
}

/// Hidden files, and the `lost+found` of a new volume, leave a place empty.
fn is_content(name: &str) -> bool {
    !name.is_empty() && !name.starts_with('.') && name != "lost+found"
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.show("").fmt(f)
    }
}

/// A file being written. It holds no descriptor between writes, so there may be thousands.
#[derive(Debug)]
pub(crate) struct Upload {
    store: Store,
    key: String,
    /// An object cannot be appended to.
    buffer: Vec<Bytes>,
    written_bytes: u64,
    synced_bytes: u64,
}

impl Upload {
    /// Syncing as we go keeps the disk busy during the fetching, rather than after it.
    const SYNC_EVERY_BYTES: u64 = 4 << 20;

    pub async fn append(&mut self, pieces: Vec<Bytes>) -> Result<()> {
        let Medium::Folder(folder) = &self.store.0 else {
            // A copy, because a slice would keep its whole fetch answer in memory.
            self.buffer.push(pieces.concat().into());
            return Ok(());
        };
        let is_new = self.written_bytes == 0;
        self.written_bytes += pieces.iter().map(|piece| piece.len() as u64).sum::<u64>();
        let sync = self.written_bytes - self.synced_bytes >= Self::SYNC_EVERY_BYTES;
        if sync {
            self.synced_bytes = self.written_bytes;
        }
        folder.append(&self.key, pieces, is_new, sync).await.at(self.store.show(&self.key))
    }

    /// Makes the file durable.
    pub async fn finish(self) -> Result<()> {
        let Self { store, key, buffer, .. } = self;
        match &store.0 {
            Medium::Folder(folder) => folder.append(&key, Vec::new(), false, true).await.at(store.show(&key)),
            Medium::Bucket(bucket) => bucket.put(&key, buffer.into_iter().collect()).await.at(store.show(&key)),
        }
    }
}
