//! Strided ranges of memory: a copy's rows, a matrix, or a tensor.

use lltm_protocol::ByteSet;

/// A dimension that repeats all those before it.
#[derive(Debug, Clone, Copy)]
pub struct Repeat {
    pub count: u64,
    pub stride: u64,
}

/// Rows of bytes.
#[derive(Debug, Clone)]
pub struct Span {
    pub start: u64,
    pub width: u64,
    pub repeats: Vec<Repeat>,
}

impl Span {
    pub fn line(start: u64, width: u64) -> Self {
        Self { start, width, repeats: Vec::new() }
    }

    pub fn repeated(mut self, count: u64, stride: u64) -> Self {
        self.repeats.push(Repeat { count, stride });
        self
    }

    pub fn is_empty(&self) -> bool {
        self.width == 0 || self.row_count() == 0
    }

    pub fn row_count(&self) -> u64 {
        self.repeats.iter().map(|repeat| repeat.count).fold(1, u64::saturating_mul)
    }

    /// The address after its last byte, unless that overflows.
    pub fn end(&self) -> Option<u64> {
        self.repeats.iter().try_fold(self.start.checked_add(self.width)?, |end, repeat| {
            repeat.count.saturating_sub(1).checked_mul(repeat.stride)?.checked_add(end)
        })
    }

    /// The first address of each row.
    pub fn rows(&self) -> impl Iterator<Item = u64> {
        (0..self.row_count()).map(|mut index| {
            let mut address = self.start;
            for repeat in &self.repeats {
                address += index % repeat.count * repeat.stride;
                index /= repeat.count;
            }
            address
        })
    }

    /// The same bytes in the fewest rows, by address. Rows that interleave become one, with their gaps.
    pub fn sorted(&self) -> Self {
        if self.is_empty() {
            return Self::line(self.start, 0);
        }
        let mut repeats = self.repeats.clone();
        repeats.retain(|repeat| repeat.count > 1 && repeat.stride > 0);
        repeats.sort_by_key(|repeat| repeat.stride);
        let mut sorted = Self::line(self.start, self.width);
        let mut extent = self.width;
        for repeat in repeats {
            let is_apart = repeat.stride > extent || repeat.stride == extent && !sorted.repeats.is_empty();
            extent += (repeat.count - 1) * repeat.stride;
            sorted =
                if is_apart { sorted.repeated(repeat.count, repeat.stride) } else { Self::line(self.start, extent) };
        }
        sorted
    }

    pub fn bytes(&self) -> ByteSet {
        let sorted = self.sorted();
        ByteSet::of_ranges(sorted.rows().map(|row| row..row + sorted.width))
    }
}
