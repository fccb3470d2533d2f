//! A mirror in a real folder.

use std::fs;

use super::*;

fn mirrored_in(folder: &Path) -> Config {
    config().mirror(folder.to_str().unwrap())
}

#[test]
fn nothing_is_written_below_a_lost_mount() {
    // The mirror is a folder on the mount, or the mount point itself.
    for name in ["mount/job", "mount"] {
        let (here, folder) = (machine(), tempfile::tempdir().unwrap());
        let [mirror, mount, away] = [name, "mount", "away"].map(|name| folder.path().join(name));
        let attempt = Attempt::start(&here.process(), mirrored_in(&mirror), 2).mirrored_steps(1);
        fs::rename(&mount, &away).unwrap();
        fs::create_dir(&mount).unwrap();
        let attempt = attempt.steps(1);
        until(|| journal(&here).contains("is its file system mounted?"));
        // It fails unless the bare folder is empty.
        fs::rename(&away, &mount).unwrap();
        assert!(attempt.finish().unwrap().is_finished());
        let elsewhere = Attempt::start(&machine().process(), mirrored_in(&mirror), 2);
        assert_eq!(elsewhere.run.cursor(), 2);
    }
}

#[test]
fn aborted_run_gives_its_reservation_back() {
    let (folder, abort) = (tempfile::tempdir().unwrap(), Arc::<AtomicBool>::default());
    let is_reserved = || {
        let files = fs::read_dir(folder.path().join("HEAD")).unwrap();
        let mut heads = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
        heads.any(|head| head.contains("reserved_by"))
    };
    let config = mirrored_in(folder.path()).checks_after_start(true);
    let attempt = Attempt::start(&machine().process(), config.abort_on(abort.clone()), 2);
    assert!(is_reserved());
    abort.store(true, Ordering::SeqCst);
    drop(attempt);
    assert!(!is_reserved());
}

#[test]
fn emptied_probe_is_made_again() {
    let folder = tempfile::tempdir().unwrap();
    let start = || Attempt::start(&machine().process(), mirrored_in(folder.path()), 2);
    drop(start().mirrored_steps(1));
    for file in fs::read_dir(folder.path().join("stepkeep-probe")).unwrap() {
        fs::remove_file(file.unwrap().path()).unwrap();
    }
    assert_eq!(start().run.cursor(), 1);

    let probe = folder.path().join("stepkeep-probe");
    fs::remove_dir_all(&probe).unwrap();
    fs::create_dir_all(probe.join("left")).unwrap();
    let error = refusal(&machine(), mirrored_in(folder.path()), &mut Toy::new(), 2);
    assert_says(error, &["remove stepkeep-probe"]);
}
