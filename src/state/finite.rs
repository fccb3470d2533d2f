//! Looking for NaN and infinity.

use super::place::{Place, Step};
use super::{DType, Value};
use crate::Result;
use crate::error::AbortCheck;

/// Refuses a tree that holds NaN or infinity, naming the first place.
pub(crate) fn check_finite(tree: &Value, abort: AbortCheck) -> Result<()> {
    check(tree, &Place::root("state"), abort)
}

fn check(value: &Value, place: &Place, abort: AbortCheck) -> Result<()> {
    let refuse = |what| {
        Err(place.error(format_args!(
            "{what}, so check_finite refuses the commit; earlier checkpoints are kept, so fix \
             the cause and run the job again"
        )))
    };
    match value {
        Value::Float(float) if !float.is_finite() => refuse(format!("is {float}")),
        Value::Tensor(tensor) => {
            let (dtype, shape) = (tensor.dtype(), tensor.shape());
            (tensor.pieces()).try_for_each(|piece| match is_finite(dtype, &piece?) {
                true => abort(),
                false => refuse(format!("the {dtype} {shape:?} tensor has NaN or infinity")),
            })
        }
        Value::List(items) | Value::Tuple(items) => (items.iter().enumerate())
            .try_for_each(|(index, item)| check(item, &place.child(Step::Index(index)), abort)),
        Value::Map(map) => (map.iter())
            .try_for_each(|(key, item)| check(item, &place.child(Step::Key(key)), abort)),
        Value::Record(record) => check(record.value(), &place.child(Step::Inside), abort),
        _ => Ok(()),
    }
}

fn is_finite(dtype: DType, bytes: &[u8]) -> bool {
    // The exponent lies in the top two bytes, and is all ones in NaN and infinity.
    match dtype {
        DType::F16 => none_has::<2>(bytes, 0x7c00),
        DType::BF16 => none_has::<2>(bytes, 0x7f80),
        DType::F32 | DType::C64 => none_has::<4>(bytes, 0x7f80),
        DType::F64 | DType::C128 => none_has::<8>(bytes, 0x7ff0),
        DType::F8E5M2 => none(bytes.iter().map(|byte| byte & 0x7c == 0x7c)),
        // These have no infinity, and one or two patterns for NaN.
        DType::F8E4M3 => none(bytes.iter().map(|byte| byte & 0x7f == 0x7f)),
        DType::F8E8M0 => !bytes.contains(&0xff),
        DType::F8E4M3Fnuz | DType::F8E5M2Fnuz => !bytes.contains(&0x80),
        _ => true,
    }
}

fn none_has<const WIDTH: usize>(bytes: &[u8], exponent: u16) -> bool {
    let top = |element: &[u8; WIDTH]| u16::from_le_bytes([element[WIDTH - 2], element[WIDTH - 1]]);
    none(
        bytes
            .as_chunks()
            .0
            .iter()
            .map(|element| top(element) & exponent == exponent),
    )
}

/// It does not stop early, so that the loop can use vector instructions.
fn none(flags: impl Iterator<Item = bool>) -> bool {
    !flags.fold(false, |any, flag| any | flag)
}
