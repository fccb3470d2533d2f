//! Which kind of file system a path lies on.

use std::path::Path;

/// The types that `statfs` gives for ext, XFS, btrfs, F2FS and overlayfs.
#[cfg(target_os = "linux")]
const LOCAL_DISKS: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x794c_7630];

/// Whether direct I/O pays for this file. On a network file system each direct write would wait
/// for the server, and on tmpfs it would only add a copy.
#[cfg(target_os = "linux")]
pub(super) fn is_on_local_disk(file: &std::fs::File) -> std::io::Result<bool> {
    Ok(LOCAL_DISKS.contains(&(rustix::fs::fstatfs(file)?.f_type as u32)))
}

/// Whether a path lies on a file system known to belong to this machine alone.
#[cfg(target_os = "linux")]
pub(super) fn is_local(path: &Path) -> bool {
    const ZFS: u32 = 0x2fc1_2fc1;
    const TMPFS: u32 = 0x0102_1994;
    let kind = rustix::fs::statfs(path).map(|fs| fs.f_type as u32);
    kind.is_ok_and(|kind| LOCAL_DISKS.contains(&kind) || [ZFS, TMPFS].contains(&kind))
}

#[cfg(target_os = "macos")]
pub(super) fn is_local(path: &Path) -> bool {
    rustix::fs::statfs(path).is_ok_and(|fs| fs.f_flags & libc::MNT_LOCAL as u32 != 0)
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub(super) fn is_local(_: &Path) -> bool {
    false
}
