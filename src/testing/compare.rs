//! Where two generations differ, in their states and their artifacts.
//!
//! Maps are compared key by key, in any order: a `HashMap` lists its keys differently in each
//! process. An order that matters to a job shows in the values that it leads to.

use std::collections::BTreeSet;

use crate::checkpoint::job::state_at;
use crate::state::{Value, codec};
use crate::store::{History, Parts, Table};
use crate::{Difference, Digest, Result};

/// The most characters of one value that a difference holds.
const SHOWN: usize = 120;

/// The records of the Python package's random generators, and the map of its global ones.
const GENERATORS: &str = "python.Random torch.Generator numpy.Generator numpy.RandomState \
                          numpy.MT19937 numpy.PCG64 numpy.PCG64DXSM numpy.Philox numpy.SFC64";
const GLOBAL_GENERATORS: &str = r#"state["__stepkeep__"]["rng"]["#;

/// Compares two generations, each given as a history and a cursor. The first is the `stored`
/// side of each difference. Artifacts are compared by digest, and states are read only if their
/// digests differ.
pub(crate) fn generations(sides: [(&History, u64); 2]) -> Result<Vec<Difference>> {
    let [a, b] = sides.map(|(history, cursor)| history.outline(cursor));
    let (a, b) = (a?, b?);
    let mut found = Vec::new();
    if a.manifest.continuation != b.manifest.continuation {
        let [a, b] = sides.map(|(history, cursor)| state_at(history, cursor, Parts::Read));
        values("state", [Some(&a?), Some(&b?)], &mut found);
    }
    found.extend(artifacts([&a.table, &b.table]));
    Ok(found)
}

/// The artifacts that differ, earliest step first.
pub(crate) fn artifacts(tables: [&Table; 2]) -> Vec<Difference> {
    let mut found = Vec::new();
    let names: BTreeSet<_> = tables.into_iter().flat_map(Table::keys).collect();
    let mut names = Vec::from_iter(names);
    names.sort_by_cached_key(|name| tables.iter().filter_map(|t| Some(t.get(*name)?.step)).min());
    for name in names {
        let sides = tables.map(|table| table.get(name).map(|entry| entry.at.content));
        if sides[0] != sides[1] {
            let [a, b] = sides.map(|side| side.map(|c| bulk(c.len, c.digest)));
            found.push(Difference::new(format!("artifacts[{name:?}]"), a, b));
        }
    }
    found
}

/// Adds each deepest path at which the sides differ. A generator counts as one value, since one
/// draw can change hundreds of its words.
fn values(path: &str, sides: [Option<&Value>; 2], found: &mut Vec<Difference>) {
    use Value::{List, Map, Record, Tuple};
    match sides {
        [a, b] if a == b => {}
        [Some(a), Some(b)] if is_generator(path, a) && is_generator(path, b) => {
            let [a, b] = [a, b].map(|side| {
                let digest = Digest::of(&encoding(side).unwrap_or_default().concat());
                Some(format!("a generator with digest {digest:.12}"))
            });
            found.push(Difference::new(path, a, b));
        }
        [Some(Map(a)), Some(Map(b))] => {
            let added = b.iter().filter(|(key, _)| a.get(*key).is_none());
            for (key, _) in a.iter().chain(added) {
                values(&format!("{path}[{key}]"), [a.get(key), b.get(key)], found);
            }
        }
        [Some(List(a)), Some(List(b))] | [Some(Tuple(a)), Some(Tuple(b))] if a.len() == b.len() => {
            items(path, a, b, found);
        }
        [Some(Record(a)), Some(Record(b))] if a.name() == b.name() => {
            values(path, [Some(a.value()), Some(b.value())], found);
        }
        _ => {
            let [a, b] = sides.map(|side| side.map(describe));
            found.push(Difference::new(path, a, b));
        }
    }
}

fn is_generator(path: &str, value: &Value) -> bool {
    let name = value.as_record().map(|record| record.name());
    path.starts_with(GLOBAL_GENERATORS) || GENERATORS.split(' ').any(|known| Some(known) == name)
}

/// Compares sequences of one length.
fn items(path: &str, a: &[Value], b: &[Value], found: &mut Vec<Difference>) {
    let before = found.len();
    for (index, (a, b)) in a.iter().zip(b).enumerate() {
        values(&format!("{path}[{index}]"), [Some(a), Some(b)], found);
    }
    if found.len() > before && sorted(a) == sorted(b) {
        // A set is stored as a list, and a line for each of its items would hide the cause.
        found.truncate(before);
        let sides = [
            format!("{} items", a.len()),
            "the same items in another order".into(),
        ];
        let [a, b] = sides.map(Some);
        found.push(Difference::new(path, a, b));
    }
}

/// The encodings of the items, which stand for them in a comparison that ignores their order.
fn sorted(items: &[Value]) -> Vec<Option<Vec<bytes::Bytes>>> {
    let mut encodings: Vec<_> = items.iter().map(encoding).collect();
    encodings.sort_unstable();
    encodings
}

fn encoding(value: &Value) -> Option<Vec<bytes::Bytes>> {
    let codec::Encoded { body, parts } = codec::encode(value).ok()?;
    let parts = parts.into_iter().map(crate::sys::stream::Part::in_memory);
    body.into_iter().map(Some).chain(parts).collect()
}

/// A value in a few words. Bulk data is shown by its digest.
fn describe(value: &Value) -> String {
    let data = |bytes: &[u8]| bulk(bytes.len() as u64, Digest::of(bytes));
    match value {
        Value::Null => "null".into(),
        Value::Float(float) if float.is_nan() => format!("NaN ({:#x})", float.to_bits()),
        Value::Str(text) if text.len() > SHOWN => format!("a string of {}", data(text.as_bytes())),
        Value::Bytes(bytes) => data(bytes),
        Value::List(items) | Value::Tuple(items) => format!("{} of {}", value.kind(), items.len()),
        Value::Map(map) => format!("a map of {}", map.len()),
        Value::Device(device) => device.to_string(),
        Value::Record(record) => format!("a record {:?}", record.name()),
        Value::Tensor(tensor) => {
            let (dtype, shape, device) = (tensor.dtype(), tensor.shape(), tensor.device());
            let order = match tensor.order() {
                order if order.is_sorted() => String::new(),
                order => format!(" in order {order:?}"),
            };
            let data = data(tensor.bytes());
            format!("{dtype} {shape:?}{order} on {device}, {data}")
        }
        plain => format!("{plain:?}"),
    }
}

fn bulk(len: u64, digest: Digest) -> String {
    format!("{len} bytes with digest {digest:.12}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tensor;
    use crate::state::Record;

    fn paths(a: impl Into<Value>, b: impl Into<Value>) -> Vec<String> {
        let mut found = Vec::new();
        values("state", [Some(&a.into()), Some(&b.into())], &mut found);
        assert!(found.iter().all(|d| d.stored() != d.current()), "{found:?}");
        found.iter().map(|d| d.path().to_owned()).collect()
    }

    fn map<const N: usize>(entries: [(&str, i32); N]) -> Value {
        Value::Map(entries.into_iter().collect())
    }

    #[test]
    fn keys_that_changed_went_or_came_are_named_and_their_order_is_not() {
        let before = map([("same", 1), ("changed", 2), ("gone", 3)]);
        let after = map([("new", 4), ("changed", 5), ("same", 1)]);
        assert_eq!(
            paths(before, after),
            [r#"state["changed"]"#, r#"state["gone"]"#, r#"state["new"]"#]
        );
        assert!(paths(map([("a", 1), ("b", 2)]), map([("b", 2), ("a", 1)])).is_empty());
    }

    #[test]
    fn path_leads_through_records_and_sequences() {
        let tree = |n| Record::new("r", Value::Tuple(vec![0.into(), map([("k", n)])]));
        assert_eq!(paths(tree(1), tree(2)), [r#"state[1]["k"]"#]);
    }

    #[test]
    fn generator_is_one_difference() {
        let state = |word: i32| {
            let words = Value::Tuple(vec![word.into(); 625]);
            let of = |key: &str, value: Value| Value::Map([(key, value)].into_iter().collect());
            let own = Record::new("python.Random", words.clone()).into();
            let entries = [
                ("own", own),
                ("__stepkeep__", of("rng", of("random", words))),
            ];
            Value::Map(entries.into_iter().collect())
        };
        let global = r#"state["__stepkeep__"]["rng"]["random"]"#;
        assert_eq!(paths(state(1), state(2)), [r#"state["own"]"#, global]);
    }

    #[test]
    fn values_that_look_alike_are_told_apart() {
        let square = || Tensor::from_vec([2, 2], vec![0_u8; 4]).unwrap();
        let long = |end| Value::from(format!("{end:>500}"));
        let pairs: [(Value, Value); 8] = [
            (0.0.into(), (-0.0).into()),
            (f64::NAN.into(), (-f64::NAN).into()),
            (1.into(), 1.0.into()),
            (long(1), long(2)),
            (Value::List(vec![]), Value::Tuple(vec![])),
            (vec![Value::Null].into(), vec![Value::Null; 2].into()),
            (square().into(), square().with_order([1, 0]).unwrap().into()),
            (
                Record::new("a", Value::Null).into(),
                Record::new("b", Value::Null).into(),
            ),
        ];
        for (a, b) in pairs {
            assert_eq!(paths(a, b), ["state"]);
        }
    }
}
