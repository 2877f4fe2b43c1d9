//! Which bytes of global memory an operation has touched.

use std::ops::Range;

/// A [`ByteSet`] has a mask for each aligned piece of this size.
pub const LINE_BYTES: u64 = u128::BITS as u64;

/// How memory is touched.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Access {
    /// A load.
    Read,
    /// A store.
    Write,
    /// An indivisible load and store.
    Atomic,
}

impl Access {
    /// As a noun.
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Atomic => "atomic update",
        }
    }
}

/// One kind of access by one launch to one allocation.
#[derive(Debug, Clone, PartialEq)]
pub struct Touched {
    /// By their device addresses.
    pub bytes: ByteSet,
    /// What was done to them.
    pub access: Access,
    /// Whether it was atomic or volatile. Two such accesses never race.
    pub is_strong: bool,
    /// Whether it came before the wait for the kernel before, in a launch that may start early.
    pub is_early: bool,
    /// The file of one such access.
    pub file: String,
    /// Its line.
    pub line: u32,
    /// The allocation, as a report names it.
    pub memory: String,
}

/// A set of addresses. It is small if they are contiguous, or evenly strided.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ByteSet(Vec<Stretch>);

/// Neighbouring lines that have the same mask.
#[derive(Debug, Clone, PartialEq)]
struct Stretch {
    lines: Range<u64>,
    mask: u128,
}

/// Each line that the addresses touch, with their mask in it.
pub fn line_masks(addresses: Range<u64>) -> impl DoubleEndedIterator<Item = (u64, u128)> {
    let Range { start, end } = addresses;
    let lines = if start < end { start / LINE_BYTES..end.div_ceil(LINE_BYTES) } else { 0..0 };
    lines.map(move |line| {
        let first = line * LINE_BYTES;
        (line, u128::MAX << start.saturating_sub(first) & u128::MAX >> (first + LINE_BYTES).saturating_sub(end))
    })
}

impl ByteSet {
    /// The ranges must be in order, and must not overlap.
    pub fn of_ranges(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut set = Self::default();
        for range in ranges {
            let mut masks = line_masks(range);
            let Some((first, mask)) = masks.next() else { continue };
            set.push_line(first, mask);
            if let Some((last, mask)) = masks.next_back() {
                set.push(first + 1..last, u128::MAX);
                set.push_line(last, mask);
            }
        }
        set
    }

    /// Adds bytes of the line at `line * LINE_BYTES`, which no line so far comes after.
    pub fn push_line(&mut self, line: u64, mut mask: u128) {
        if let Some(last) = self.0.last_mut().filter(|last| last.lines.end > line) {
            mask |= last.mask;
            last.lines.end = line;
            self.0.pop_if(|last| last.lines.is_empty());
        }
        self.push(line..line + 1, mask);
    }

    fn push(&mut self, lines: Range<u64>, mask: u128) {
        match self.0.last_mut() {
            _ if mask == 0 || lines.is_empty() => {}
            Some(last) if last.lines.end == lines.start && last.mask == mask => last.lines.end = lines.end,
            _ => self.0.push(Stretch { lines, mask }),
        }
    }

    /// Whether it has no address.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// From its first address to past its last.
    pub fn hull(&self) -> Range<u64> {
        let (Some(first), Some(last)) = (self.0.first(), self.0.last()) else { return 0..0 };
        first.lines.start * LINE_BYTES + u64::from(first.mask.trailing_zeros())
            ..last.lines.end * LINE_BYTES - u64::from(last.mask.leading_zeros())
    }

    /// Each line that it touches, with its mask, in order.
    pub fn lines(&self) -> impl Iterator<Item = (u64, u128)> {
        self.0.iter().flat_map(|stretch| stretch.lines.clone().map(|line| (line, stretch.mask)))
    }

    fn within(&self, lines: &Range<u64>) -> impl Iterator<Item = &Stretch> {
        let first = self.0.partition_point(|stretch| stretch.lines.end <= lines.start);
        self.0[first..].iter().take_while(|stretch| stretch.lines.start < lines.end)
    }

    /// The lowest address that both have.
    pub fn first_common(&self, other: &Self) -> Option<u64> {
        self.0.iter().find_map(|own| {
            let theirs = other.within(&own.lines).find(|theirs| theirs.mask & own.mask != 0)?;
            let line = own.lines.start.max(theirs.lines.start);
            Some(line * LINE_BYTES + u64::from((theirs.mask & own.mask).trailing_zeros()))
        })
    }

    /// Whether it has every address of the other.
    pub fn covers(&self, other: &Self) -> bool {
        other.0.iter().all(|theirs| {
            let end = self.within(&theirs.lines).try_fold(theirs.lines.start, |next, own| {
                (own.lines.start <= next && theirs.mask & !own.mask == 0).then_some(own.lines.end)
            });
            end.is_some_and(|end| end >= theirs.lines.end)
        })
    }
}

impl From<Range<u64>> for ByteSet {
    fn from(addresses: Range<u64>) -> Self {
        Self::of_ranges([addresses])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_sets_share_nothing_and_stay_small() {
        let words = |first: u64| ByteSet::of_ranges((0..1000).map(|index| first + 8 * index..first + 8 * index + 4));
        let whole = ByteSet::from(3..9000);
        assert_eq!(words(256).first_common(&words(260)), None);
        assert_eq!(words(260).first_common(&whole), Some(260));
        assert_eq!(words(260).hull(), 260..8256);
        assert_eq!(words(256).0.len(), 2);
        assert!(whole.covers(&words(256)) && !words(256).covers(&words(260)) && !whole.covers(&(2..5).into()));
        assert!(!ByteSet::of_ranges([0..128, 256..384]).covers(&(0..384).into()));
    }
}
