//! A file call as a test sees it, and the faults that a test can give it.

use std::path::PathBuf;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    Create,
    Write,
    Sync,
    Close,
    Open,
    Read,
    Stat,
    List,
    Rename,
    Link,
    Revalidate,
    RemoveFile,
    CreateDir,
    RemoveDir,
    SyncDir,
    Lock,
}

#[derive(Debug, Clone)]
pub(crate) struct Call {
    pub(crate) op: Op,
    /// For a rename or a link, the target.
    pub(crate) path: PathBuf,
    /// The bytes to read or write.
    pub(crate) len: usize,
}

impl Call {
    /// Whether this is `op` on a path that holds `text`.
    pub(crate) fn is(&self, op: Op, text: &str) -> bool {
        self.op == op && self.path.to_string_lossy().contains(text)
    }

    /// Whether the call can change what is on the disk.
    pub(crate) fn changes(&self) -> bool {
        !matches!(
            self.op,
            Op::Open | Op::Read | Op::Stat | Op::List | Op::Close | Op::Revalidate
        )
    }
}

/// What becomes of a call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fault {
    None,
    /// It fails with this errno. A write leaves half its bytes, and a sync drops its data.
    Fail(i32),
    /// It takes effect, and then reports this errno.
    FailAfter(i32),
    /// It reports success and does nothing, as if the code had left it out. A listing shows only
    /// the folders that this process made.
    Skip,
    /// The process dies before it.
    Kill,
}
