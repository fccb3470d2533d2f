use proptest::prelude::*;
use safetensors::SafeTensors;

use super::*;
use crate::state::arbitrary::{self, seeded};

fn named<const N: usize>(tensors: [(&str, &Tensor); N]) -> Vec<(String, Tensor)> {
    tensors.map(|(n, t)| (n.to_owned(), t.clone())).into()
}

fn with_header(header: &str, data: &[u8]) -> Vec<u8> {
    [
        &(header.len() as u64).to_le_bytes(),
        header.as_bytes(),
        data,
    ]
    .concat()
}

/// Finds each element of the row-major result by its coordinates.
fn slow_row_major(tensor: &Tensor) -> Vec<u8> {
    let (shape, width) = (tensor.shape(), tensor.dtype().bits() / 8);
    let mut result = Vec::new();
    for position in 0..shape.iter().product() {
        let coordinate = |d: usize| position / shape[d + 1..].iter().product::<usize>() % shape[d];
        let at = (tensor.order().iter()).fold(0, |at, &d| at * shape[d] + coordinate(d));
        result.extend(&tensor.bytes()[at * width..][..width]);
    }
    result
}

#[test]
fn the_file_is_pinned_and_ignores_the_order_given() {
    let byte = Tensor::from_vec([1], vec![9_u8]).unwrap();
    let word = Tensor::from_vec([], vec![1_i32]).unwrap();
    let header = concat!(
        r#"{"z":{"dtype":"I32","shape":[],"data_offsets":[0,4]},"#,
        r#""a":{"dtype":"U8","shape":[1],"data_offsets":[4,5]},"#,
        r#""b":{"dtype":"U8","shape":[1],"data_offsets":[5,6]}}   "#
    );
    let mut tensors = named([("b", &byte), ("z", &word), ("a", &byte)]);
    for _ in 0..2 {
        let segments = encode(&tensors).unwrap();
        assert_eq!(segments.concat(), with_header(header, &[1, 0, 0, 0, 9, 9]));
        assert_eq!(segments[1].as_ptr(), word.bytes().as_ptr());
        tensors.reverse();
    }
}

#[test]
fn every_dtype_reads_back_here_and_in_the_safetensors_crate() {
    let dtypes = DType::ALL.iter().filter(|&&dtype| dtype != DType::C128);
    let mut tensors = Vec::from_iter(dtypes.map(|&dtype| {
        let data = vec![dtype.number(); dtype.bits()];
        (
            dtype.to_string(),
            Tensor::from_bytes(dtype, [2, 4], data).unwrap(),
        )
    }));
    let file = encode(&tensors).unwrap().concat();
    let theirs = SafeTensors::deserialize(&file).unwrap();
    for (name, tensor) in &tensors {
        let view = theirs.tensor(name).unwrap();
        assert_eq!(&view.dtype().to_string(), name);
        assert_eq!(
            (view.shape(), view.data()),
            (tensor.shape(), tensor.bytes())
        );
    }
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    assert_eq!(decode(&file).unwrap(), tensors);
}

#[test]
fn a_file_from_the_safetensors_crate_gives_writable_tensors() {
    let view = safetensors::tensor::TensorView::new(Dtype::U16, vec![1], &[1, 2]).unwrap();
    let notes = [("format".to_owned(), "pt".to_owned())].into();
    let file = safetensors::serialize([("w", view)], Some(notes)).unwrap();
    let (name, mut tensor) = decode(&file).unwrap().remove(0);
    let address = tensor.bytes().as_ptr();
    assert_eq!(
        (&*name, tensor.as_slice::<u16>().unwrap()),
        ("w", &[0x0201][..])
    );
    assert_eq!(tensor.bytes_mut().unwrap().as_ptr(), address);
}

#[test]
fn a_file_may_hold_no_tensors_or_empty_ones() {
    let empty = Tensor::from_vec([0, 2], Vec::<f32>::new()).unwrap();
    for tensors in [vec![], named([("a", &empty), ("b", &empty)])] {
        let file = encode(&tensors).unwrap().concat();
        assert_eq!(
            SafeTensors::deserialize(&file).unwrap().len(),
            tensors.len()
        );
        assert_eq!(decode(&file).unwrap(), tensors);
    }
}

#[test]
fn what_the_format_cannot_hold_is_refused() {
    let plain = Tensor::from_vec([], vec![1_u8]).unwrap();
    let complex = Tensor::from_bytes(DType::C128, [], vec![0; 16]).unwrap();
    let packed = Tensor::from_bytes(DType::F4, [2, 2], vec![0; 2]).unwrap();
    let packed = packed.with_order([1, 0]).unwrap();
    for (tensors, expected) in [
        (
            named([("a", &plain), ("a", &packed)]),
            "\"a\" appears twice",
        ),
        (named([("__metadata__", &plain)]), "reserves"),
        (named([("c", &complex)]), "\"c\" is C128"),
        (named([("p", &packed)]), "\"p\" is not row-major"),
    ] {
        let message = encode(&tensors).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn damaged_files_are_refused() {
    let tensor = Tensor::from_vec([2], vec![1_u8, 2]).unwrap();
    let file = encode(&named([("a", &tensor)])).unwrap().concat();
    for len in 0..file.len() {
        assert!(decode(&file[..len]).is_err(), "cut to {len}");
    }
    assert!(decode(&[&file[..], &[0]].concat()).is_err());
    assert!(decode(&[0xff; 16]).is_err());

    // Lengths that add up to just below 2^64.
    let len = u64::MAX / 8;
    let entries = Vec::from_iter((0..8).map(|i| {
        let (start, end) = (i * len, (i + 1) * len);
        format!(r#""{i}":{{"dtype":"U8","shape":[{len}],"data_offsets":[{start},{end}]}}"#)
    }));
    assert!(decode(&with_header(&format!("{{{}}}", entries.join(",")), &[])).is_err());
}

#[test]
fn a_matrix_of_several_tiles_is_transposed() {
    let tensor = Tensor::from_vec([70, 33], Vec::from_iter(0..70 * 33_u32)).unwrap();
    let tensor = tensor.with_order([1, 0]).unwrap();
    let read = decode(&encode(&named([("m", &tensor)])).unwrap().concat()).unwrap();
    assert_eq!(read[0].1.as_slice::<u32>().unwrap()[..3], [0, 70, 140]);
    assert_eq!(read[0].1.bytes(), slow_row_major(&tensor));
}

proptest! {
    #![proptest_config(seeded(600))]

    #[test]
    fn any_order_is_stored_row_major(tensor in arbitrary::tensor()) {
        prop_assume!((8..=64).contains(&tensor.dtype().bits()));
        let file = encode(&named([("t", &tensor)])).unwrap().concat();
        let view = SafeTensors::deserialize(&file).unwrap().tensor("t").unwrap();
        prop_assert_eq!(view.shape(), tensor.shape());
        prop_assert_eq!(view.data(), slow_row_major(&tensor));
    }
}

fn encode(tensors: &[(String, Tensor)]) -> Result<Vec<Bytes>> {
    let parts = super::encode(tensors, &|| Ok(()))?.into_iter();
    Ok(parts.map(|part| part.in_memory().unwrap()).collect())
}
