//! Encodes the descriptors of bulk tensor copies.

use lltm_protocol::{MOST_DIMENSIONS, TensorAxis, TensorElement, TensorMap};

use super::{
    journal,
    pointers::{In, Out},
    status::{Result, Status},
};

/// `CUtensorMap`.
type Words = [u64; 16];

/// The driver's status does not say which argument was wrong.
fn store(map: TensorMap, words: &Out<Words>) -> Result {
    if let Some(defect) = map.defect() {
        journal::say_once(&format!("a tensor map is refused, as on a card: {defect}"));
        return Err(Status::InvalidValue);
    }
    words.set(map.to_words())
}

fn narrowed<T: TryFrom<u64>>(value: impl Into<u64>) -> Result<T> {
    T::try_from(value.into()).map_err(|_| Status::InvalidValue)
}

export! {
    fn cuTensorMapEncodeTiled(
        words: Out<Words>,
        element: u32,
        rank: u32,
        address: u64,
        sizes: In<u64>,
        strides: In<u64>,
        box_sizes: In<u32>,
        steps: In<u32>,
        interleave: u32,
        swizzle: u32,
        _promotion: u32,
        fill: u32,
    ) {
        let mut axes = [TensorAxis::default(); MOST_DIMENSIONS];
        for (index, axis) in axes.iter_mut().enumerate().take(rank as usize) {
            *axis = TensorAxis {
                size: narrowed(sizes.at(index)?)?,
                box_size: narrowed(box_sizes.at(index)?)?,
                step: narrowed(steps.at(index)?)?,
                stride: index.checked_sub(1).map_or(Ok(0), |outer| strides.at(outer))?,
            };
        }
        let map = TensorMap {
            address,
            rank: narrowed(rank)?,
            axes,
            element: TensorElement::numbered(element).ok_or_else(|| journal::unsupported("tensor maps of packed types"))?,
            interleave: narrowed(interleave)?,
            swizzle: narrowed(swizzle)?,
            fills_with_nan: fill != 0,
        };
        store(map, &words)
    }

    fn cuTensorMapReplaceAddress(words: Out<Words>, address: u64) {
        store(TensorMap { address, ..TensorMap::from_words(words.get()?) }, &words)
    }
}
