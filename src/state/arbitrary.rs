//! Generated trees and tensors for the tests.

use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::{DType, Device, Key, Record, Tensor, Value};

/// Settings that give the same cases on every run.
pub(super) fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..Config::default()
    }
}

fn device() -> impl Strategy<Value = Device> {
    select(&["cpu", "cuda:0", "cuda:300", "mps"]).prop_map(|tag| tag.parse().unwrap())
}

pub(super) fn tensor() -> impl Strategy<Value = Tensor> {
    (select(DType::ALL), vec(0..5_usize, 0..5))
        .prop_filter_map("whole bytes", |(dtype, shape)| {
            let bits = dtype.bits() * shape.iter().product::<usize>();
            bits.is_multiple_of(8).then_some((dtype, shape, bits / 8))
        })
        .prop_flat_map(|(dtype, shape, len)| {
            let order = Just(Vec::from_iter(0..shape.len())).prop_shuffle();
            (order, device(), any::<u64>()).prop_map(move |(order, device, seed)| {
                let mut data = vec![0; len];
                fastrand::Rng::with_seed(seed).fill(&mut data);
                let tensor = Tensor::from_bytes(dtype, shape.clone(), data).unwrap();
                tensor.with_order(order).unwrap().with_device(device)
            })
        })
}

fn key() -> impl Strategy<Value = Key> {
    prop_oneof![
        ".{0,6}".prop_map(Key::from),
        any::<bool>().prop_map(Key::from),
        any::<i16>().prop_map(Key::from),
        any::<i128>().prop_map(Key::from),
        any::<u128>().prop_map(Key::from),
    ]
}

pub(super) fn value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        1 => Just(Value::Null),
        3 => key().prop_map(Value::from),
        1 => any::<u64>().prop_map(|bits| f64::from_bits(bits).into()),
        1 => any::<u64>().prop_map(|bits| f64::from_bits(bits | f64::INFINITY.to_bits()).into()),
        1 => vec(any::<u8>(), 0..9).prop_map(|bytes| Bytes::from(bytes).into()),
        1 => device().prop_map(Value::from),
        2 => tensor().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 40, 5, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..5).prop_map(Value::List),
            vec(inner.clone(), 0..5).prop_map(Value::Tuple),
            vec((key(), inner.clone()), 0..5).prop_map(|e| Value::Map(e.into_iter().collect())),
            inner.clone().prop_map(|v| Value::List(vec![v.clone(), v])),
            (".{0,6}", inner).prop_map(|(name, value)| Record::new(name, value).into()),
        ]
    })
}

/// `depth` containers of every kind, one inside another.
pub(super) fn nested(depth: usize) -> Value {
    (0..depth).fold(Value::Null, |inner, level| match level % 4 {
        0 => Value::List(vec![inner]),
        1 => Value::Tuple(vec![inner]),
        2 => Value::Map([("k", inner)].into_iter().collect()),
        _ => Record::new("r", inner).into(),
    })
}
