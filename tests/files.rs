//! Roots and fingerprints on the real file system.

#![allow(clippy::unwrap_used)]

mod common;

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use common::{Chain, Worker, looper, say, verified_cursor, worker_root};
use stepkeep::{Artifact, Checkpoint, Config, Digest, Error, StopReason, fingerprint};

/// Runs until `cursor` of 12 steps are done.
fn run_to(root: &Path, cursor: usize) {
    let looper = looper(Config::new(root), 12).unwrap();
    let stop = looper.stop_handle();
    let outcome = looper.run(&mut Chain::new(), |job, step| {
        (step.index() + 1 == cursor).then(|| stop.request(StopReason::Caller));
        job.step(step)
    });
    assert_eq!(
        outcome.unwrap().to_string(),
        format!("stopped at {cursor} (caller)")
    );
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut entries: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|e| e.unwrap().path())
        .collect();
    entries.sort();
    entries
}

#[test]
fn moved_root_with_scrambled_mtimes_resumes() {
    let folder = tempfile::tempdir().unwrap();
    let (old, new) = (
        folder.path().join("deep/in/here"),
        folder.path().join("nouveau é"),
    );
    run_to(&old, 9);
    fs::rename(&old, &new).unwrap();
    let mut rng = fastrand::Rng::with_seed(3);
    for object in entries(new.join("objects")) {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(rng.u64(..4_000_000_000));
        File::open(object).unwrap().set_modified(time).unwrap();
    }
    assert_eq!(verified_cursor(&new), 9);
    run_to(&new, 11);
    assert_eq!(verified_cursor(&new), 11);
    assert!(!old.exists() && entries(new.join("work")).is_empty());
}

#[test]
fn objects_are_read_only_named_by_their_hash_and_follow_the_umask() {
    if let Some(root) = worker_root() {
        rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o007));
        run_to(&root, 2);
        return say("done");
    }
    let root = tempfile::tempdir().unwrap();
    Worker::start(root.path()).hear().unwrap();
    let mode = |path: &Path| {
        fs::metadata(root.path().join(path))
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    let modes =
        ["CURRENT", "LOCK", "journal.jsonl", "objects", "work"].map(|name| mode(name.as_ref()));
    assert_eq!(modes, [0o660, 0o660, 0o660, 0o770, 0o770]);
    let objects = entries(root.path().join("objects"));
    assert!(objects.len() > 5);
    for object in objects {
        assert_eq!(mode(&object), 0o440);
        assert!(object.ends_with(&*blake3::hash(&fs::read(&object).unwrap()).to_hex()));
    }
}

#[test]
fn file_in_the_way_is_refused_untouched() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "mine").unwrap();
    assert!(matches!(
        Checkpoint::open(Config::new(file.path())),
        Err(Error::Foreign { .. })
    ));
    let below = Checkpoint::open(Config::new(file.path().join("ckpt"))).unwrap_err();
    assert!(below.to_string().contains("Not a directory"), "{below}");
    assert_eq!(fs::read(&file).unwrap(), b"mine");
}

#[test]
fn same_path_size_and_mtime_with_new_bytes_stores_the_new_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let (root, file) = (folder.path().join("root"), folder.path().join("layer.bin"));
    let outcome = looper(Config::new(&root), 3)
        .unwrap()
        .run(&mut Chain::new(), |job, step| {
            fs::write(&file, step.name()).unwrap();
            File::open(&file)
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH)
                .unwrap();
            job.unsaved
                .push((step.name().into(), Artifact::file(&file)));
            Ok(())
        });
    assert!(outcome.unwrap().is_finished());
    let snapshot = stepkeep::load(&root).unwrap();
    let read = snapshot
        .artifacts()
        .iter()
        .map(|(_, stored)| fs::read(stored.path().unwrap()).unwrap());
    assert_eq!(read.collect::<Vec<_>>(), [b"0", b"1", b"2"]);
}

#[test]
fn reader_extracts_outside_the_root_and_cleans_up() {
    let root = tempfile::tempdir().unwrap();
    let config = Config::new(root.path()).interval("step:2".parse().unwrap());
    assert!(
        looper(config, 2)
            .unwrap()
            .run(&mut Chain::new(), Chain::step)
            .unwrap()
            .is_finished()
    );
    let before = fingerprint(&root).unwrap();
    let stored = stepkeep::load(&root)
        .unwrap()
        .artifacts()
        .require("1")
        .unwrap();
    let path = stored.path().unwrap();
    assert_eq!(fs::read(&path).unwrap(), stored.read().unwrap());
    assert_eq!(fingerprint(&root).unwrap(), before);
    drop(stored);
    assert!(!path.exists());

    let absent = root.path().join("absent");
    assert!(matches!(stepkeep::load(&absent), Err(Error::NotFound { .. })) && !absent.exists());
}

#[test]
fn folder_of_symlinks_has_the_fingerprint_of_a_plain_copy() {
    let folder = tempfile::tempdir().unwrap();
    let [plain, one_hop, two_hops, link] =
        ["plain", "one", "two", "link"].map(|name| folder.path().join(name));
    let weights: Vec<u8> = (0..3_000_000_u32).map(|i| (i % 251) as u8).collect();
    for (name, bytes) in [
        ("config.json", &b"{}"[..]),
        ("sub/model.safetensors", &weights),
    ] {
        [&plain, &one_hop, &two_hops]
            .iter()
            .for_each(|f| fs::create_dir_all(f.join("sub")).unwrap());
        fs::write(plain.join(name), bytes).unwrap();
        symlink(plain.join(name), one_hop.join(name)).unwrap();
        symlink(one_hop.join(name), two_hops.join(name)).unwrap();
    }
    symlink("two", &link).unwrap();
    fs::write(one_hop.join(".gitattributes"), "ignored").unwrap();
    let original = fingerprint(&plain).unwrap();
    assert_eq!(
        [&one_hop, &two_hops, &link].map(|f| fingerprint(f).unwrap()),
        [original; 3]
    );
    assert_eq!(
        fingerprint(two_hops.join("sub/model.safetensors")).unwrap(),
        Digest::of(&weights)
    );

    fs::write(plain.join("config.json"), "[]").unwrap();
    let edited = fingerprint(&two_hops).unwrap();
    fs::rename(two_hops.join("config.json"), two_hops.join("other.json")).unwrap();
    assert!(original != edited && edited != fingerprint(&two_hops).unwrap());
}

#[test]
fn fingerprint_names_a_loop_or_a_broken_link() {
    for (target, message) in [
        (".", "links to a folder that holds it"),
        ("absent", "No such file"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        symlink(target, folder.path().join("link")).unwrap();
        let error = fingerprint(&folder).unwrap_err().to_string();
        assert!(
            error.contains("/link") && error.contains(message),
            "{error}"
        );
    }
}

#[test]
fn path_checks_a_file_again_once_it_was_touched() {
    use std::os::unix::fs::{FileExt, PermissionsExt};
    let root = tempfile::tempdir().unwrap();
    let run = looper(Config::new(root.path()), 1).unwrap();
    assert!(
        run.run(&mut Chain::new(), Chain::step)
            .unwrap()
            .is_finished()
    );
    // A file is taken for untouched only if its last change was a while before its check.
    std::thread::sleep(std::time::Duration::from_millis(2100));
    let snapshot = stepkeep::load(&root).unwrap();
    let stored = snapshot.artifacts().require("0").unwrap();
    let path = stored.path().unwrap();
    assert!(path.starts_with(root.path().canonicalize().unwrap()));
    fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
    let file = fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"?", 0).unwrap();
    assert!(matches!(stored.path(), Err(Error::Corrupt { .. })));
}
