//! Shows that the search can fail: with any one kind of fsync left out, or the fence, it finds a loss.

use std::path::Path;
use std::sync::Arc;

use super::explorer::Explorer;
use super::scenarios::{NO_OMISSION, Omission, Scenario, copied, eventful};
use super::script::Script;
use super::two_writers::{Tamper, race};
use super::{ROOT, in_root};
use crate::sys::sim::{Call, Fault, Op};
use crate::test_support::assert_says;

fn syncs_dir(call: &Call, dir: impl AsRef<Path>) -> bool {
    call.op == Op::SyncDir && call.path == dir.as_ref()
}

#[test]
fn leaving_out_any_kind_of_fsync_loses_a_commit() {
    let (damaged, refused, behind) = ("is listed, but", "is refused", "opens at");
    let kinds: [(&str, Scenario, Omission, &str); 9] = [
        (
            "a new object",
            eventful,
            |c, _| c.is(Op::Sync, "/object-"),
            damaged,
        ),
        (
            "a new CURRENT",
            eventful,
            |c, _| c.is(Op::Sync, "/CURRENT-"),
            refused,
        ),
        (
            "objects/ in a commit",
            eventful,
            |c, opening| !opening && syncs_dir(c, in_root("objects")),
            damaged,
        ),
        (
            "the root in a commit",
            eventful,
            |c, opening| !opening && syncs_dir(c, ROOT),
            behind,
        ),
        (
            "the root at open",
            eventful,
            |c, opening| opening && syncs_dir(c, ROOT),
            refused,
        ),
        (
            "the root's parent",
            eventful,
            |c, _| syncs_dir(c, "/data"),
            behind,
        ),
        (
            "the parent's parent",
            eventful,
            |c, _| syncs_dir(c, "/"),
            behind,
        ),
        (
            "a verified object",
            copied,
            |c, _| c.is(Op::Sync, "/objects/"),
            damaged,
        ),
        (
            "objects/ at a resume",
            copied,
            |c, opening| opening && syncs_dir(c, in_root("objects")),
            damaged,
        ),
    ];
    let script = Arc::new(Script::new(0));
    let tell = |scenario: Scenario, omit| scenario(&script, &Explorer::new(0, 4), omit);
    assert_eq!(
        tell(eventful, NO_OMISSION).and(tell(copied, NO_OMISSION)),
        Ok(())
    );
    for (kind, scenario, omit, symptom) in kinds {
        let violation = tell(scenario, omit).expect_err(kind);
        assert_says(format!("{kind}: {violation}"), &[": cut ", symptom]);
    }
}

#[test]
fn leaving_out_either_half_of_the_fence_loses_a_commit() {
    let others_stay: Tamper = |_, call| match call.op == Op::List && call.path == in_root("work") {
        true => Fault::Skip,
        false => Fault::None,
    };
    // As `mkdir -p` would.
    let folder_comes_back: Tamper = |machine, call| {
        if call.is(Op::Create, "/work/") {
            machine.put_file(&call.path, b"");
            machine.remove_file(&call.path);
        }
        Fault::None
    };
    for tamper in [others_stay, folder_comes_back] {
        let mut violations = (0..200).filter_map(|seed| race(seed, tamper).err());
        assert!(violations.any(|why| why.contains("is listed, but") || why.contains("opens at")));
    }
}
