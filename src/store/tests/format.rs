//! The exact bytes of each stored type, as `docs/internals/format.md` gives them.

use std::sync::Arc;

use super::*;
use crate::store::format::current::{Current, Listed};
use crate::store::format::digest::{Location, ObjectRef};
use crate::store::format::{index, manifest};

fn object(byte: u8, len: u64) -> ObjectRef {
    ObjectRef {
        digest: format!("{byte:02x}").repeat(32).parse().unwrap(),
        len,
    }
}

#[test]
fn digest_is_plain_blake3() {
    // The published test vector for empty input.
    let empty = "af1349b9f5f9a1a6a0404dea36dcc9499bcb25c9adc112b7cc9a93cae41f3262";
    assert_eq!(Digest::of(b"").to_string(), empty);
}

#[test]
fn current_has_its_golden_bytes() {
    let generations = vec![Listed {
        cursor: 7,
        manifest: object(0x11, 400),
    }];
    let current = Current {
        timeline: 2,
        generations,
        ..Current::default()
    };
    let body = format!(
        r#"{{"version":1,"timeline":2,"generations":[{{"cursor":7,"manifest":{{"digest":"{}","len":400}}}}]}}"#,
        "11".repeat(32)
    );
    let golden = format!(
        "{{\"stepkeep\":{body},\"blake3\":\"{}\"}}\n",
        blake3::hash(body.as_bytes())
    );
    assert_eq!(
        String::from_utf8(current.encode().unwrap()).unwrap(),
        golden
    );
    assert_eq!(Current::decode(golden.as_bytes()), Ok(current));
}

#[test]
fn manifest_has_its_golden_bytes() {
    let manifest = Manifest {
        version: Format::default(),
        cursor: 7,
        timeline: 2,
        time_ms: 5,
        attempt: "sk-a".into(),
        job: object(0x11, 1),
        continuation: object(0x11, 1),
        indexes: vec![object(0x11, 1)],
        log: Vec::new(),
        gaps: None,
        notes: serde_json::json!({"steps": 9}),
    };
    let golden = r#"{"magic":"stepkeep-manifest","version":1,"cursor":7,"timeline":2,"time_ms":5,"attempt":"sk-a","job":@,"continuation":@,"indexes":[@],"notes":{"steps":9}}"#;
    let golden = golden.replace(
        '@',
        &format!(r#"{{"digest":"{}","len":1}}"#, "11".repeat(32)),
    );
    assert_eq!(
        String::from_utf8(manifest.encode().unwrap()).unwrap(),
        golden
    );
    assert_eq!(Manifest::decode(golden.as_bytes()), Ok(manifest));
    let newer = golden.replace("\"version\":1", "\"version\":4");
    assert_eq!(
        Manifest::decode(newer.as_bytes()),
        Err(Unreadable::Newer(4))
    );
}

#[test]
fn continuation_has_its_golden_bytes() {
    let head = [
        &b"SKEEPCON\x01\0\0\0\x01"[..],
        &[0x11; 32],
        b"\xfc\0\0\x04\0",
    ]
    .concat();
    let parts = vec![object(0x11, 1 << 18)];
    assert_eq!(manifest::encode_parts(&parts).unwrap(), head);
    let whole = [&head[..], b"body"].concat();
    assert_eq!(manifest::decode_parts(&whole), Ok((parts, &b"body"[..])));
}

#[test]
fn index_has_its_golden_bytes() {
    let at = Location {
        content: object(0x22, 5),
        object: object(0x11, 300),
        offset: 251,
    };
    let entry = Entry {
        at,
        step: 3,
        order: 4,
    };
    let names: [Arc<str>; 2] = ["a".into(), "gone".into()];
    let golden = [
        &b"SKEEPIDX\x01\0\0\0\x01"[..],
        &[0x11; 32],
        b"\xfb\x2c\x01\x02\x01a\x01",
        &[0x22; 32],
        b"\x05\x03\x04\x00\xfb\xfb\x00\x04gone\x00",
    ]
    .concat();
    let table = Table::new_sync().insert("a".into(), entry);
    assert_eq!(index::encode(&names, &table).unwrap(), golden);
    let mut read = Table::new_sync().insert("gone".into(), entry);
    assert_eq!(*index::apply(&golden, &mut read).unwrap(), names);
    assert!(read == table);
}

#[test]
fn huge_count_in_an_index_is_refused_without_allocating_it() {
    let huge = b"\xfd\xff\xff\xff\xff\x01\0\0\0";
    for middle in [&b""[..], b"\0", b"\0\x01"] {
        let bytes = [&b"SKEEPIDX\x01\0\0\0"[..], middle, huge].concat();
        assert!(matches!(
            index::apply(&bytes, &mut Table::new_sync()),
            Err(Unreadable::Malformed(_))
        ));
    }
}

#[test]
fn current_records_rewinds_and_what_ranks_agreed_on() {
    let lists =
        r#""generations":[],"rewinds":[{"timeline":1,"to":3}],"agreed":[3,2],"pinned":[2]}"#;
    let current = Current {
        version: Format::default(),
        timeline: 1,
        rewinds: vec![crate::store::Rewound { timeline: 1, to: 3 }],
        agreed: vec![3, 2],
        pinned: vec![2],
        generations: Vec::new(),
    };
    let bytes = current.encode().unwrap();
    assert!(String::from_utf8_lossy(&bytes).contains(lists));
    assert_eq!(Current::decode(&bytes), Ok(current));
}
