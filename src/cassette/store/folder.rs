//! A cassette on a local disk: files for their owner only, synced in the right order.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind, IoSlice, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::Semaphore;

use super::{StoredFile, is_content};

/// Bounds the open files. Many syncs at once are cheap, as the file system commits them together.
const OPERATIONS_AT_ONCE: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct Folder {
    root: Arc<Path>,
    turns: Arc<Semaphore>,
}

impl Folder {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into(), turns: Arc::new(Semaphore::new(OPERATIONS_AT_ONCE)) }
    }

    pub fn path(&self, key: &str) -> PathBuf {
        if key.is_empty() { self.root.to_path_buf() } else { self.root.join(key) }
    }

    pub async fn scan<T: Send + 'static>(
        &self,
        folder: &str,
        depth: usize,
        mut state: T,
        visit: fn(&mut T, StoredFile),
    ) -> io::Result<T> {
        let prefix = if folder.is_empty() { String::new() } else { format!("{folder}/") };
        self.with_path(folder, move |path| {
            unless_missing(walk(path, &prefix, depth, &mut |entry| visit(&mut state, entry)))?;
            Ok(state)
        })
        .await
    }

    pub async fn first_key(&self, folder: &str, accept: fn(&str) -> bool) -> io::Result<Option<String>> {
        let prefix = folder.to_owned();
        self.with_path(folder, move |path| {
            let mut first = None;
            for entry in unless_missing(fs::read_dir(path))?.into_iter().flatten() {
                let key = Some(format!("{prefix}/{}", entry?.file_name().display())).filter(|key| accept(key));
                first = first.into_iter().chain(key).min();
            }
            Ok(first)
        })
        .await
    }

    pub async fn is_vacant(&self) -> io::Result<bool> {
        self.with_path("", |path| {
            let names = unless_missing(fs::read_dir(path))?.into_iter().flatten().map(|entry| Ok(entry?.file_name()));
            Ok(!names.collect::<io::Result<Vec<_>>>()?.iter().any(|name| is_content(&name.to_string_lossy())))
        })
        .await
    }

    /// Makes the folder, and says whether it was this call that did.
    pub async fn claim(&self) -> io::Result<bool> {
        self.with_path("", |path| {
            make_folder(parent_of(path))?;
            match DirBuilder::new().mode(0o700).create(path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(false),
                made => made.and_then(|()| File::open(parent_of(path))?.sync_all()).map(|()| true),
            }
        })
        .await
    }

    /// Nothing if another process holds the lock.
    pub async fn lock(&self) -> io::Result<Option<File>> {
        self.with_path("", |path| {
            let folder = File::open(path)?;
            match folder.try_lock() {
                Err(TryLockError::WouldBlock) => Ok(None),
                locked => Ok(locked.map(|()| Some(folder))?),
            }
        })
        .await
    }

    /// As much of the range as the file has.
    pub async fn read(&self, key: &str, range: Range<u64>) -> io::Result<Option<Bytes>> {
        self.with_path(key, move |path| {
            let opened =
                OpenOptions::new().read(true).custom_flags(rustix::fs::OFlags::NOFOLLOW.bits() as i32).open(path);
            let Some(mut file) = unless_missing(opened)? else { return Ok(None) };
            let length = range.end.min(file.metadata()?.len()).saturating_sub(range.start);
            file.seek(SeekFrom::Start(if length > 0 { range.start } else { 0 }))?;
            let mut bytes = Vec::with_capacity(length as usize);
            file.take(length).read_to_end(&mut bytes)?;
            Ok(Some(bytes.into()))
        })
        .await
    }

    /// Says whether it wrote the file.
    pub async fn put(&self, key: &str, bytes: Vec<u8>, may_replace: bool) -> io::Result<bool> {
        self.with_path(key, move |path| {
            let folder = parent_of(path);
            make_folder(folder)?;
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.as_file_mut().write_all(&bytes)?;
            draft.as_file().sync_data()?;
            match if may_replace { draft.persist(path) } else { draft.persist_noclobber(path) } {
                Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(false),
                Err(failure) => Err(failure.error),
                Ok(_) => File::open(folder)?.sync_all().map(|()| true),
            }
        })
        .await
    }

    pub async fn append(&self, key: &str, pieces: Vec<Bytes>, is_new: bool, sync: bool) -> io::Result<()> {
        self.with_path(key, move |path| {
            if is_new {
                make_folder(parent_of(path))?;
            }
            let mut file = OpenOptions::new().append(true).create_new(is_new).mode(0o600).open(path)?;
            let mut slices: Vec<_> = pieces.iter().map(|piece| IoSlice::new(piece)).collect();
            let mut rest = slices.as_mut_slice();
            while !rest.is_empty() {
                match file.write_vectored(rest)? {
                    0 => return Err(ErrorKind::WriteZero.into()),
                    written => IoSlice::advance_slices(&mut rest, written),
                }
            }
            if sync { file.sync_data().and_then(|()| File::open(parent_of(path))?.sync_all()) } else { Ok(()) }
        })
        .await
    }

    pub async fn remove(&self, key: &str) -> io::Result<()> {
        self.with_path(key, |path| {
            unless_missing(fs::remove_file(path))?;
            File::open(parent_of(path))?.sync_all()
        })
        .await
    }

    async fn with_path<T: Send + 'static>(
        &self,
        key: &str,
        operation: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let turn = Arc::clone(&self.turns).acquire_owned().await.map_err(io::Error::other)?;
        let path = self.path(key);
        let operation = move || {
            let _turn = turn;
            operation(&path)
        };
        tokio::task::spawn_blocking(operation).await?
    }
}

/// Links are not followed, so nothing that is listed lies outside the cassette.
fn walk(folder: &Path, prefix: &str, depth: usize, visit: &mut dyn FnMut(StoredFile)) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // A writer's draft, or a pruned segment, may go while we look.
        let (Ok(name), Some(metadata)) = (entry.file_name().into_string(), unless_missing(entry.metadata())?) else {
            continue;
        };
        if metadata.is_file() {
            visit(StoredFile { key: format!("{prefix}{name}"), length: metadata.len() });
        } else if metadata.is_dir() && depth > 1 {
            walk(&entry.path(), &format!("{prefix}{name}/"), depth - 1, visit)?;
        }
    }
    Ok(())
}

fn make_folder(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    let parent = parent_of(folder);
    if parent != folder {
        make_folder(parent)?;
    }
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    File::open(parent)?.sync_all()
}

fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
