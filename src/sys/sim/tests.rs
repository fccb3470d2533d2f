//! Checks that the simulated disk loses unsynced data in every way that other tests rely on.

use std::collections::BTreeSet;
use std::path::Path;

use super::*;
use crate::sys::disk::{Create, Disk};

fn cuts(machine: &Machine) -> impl Iterator<Item = Machine> {
    (0..300).map(|seed| machine.after_power_cut(Loss::Seeded(seed)))
}

#[test]
fn unsynced_write_may_be_lost_cut_short_or_saved_out_of_order() {
    let (machine, written) = (Machine::new(Locks::Local), [7; 128]);
    machine.put_file("/file", &written);
    machine.process().sync_dir("/".as_ref()).unwrap();
    let left: Vec<_> = cuts(&machine).map(|m| m.read("/file").unwrap()).collect();
    let holed = || left.iter().filter(|l| l.len() == 128 && l[64..] == [7; 64]);
    assert!(holed().any(|bytes| *bytes == written));
    assert!(holed().any(|bytes| bytes[..64] == [0; 64]));
    assert!(holed().any(|bytes| bytes[0] != bytes[1]));
    assert!(left.iter().any(|bytes| bytes.len() < 64));
    assert_eq!(
        machine.after_power_cut(Loss::All).read("/file"),
        Some(vec![])
    );
}

#[test]
fn each_half_of_an_unsynced_rename_may_be_lost_alone() {
    let machine = Machine::new(Locks::Local);
    machine.put_file("/old", b"x");
    let machine = machine.after_power_cut(Loss::Nothing);
    let process = machine.process();
    process.rename("/old".as_ref(), "/new".as_ref()).unwrap();
    let outcomes = || BTreeSet::from_iter(cuts(&machine).map(|m| m.names("/").unwrap().join(" ")));
    assert!(outcomes().iter().eq(["", "new", "new old", "old"]));
    process.sync_dir("/".as_ref()).unwrap();
    assert!(outcomes().iter().eq(["new"]));
}

#[test]
fn failed_sync_drops_its_data_and_a_retry_claims_success() {
    let (machine, path) = (Machine::new(Locks::Local), Path::new("/file"));
    let (process, dir) = (machine.process(), Path::new("/"));
    let fail_next = || process.fail_once(Fault::Fail(libc::EIO), |_| true);
    let mut file = process.create(path, Create::New).unwrap();
    file.write(b"data").unwrap();
    process.sync_dir(dir).unwrap();
    fail_next();
    assert!(file.sync().is_err() && file.sync().is_ok());

    machine.put_file("/named", b"");
    fail_next();
    assert!(process.sync_dir(dir).is_err() && process.sync_dir(dir).is_ok());

    assert!(machine.read(path).unwrap() == b"data" && machine.read("/named").is_some());
    for machine in cuts(&machine) {
        assert!(machine.read(path).unwrap() != b"data" && machine.read("/named").is_none());
    }
}
