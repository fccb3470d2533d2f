use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::limits::{NAME_BYTES, NESTING, SMALL_BYTES};
use crate::state::arbitrary::{self, nested, seeded};
use crate::state::{Device, Map, Record, Tensor, Value};
use crate::sys::buffer::Buffer;

fn in_memory(parts: &[Part]) -> Vec<Bytes> {
    let bytes = |part: &Part| part.clone().in_memory().unwrap();
    parts.iter().map(bytes).collect()
}

fn buffers(parts: &[Bytes]) -> Vec<Buffer> {
    parts.iter().map(|p| Buffer::copy_of(p).unwrap()).collect()
}

fn round_trip(value: &Value) -> Value {
    let encoded = encode(value).unwrap();
    decode(&encoded.body.concat(), buffers(&in_memory(&encoded.parts))).unwrap()
}

fn filled(len: usize) -> Tensor {
    Tensor::from_vec([len], vec![7_u8; len]).unwrap()
}

fn tensors(list: &Value) -> Vec<&Tensor> {
    let items = list.as_slice().unwrap();
    items.iter().filter_map(Value::as_tensor).collect()
}

#[test]
fn every_kind_of_node_has_pinned_bytes() {
    let small = Tensor::from_vec([1, 2], vec![1_u16, 2]).unwrap();
    let small = small.with_order([1, 0]).unwrap();
    let value = Value::List(vec![
        Value::Null,
        300.into(),
        (-2).into(),
        u128::MAX.into(),
        (-0.0).into(),
        Bytes::from("ab").into(),
        Value::Tuple(vec![Device::cuda(1).into()]),
        Map::from_iter([("k", true)]).into(),
        small.clone().into(),
        Record::new("r", small.into()).into(),
        filled(SMALL_BYTES).into(),
    ]);
    let golden = [
        &[16, 7, 11][..],
        &[0],
        &[2, 251, 0x2c, 0x01],
        &[3, 1],
        &[2, 254],
        &[0xff; 16],
        &[4, 0, 0, 0, 0, 0, 0, 0, 0x80],
        &[6, 0, 2],
        b"\x08\x01\x0a\x06cuda:1",
        b"\x09\x01\x05\x01k\x01\x01",
        b"\x0b\x03\x02\x01\x02\x02\x01\x00\x03cpu\x00\x04",
        b"\x0d\x01r\x0c\x00",
        b"\x0b\x01\x01\xfc\x00\x00\x04\x00\x01\x00\x03cpu\x01\x00",
        b"ab\x01\x00\x02\x00",
    ]
    .concat();
    let encoded = encode(&value).unwrap();
    assert_eq!(encoded.body.concat(), golden);
    assert_eq!(
        decode(&golden, buffers(&in_memory(&encoded.parts))).unwrap(),
        value
    );
}

#[test]
fn extreme_integers_survive() {
    let value = Value::List(vec![i128::MIN.into(), (-1).into(), 0.into()]);
    assert_eq!(round_trip(&value), value);
}

#[test]
fn data_is_shared_on_the_way_out_and_moved_on_the_way_in() {
    let (small, large) = (filled(SMALL_BYTES - 1), filled(SMALL_BYTES));
    let blob = Bytes::from(vec![1; SMALL_BYTES]);
    let items = vec![
        small.clone().into(),
        large.clone().into(),
        blob.clone().into(),
    ];
    let encoded = encode(&Value::List(items)).unwrap();
    let addresses = |all: &[Bytes]| Vec::from_iter(all.iter().map(|bytes| bytes.as_ptr()));
    assert_eq!(addresses(&encoded.body[1..]), [small.bytes().as_ptr()]);
    assert_eq!(
        addresses(&in_memory(&encoded.parts)),
        [large.bytes().as_ptr(), blob.as_ptr()]
    );

    let parts = buffers(&in_memory(&encoded.parts));
    let (first, second) = (parts[0].as_ptr(), parts[1].as_ptr());
    let restored = decode(&encoded.body.concat(), parts).unwrap();
    let (_, mut large, blob): (Tensor, Tensor, Value) = crate::state::from_value(restored).unwrap();
    assert_eq!(large.bytes_mut().unwrap().as_ptr(), first);
    assert_eq!(blob.as_bytes().unwrap().as_ptr(), second);
}

#[test]
fn the_same_tensor_stays_one_and_equal_tensors_stay_two() {
    for (len, parts) in [(0, 0), (4, 0), (SMALL_BYTES, 2)] {
        let (a, b) = (filled(len), filled(len));
        let value = Value::List([a.clone(), b.clone(), b, a].map(Value::from).into());
        assert_eq!(encode(&value).unwrap().parts.len(), parts);
        let restored = round_trip(&value);
        let t = tensors(&restored);
        assert!(t[0].ptr_eq(t[3]) && t[1].ptr_eq(t[2]) && !t[0].ptr_eq(t[1]));
    }
}

#[test]
fn limits_hold_on_writing() {
    assert_eq!(round_trip(&nested(NESTING)), nested(NESTING));
    let refusal = |value: Value| encode(&value).err().unwrap().to_string();
    assert!(refusal(nested(NESTING + 1)).contains("limit of 128"));
    let record = Record::new("n".repeat(NAME_BYTES + 1), Value::Null);
    let message = refusal(Map::from_iter([("a", record)]).into());
    assert!(message.starts_with(r#"state["a"]: a record's name has 4097 bytes"#));
}

#[test]
fn each_malformation_is_named() {
    let tensor = |dtype, shape: &[usize], order: &[usize], device: &'static str| {
        Node::Tensor(Box::new(TensorNode {
            dtype,
            shape: shape.into(),
            order: order.into(),
            device: device.into(),
            data: Data::Inline(1),
        }))
    };
    let part = |position| Node::Bytes(Data::Part(position));
    let (key, long) = (|| Node::Str("k"), "n".repeat(NAME_BYTES + 1));
    let deep = (0..200_000).map(|_| Node::List(1)).collect();
    let cases = [
        (vec![], "ends inside its tree"),
        (vec![Node::List(u64::MAX)], "ends inside its tree"),
        (vec![Node::Null, Node::Null], "after the end of its tree"),
        (deep, "nesting above the limit"),
        (vec![Node::Negative(1 << 127)], "out of range"),
        (vec![Node::Map(1), Node::Float(1.0)], "a float as a key"),
        (vec![Node::Map(2), key(), key(), key(), key()], "key twice"),
        (vec![Node::Record(&long), Node::Null], "record name"),
        (vec![Node::Same(0)], "unknown tensor 0"),
        (vec![Node::Device("GPU 0".into())], "malformed device"),
        (vec![Node::Bytes(Data::Inline(usize::MAX))], "past the end"),
        (vec![Node::Bytes(Data::Inline(1))], "no node names"),
        (vec![part(0)], "no node names"),
        (vec![part(1)], "part 1"),
        (vec![Node::List(2), part(0), part(0)], "part 0"),
        (vec![tensor(200, &[], &[], "cpu")], "unknown dtype 200"),
        (vec![tensor(1, &[1 << 40], &[0], "cpu")], "bytes, not 1"),
        (vec![tensor(1, &[1], &[1], "cpu")], "the order [1]"),
        (vec![tensor(1, &[1], &[0], "")], "malformed device"),
    ];
    for (nodes, expected) in cases {
        let mut body = Vec::new();
        crate::wire::encode(&nodes, &mut body).unwrap();
        body.push(0);
        let problem = decode(&body, buffers(&[Bytes::from("part")])).unwrap_err();
        assert!(problem.contains(expected), "{problem}; wanted {expected}");
    }
}

#[test]
fn a_length_beyond_the_input_is_refused() {
    let huge = [253, 0, 0, 0, 0, 4, 0, 0, 0];
    // Of the table, a string, a device and a shape.
    for start in [&[][..], &[1, 5], &[1, 10], &[1, 11, 1]] {
        let problem = decode(&[start, &huge].concat(), vec![]).unwrap_err();
        assert!(problem.contains("UnexpectedEnd"), "{problem}");
    }
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn any_tree_comes_back_and_encodes_alike(value in arbitrary::value()) {
        let restored = round_trip(&value);
        prop_assert_eq!(encode(&restored).unwrap().body, encode(&value).unwrap().body);
        prop_assert_eq!(restored, value);
    }

    #[test]
    fn any_cut_is_refused(value in arbitrary::value(), cut: Index) {
        let body = encode(&value).unwrap().body.concat();
        prop_assert!(decode(&body[..cut.index(body.len())], vec![]).is_err());
    }

    #[test]
    fn a_mutated_body_is_refused_or_is_a_valid_tree(value in arbitrary::value(), seed: u64) {
        let original = encode(&value).unwrap().body.concat();
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..40 {
            let mut body = original.clone();
            for _ in 0..rng.usize(1..4) {
                let at = rng.usize(..body.len());
                // Small numbers are node kinds, and large ones begin long integers.
                body[at] = [rng.u8(..), rng.u8(..14), rng.u8(250..)][rng.usize(..3)];
            }
            if let Ok(tree) = decode(&body, vec![]) {
                prop_assert_eq!(round_trip(&tree), tree);
            }
        }
    }
}
