//! The bodies of the fuzz targets in `fuzz/`. They exist only in a fuzzing build and in tests.
//!
//! Random bytes never match a digest. So each input is sealed into an otherwise valid root or
//! mirror, with every digest above it made to fit, and a real checkpoint resumes it and commits.

mod forge;
mod mirror;
mod subject;

use std::fmt::{Debug, Display};
use std::str::FromStr;

use self::forge::{Forged, PART};
use self::mirror::ForgedMirror;
use crate::checkpoint::step_log;
use crate::devices::DeviceCheck;
use crate::state::{DType, Device, codec};
use crate::store::parsers::{Record, apply_index, decode_parts};
use crate::store::{Current, Manifest, Table};
use crate::sys::buffer::Buffer;
use crate::sys::sim::largest_allocation;
use crate::{Deadline, Digest, Identity, Interval, OnCommitError, Resume, parse_duration};

/// `serde` reserves up to 1 MiB on the word of a count. Nothing else may be out of proportion to
/// the input, which the fuzzer keeps to a few KiB.
const ALLOCATION_BYTES: usize = 2 << 20;

/// A kind of input.
pub struct Target {
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Says whether the input was accepted.
    feed: fn(&[u8]) -> bool,
}

impl Target {
    /// Panics if the input breaks a promise. Returns whether it was accepted as valid.
    pub fn run(&self, input: &[u8]) -> bool {
        let (accepted, largest) = largest_allocation(|| (self.feed)(input));
        assert!(largest <= ALLOCATION_BYTES, "allocated {largest} bytes");
        accepted
    }
}

/// `CURRENT`, as a whole file after `F`, or as a body that gets its checksum.
pub const CURRENT: Target = Target {
    seeds: || {
        let root = Forged::valid();
        vec![
            [b"F", root.current()].concat(),
            [b"B", &root.current_body()[..]].concat(),
        ]
    },
    feed: |input| {
        let file = sealed(input);
        let parsed = Current::decode(&file).is_ok();
        worth_a_run(parsed, input) && Forged::valid().with_current(file).resumes()
    },
};

/// A dead writer's `LEASE`, and the `OWNER` of its scratch folder.
pub const LEASE: Target = Target {
    seeds: || {
        let full = r#"{"host":"a","boot":"b","pid_namespace":4,"pid":9,"started":7,"count":3}"#;
        let local = r#"{"host":"here","boot":"1","pid":9,"count":0}"#;
        vec![full.into(), local.into()]
    },
    feed: |input| {
        let parsed = Record::decode(input).is_some();
        if worth_a_run(parsed, input) {
            let resumed = Forged::valid().with_lease(input).resumes();
            assert!(resumed, "a lease that is never renewed kept a writer out");
        }
        parsed
    },
};

/// The newest manifest, with the checkpoint's notes in it.
pub const MANIFEST: Target = Target {
    seeds: || vec![Forged::valid().manifest().to_vec()],
    feed: |input| {
        let parsed = Manifest::decode(input).is_ok();
        worth_a_run(parsed, input) && Forged::valid().with_manifest(input).resumes()
    },
};

/// An index on top of the valid ones.
pub const INDEX: Target = Target {
    seeds: || Forged::valid().named("indexes"),
    feed: |input| {
        let parsed = apply_index(input, &mut Table::new_sync()).is_ok();
        worth_a_run(parsed, input) && Forged::valid().naming("indexes", input).resumes()
    },
};

/// The job object after `J`, or a continuation.
pub const CONTINUATION: Target = Target {
    seeds: || {
        let root = Forged::valid();
        let tagged = [(b"J", "job"), (b"C", "continuation")].into_iter();
        let valid = tagged.map(|(tag, field)| [&tag[..], &root.named(field)[0]].concat());
        let with_part = [b"C", &forge::continuation_with_part()[..]].concat();
        valid.chain([with_part]).collect()
    },
    feed: |input| {
        let (field, object, parsed) = match input {
            [b'J', job @ ..] => ("job", job, job.starts_with(b"SKEEPJOB\x01\0\0\0")),
            [_, object @ ..] | object => ("continuation", object, continuation_parses(object)),
        };
        worth_a_run(parsed, input) && Forged::valid().naming(field, object).resumes()
    },
};

/// What a fork reads: one more object of the log after `L`, or the newest manifest with its gaps.
pub const FORK: Target = Target {
    seeds: || {
        let root = Forged::valid();
        let log = [b"L", &root.named("log")[0][..]].concat();
        vec![log, [b"M", root.manifest()].concat()]
    },
    feed: |input| {
        let (parsed, root) = match input {
            [b'L', log @ ..] => {
                let parsed = step_log::decode(log, &mut Default::default());
                (parsed.is_ok(), Forged::valid().naming("log", log))
            }
            [_, manifest @ ..] | manifest => {
                let parsed = Manifest::decode(manifest);
                (parsed.is_ok(), Forged::valid().with_manifest(manifest))
            }
        };
        worth_a_run(parsed, input) && root.forks() && parsed
    },
};

/// A mirror's `HEAD`, as a whole file after `F`, or as a body that gets its checksum.
pub const MIRROR_HEAD: Target = Target {
    seeds: || {
        let mirror = ForgedMirror::valid();
        vec![
            [b"F", mirror.head()].concat(),
            [b"B", &mirror.head_body()[..]].concat(),
        ]
    },
    feed: |input| {
        let mirror = ForgedMirror::valid().with_head(sealed(input));
        worth_a_run(mirror.generations().is_ok(), input) && mirror.resumes()
    },
};

/// A mirror's table of keys.
pub const MIRROR_TABLE: Target = Target {
    seeds: || vec![ForgedMirror::valid().table().to_vec()],
    feed: |input| {
        let mirror = ForgedMirror::valid().with_table(input);
        worth_a_run(mirror.generations().is_ok(), input) && mirror.resumes()
    },
};

/// Every option that is given as text. After `P` it is a pattern for `allow_changes`.
pub const OPTIONS: Target = Target {
    seeds: || {
        let digest = Digest::of(b"").to_string();
        let texts = "step:5| Layers : 2|time:1h30m|1.5 min|18446744073709551615s 999999999ns|\
                     required|continue|auto|2030-01-31T18:00:00Z|same-model|cuda:1|bf16|Pmodel.*";
        let all = texts.split('|').chain([&*digest]);
        all.map(Vec::from).collect()
    },
    feed: |input| {
        let text = String::from_utf8_lossy(input);
        if let Some(pattern) = text.strip_prefix('P') {
            if let Ok(identity) = Identity::new().with(pattern, &1) {
                assert_eq!(identity.get(pattern), Some(&1.into()));
            }
            return Forged::valid().resumes_with_a_change(pattern);
        }
        round_trips::<Interval>(&text)
            | round_trips::<Resume>(&text)
            | round_trips::<DeviceCheck>(&text)
            | round_trips::<Device>(&text)
            | round_trips::<DType>(&text)
            | round_trips::<Digest>(&text)
            | text.parse::<OnCommitError>().is_ok()
            | text.parse::<Deadline>().is_ok()
            | parse_duration(&text).is_ok()
            | crate::parse_size(&text).is_ok()
    },
};

fn sealed(input: &[u8]) -> Vec<u8> {
    match input {
        [b'F', file @ ..] => file.to_vec(),
        [_, body @ ..] | body => forge::seal(body),
    }
}

/// A run costs a thousand parses, and refusals are much alike, so one in 64 of them gets one.
fn worth_a_run(parsed: bool, input: &[u8]) -> bool {
    parsed || Digest::of(input).as_bytes()[0] < 4
}

fn continuation_parses(object: &[u8]) -> bool {
    decode_parts(object).is_ok_and(|(parts, body)| {
        let parts = parts.iter().map(|_| Buffer::copy_of(PART).unwrap());
        codec::decode(body, parts.collect()).is_ok()
    })
}

fn round_trips<T: FromStr<Err: Debug> + Display + PartialEq + Debug>(text: &str) -> bool {
    let again = |value: T| assert_eq!(value.to_string().parse::<T>().unwrap(), value);
    text.parse().map(again).is_ok()
}

#[test]
fn seeds_are_accepted_and_their_mutants_break_no_promise() {
    let mut rng = fastrand::Rng::with_seed(1);
    let of_a_root = [CURRENT, LEASE, MANIFEST, INDEX, CONTINUATION, OPTIONS];
    for target in of_a_root
        .into_iter()
        .chain([FORK, MIRROR_HEAD, MIRROR_TABLE])
    {
        let mut refused = 0;
        for seed in (target.seeds)() {
            assert!(target.run(&seed), "{}", seed.escape_ascii());
            for _ in 0..100 {
                let mut mutant = seed.clone();
                mutant[rng.usize(..seed.len())] ^= 1 << rng.u8(..8);
                refused += usize::from(!target.run(&mutant));
            }
        }
        assert!(refused > 0);
    }
}
