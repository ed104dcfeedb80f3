//! Temporary folders.

use std::fs;
use std::path::{Path, PathBuf};

/// A folder that is removed when it is dropped. Paths are strings, to go into command lines.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::Builder::new().prefix("ktape-test.").tempdir().unwrap())
    }

    pub fn root(&self) -> &str {
        self.0.path().to_str().unwrap()
    }

    /// The path of something inside, which need not exist.
    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.root())
    }

    /// Writes a file, and the folders above it, and gives its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(Path::new(&path).parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }
}

/// The files at any depth whose names end in `suffix`, sorted. None, if there is no such folder.
pub fn files_under(folder: impl AsRef<Path>, suffix: &str) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()) {
        if path.is_dir() {
            files.extend(files_under(&path, suffix));
        } else if path.to_string_lossy().ends_with(suffix) {
            files.push(path);
        }
    }
    files.sort();
    files
}
