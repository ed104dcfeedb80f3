//! The modelled object store, and the faulty way to it that each process has.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use object_store::client::{HttpError, HttpErrorKind};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore, ObjectStoreExt,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

use super::fault::Fault;
use super::process::Process;
use super::world::{World, lock};

/// The objects of one bucket. Clones share them.
#[derive(Clone, Default)]
pub struct ModelBucket {
    objects: Arc<InMemory>,
    /// When each was last written, by the simulated clock, and what it holds.
    written: Arc<Mutex<BTreeMap<Path, (i64, Bytes)>>>,
}

/// One process's client of the bucket.
#[derive(Clone)]
pub struct BucketClient {
    pub world: World,
    pub bucket: ModelBucket,
    pub process: Process,
    /// Without it, the client stands under S3 Object Lock.
    pub may_delete: bool,
}

impl ModelBucket {
    /// What the files in a folder hold, in the order of their names.
    pub fn files_in(&self, folder: &str) -> Vec<Bytes> {
        let (written, folder) = (lock(&self.written), Path::from(folder));
        written.iter().filter(|(path, _)| path.prefix_matches(&folder)).map(|(_, (_, bytes))| bytes.clone()).collect()
    }

    fn dated(&self, mut object: ObjectMeta) -> ObjectMeta {
        let written_ms = lock(&self.written).get(&object.location).map_or(0, |(written_ms, _)| *written_ms);
        object.last_modified = (UNIX_EPOCH + Duration::from_millis(written_ms.unsigned_abs())).into();
        object
    }
}

impl BucketClient {
    /// Carries one request to the store and its answer back. Once sent, it arrives even if its sender has gone.
    async fn request<T: Send + 'static>(
        &self,
        verb: &'static str,
        path: &Path,
        operation: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (world, process, path) = (self.world.clone(), self.process.clone(), path.clone());
        world.count_request();
        self.wait_until_awake().await;
        let is_write = matches!(verb, "put" | "delete");
        if is_write {
            process.count_write(&world);
            // Half of the writes at which a process stops have left it.
            if world.one_in(2) {
                self.wait_until_awake().await;
            }
        }
        if world.injects(Fault::StoreError, 40) {
            return Err(broken());
        }
        let is_late = is_write && world.injects(Fault::StoreWriteLate, 25);
        let longest_ms = if is_late || world.injects(Fault::StoreSlow, 25) { 1500 } else { 4 };
        let arrival = async move {
            world.sleep(0..=longest_ms).await;
            let result = operation.await;
            let outcome = match &result {
                Ok(_) => "ok",
                Err(Error::NotFound { .. }) => "not found",
                Err(Error::AlreadyExists { .. }) => "exists",
                Err(_) => "failed",
            };
            world.trace(format_args!("{} {verb} {path}: {outcome}", process.name));
            result
        };
        let result = if is_write {
            let arrival = tokio::spawn(arrival);
            if is_late { Err(broken()) } else { arrival.await.unwrap() }
        } else {
            arrival.await
        };
        self.wait_until_awake().await;
        if self.world.injects(Fault::StoreAnswerLost, if is_write { 12 } else { 60 }) { Err(broken()) } else { result }
    }

    async fn wait_until_awake(&self) {
        if !self.process.is_awake().await {
            std::future::pending().await
        }
    }

    /// Like S3, it lists in order, and reads each page at another moment.
    fn list_after(&self, prefix: Option<&Path>, after: Path) -> BoxStream<'static, Result<ObjectMeta>> {
        let (client, prefix) = (self.clone(), prefix.cloned().unwrap_or_default());
        let page_size = if self.world.tries(Fault::PagedListing, 2) { self.world.index(2..12) } else { 1000 };
        let pages = stream::try_unfold(Some(after), move |after| {
            let (client, prefix) = (client.clone(), prefix.clone());
            async move {
                let Some(after) = after else { return Ok::<_, Error>(None) };
                let (bucket, folder) = (client.bucket.clone(), prefix.clone());
                let read = async move {
                    let objects = bucket.objects.list_with_offset(Some(&folder), &after).take(page_size + 1);
                    objects.map_ok(|object| bucket.dated(object)).try_collect::<Vec<_>>().await
                };
                let mut page = client.request("list", &prefix, read).await?;
                let next = (page.len() > page_size).then(|| page[page_size - 1].location.clone());
                if next.is_some() {
                    client.world.fired(Fault::PagedListing);
                }
                page.truncate(page_size);
                Ok(Some((stream::iter(page).map(Ok), next)))
            }
        });
        pages.try_flatten().boxed()
    }
}

#[async_trait::async_trait]
impl ObjectStore for BucketClient {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (Self { world, bucket, process, .. }, path) = (self.clone(), location.clone());
        let put = async move {
            let bytes = Bytes::from(payload);
            let result = bucket.objects.put_opts(&path, bytes.clone().into(), options).await?;
            let before = lock(&bucket.written).insert(path.clone(), (world.now_ms(), bytes.clone()));
            if before.is_some_and(|(_, before)| before != bytes) {
                world.violation(format_args!("{} changed the file {path}", process.name));
            }
            Ok(result)
        };
        self.request("put", location, put).await
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let (bucket, path) = (self.bucket.clone(), location.clone());
        let get = async move {
            let found = bucket.objects.get_opts(&path, options).await?;
            Ok(GetResult { meta: bucket.dated(found.meta.clone()), ..found })
        };
        self.request("get", location, get).await
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        let client = self.clone();
        let deletions = locations.and_then(move |location| {
            let (client, bucket, path) = (client.clone(), client.bucket.clone(), location.clone());
            let may_delete = client.may_delete;
            let delete = async move {
                if !may_delete {
                    return Err(Error::PermissionDenied { path: path.to_string(), source: "Object Lock".into() });
                }
                lock(&bucket.written).remove(&path);
                bucket.objects.delete(&path).await.map(|()| path)
            };
            async move { client.request("delete", &location, delete).await }
        });
        deletions.boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.list_after(prefix, Path::default())
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.list_after(prefix, offset.clone())
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        let (bucket, folder) = (self.bucket.clone(), prefix.cloned().unwrap_or_default());
        let list = async move {
            let mut listed = bucket.objects.list_with_delimiter(Some(&folder)).await?;
            listed.objects = listed.objects.into_iter().map(|object| bucket.dated(object)).collect();
            Ok(listed)
        };
        self.request("list", &prefix.cloned().unwrap_or_default(), list).await
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        unimplemented!("ktape makes no multipart uploads")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unimplemented!("ktape copies no objects")
    }
}

/// What the real client gives when a connection breaks.
fn broken() -> Error {
    let cause = std::io::Error::from(std::io::ErrorKind::ConnectionReset);
    Error::Generic { store: "model", source: Box::new(HttpError::new(HttpErrorKind::Interrupted, cause)) }
}

impl fmt::Display for BucketClient {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "the bucket of {}", self.process.name)
    }
}

impl fmt::Debug for BucketClient {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}
