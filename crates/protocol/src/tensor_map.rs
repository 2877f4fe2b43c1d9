//! The descriptor of a bulk tensor copy. Its 128 bytes are opaque to programs, so the layout is the emulator's own.

/// The most dimensions of a tensor.
pub const MOST_DIMENSIONS: usize = 5;

/// The type of a tensor's elements, in the order of the driver's `CUtensorMapDataType`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
#[allow(missing_docs, reason = "they are PTX's types")]
pub enum TensorElement {
    #[default]
    U8,
    U16,
    U32,
    S32,
    U64,
    S64,
    F16,
    F32,
    F64,
    Bf16,
    F32Ftz,
    Tf32,
    Tf32Ftz,
}

impl TensorElement {
    /// By the driver's number.
    pub fn numbered(number: u32) -> Option<Self> {
        use TensorElement::*;
        [U8, U16, U32, S32, U64, S64, F16, F32, F64, Bf16, F32Ftz, Tf32, Tf32Ftz].get(number as usize).copied()
    }

    /// The size of one.
    pub fn bytes(self) -> u32 {
        match self {
            Self::U8 => 1,
            Self::U16 | Self::F16 | Self::Bf16 => 2,
            Self::U64 | Self::S64 | Self::F64 => 8,
            Self::U32 | Self::S32 | Self::F32 | Self::F32Ftz | Self::Tf32 | Self::Tf32Ftz => 4,
        }
    }
}

/// One dimension of a tensor, and of the box that a copy moves.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TensorAxis {
    /// In elements.
    pub size: u32,
    /// In elements.
    pub box_size: u16,
    /// A copy takes every so many elements.
    pub step: u16,
    /// In bytes. The first axis has none.
    pub stride: u64,
}

/// What `cuTensorMapEncodeTiled` and `tensormap.replace` fill in.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct TensorMap {
    /// Of the tensor's first element.
    pub address: u64,
    /// How many axes are used.
    pub rank: u8,
    /// The innermost first.
    pub axes: [TensorAxis; MOST_DIMENSIONS],
    /// Their type.
    pub element: TensorElement,
    /// 0 for none.
    pub interleave: u8,
    /// 0 for none, and else the span is `16 << swizzle` bytes.
    pub swizzle: u8,
    /// Elements outside the tensor are read as NaN, and not as zero.
    pub fills_with_nan: bool,
}

impl TensorMap {
    /// The second word is left out, since CUTLASS clears one of its bits to avoid a fault of NVIDIA's driver.
    const FIRST_AXIS_WORD: usize = 3;

    /// As it lies in memory.
    pub fn to_words(self) -> [u64; 16] {
        let mut words = [0; 16];
        words[0] = self.address;
        let Self { rank, element, interleave, swizzle, fills_with_nan, .. } = self;
        words[2] = u64::from_le_bytes([rank, element as u8, interleave, swizzle, fills_with_nan.into(), 0, 0, 0]);
        for (pair, axis) in words[Self::FIRST_AXIS_WORD..].chunks_exact_mut(2).zip(self.axes) {
            pair[0] = u64::from(axis.size) << 32 | u64::from(axis.box_size) << 16 | u64::from(axis.step);
            pair[1] = axis.stride;
        }
        words
    }

    /// Any words give one, which may make no sense.
    pub fn from_words(words: [u64; 16]) -> Self {
        let [rank, element, interleave, swizzle, fills_with_nan, ..] = words[2].to_le_bytes();
        let axes = std::array::from_fn(|axis| {
            let sizes = words[Self::FIRST_AXIS_WORD + 2 * axis];
            let stride = words[Self::FIRST_AXIS_WORD + 2 * axis + 1];
            TensorAxis { size: (sizes >> 32) as u32, box_size: (sizes >> 16) as u16, step: sizes as u16, stride }
        });
        let element = TensorElement::numbered(element.into()).unwrap_or_default();
        Self { address: words[0], rank, axes, element, interleave, swizzle, fills_with_nan: fills_with_nan != 0 }
    }

    /// Why a card would refuse it, if it would.
    pub fn defect(&self) -> Option<&'static str> {
        let Some(axes @ [inner, outer @ ..]) = self.axes.get(..self.rank.into()) else {
            return Some("its rank is not from 1 to 5");
        };
        let inner_bytes = u32::from(inner.box_size) * self.element.bytes();
        let is_float = self.element as u8 >= TensorElement::F16 as u8;
        let defects = [
            (!self.address.is_multiple_of(16), "its address is no multiple of 16"),
            (axes.iter().any(|axis| axis.size == 0), "a size is 0"),
            (axes.iter().any(|axis| !(1..=256).contains(&axis.box_size)), "a size of its box is not from 1 to 256"),
            (axes.iter().any(|axis| !(1..=8).contains(&axis.step)), "an element stride is not from 1 to 8"),
            (outer.iter().any(|axis| axis.stride % 16 != 0 || axis.stride >> 40 != 0), "a stride is no multiple of 16"),
            (self.interleave == 0 && !inner_bytes.is_multiple_of(16), "its box's rows are no multiple of 16 bytes"),
            (self.swizzle > 3, "its swizzle is unknown"),
            (
                self.interleave == 0 && self.swizzle != 0 && inner_bytes > 16 << (self.swizzle % 4),
                "its box's rows are wider than its swizzle",
            ),
            (self.fills_with_nan && !is_float, "it fills integers with NaN"),
        ];
        defects.into_iter().find_map(|(applies, defect)| applies.then_some(defect))
    }
}
