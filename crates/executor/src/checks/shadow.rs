//! What a launch has done to global memory. All its threads share this.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, MutexGuard, OnceLock, PoisonError,
        atomic::{AtomicBool, AtomicIsize, AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use lltm_protocol::{ByteSet, LINE_BYTES};

use super::{Access, History, Judge, Record};
use crate::Allocation;

const PAGE_LINES: usize = 32;
/// In a launch that has touched more pages, reports no longer say which ended block made a scattered access.
const MOST_DETAILED_PAGES: usize = 4096;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How an access counts against other launches.
#[derive(Clone, Copy, PartialEq)]
pub struct Manner {
    pub access: Access,
    pub is_strong: bool,
    pub is_early: bool,
}

impl Manner {
    const COUNT: usize = 12;

    fn index(self) -> usize {
        4 * self.access as usize + 2 * usize::from(self.is_strong) + usize::from(self.is_early)
    }
}

/// A bit for each byte, the low half first.
type LineMask = [AtomicU64; 2];

/// The bytes that were touched in one manner.
struct Marks {
    manner: Manner,
    first_site: AtomicUsize,
    pages: Box<[OnceLock<Box<[LineMask; PAGE_LINES]>>]>,
}

#[derive(Default)]
struct Page {
    histories: [History; PAGE_LINES],
    /// Whether the present batch of blocks has listed it.
    is_visited: bool,
    undo: Option<Box<Undo>>,
}

/// A page as it was before the present batch.
struct Undo {
    histories: Option<Box<[History; PAGE_LINES]>>,
    /// For each line that has been stored to.
    lines: Vec<SavedLine>,
    saved: u32,
}

struct SavedLine {
    line: u64,
    stored: u128,
    written: u128,
    data: [u8; LINE_BYTES as usize],
}

/// One allocation's.
pub struct Shadow {
    pub allocation: Arc<Allocation>,
    marks: [OnceLock<Marks>; Manner::COUNT],
    /// Empty if the launch cannot write to it.
    pages: Box<[Mutex<Option<Box<Page>>>]>,
}

/// The pages that one thread was the first to visit in this batch, and what it has added to them.
#[derive(Default)]
pub struct Visits {
    pages: Vec<(Arc<Shadow>, usize)>,
    new_pages: usize,
    /// Not yet counted in [`GlobalShadow::bytes`].
    bytes: isize,
    /// Other threads are running blocks too.
    pub may_undo: bool,
}

impl Shadow {
    fn page_count(allocation: &Allocation) -> usize {
        allocation.lines().count().div_ceil(PAGE_LINES)
    }

    pub fn has_histories(&self) -> bool {
        !self.pages.is_empty()
    }

    #[inline(always)]
    fn place(&self, line: u64) -> (usize, usize) {
        let index = (line - self.allocation.start / LINE_BYTES) as usize;
        (index / PAGE_LINES, index % PAGE_LINES)
    }

    /// Returns what adds a line's bytes to the launch's footprint.
    #[inline(always)]
    pub fn marker(&self, access: Access, is_strong: bool, is_early: bool, site: usize) -> impl Fn(u64, u128) {
        let manner = Manner { access, is_strong, is_early };
        let marks = self.marks[manner.index()].get_or_init(|| Marks {
            manner,
            first_site: site.into(),
            pages: (0..Self::page_count(&self.allocation)).map(|_| OnceLock::new()).collect(),
        });
        if site < marks.first_site.load(Relaxed) {
            marks.first_site.fetch_min(site, Relaxed);
        }
        move |line, bytes| {
            let (page, index) = self.place(line);
            let words = &marks.pages[page].get_or_init(Box::default)[index];
            for (word, mask) in words.iter().zip([bytes as u64, (bytes >> 64) as u64]) {
                if mask & !word.load(Relaxed) != 0 {
                    word.fetch_or(mask, Relaxed);
                }
            }
        }
    }

    /// Each manner in which it was touched, with one site and all the bytes.
    pub fn footprint(&self) -> impl Iterator<Item = (Manner, usize, ByteSet)> {
        self.marks.iter().filter_map(OnceLock::get).map(|marks| {
            let mut set = ByteSet::default();
            for (page, first) in marks.pages.iter().zip((self.allocation.lines().start..).step_by(PAGE_LINES)) {
                for ([low, high], line) in page.get().into_iter().flat_map(|page| page.iter()).zip(first..) {
                    set.push_line(line, u128::from(high.load(Relaxed)) << 64 | u128::from(low.load(Relaxed)));
                }
            }
            (marks.manner, marks.first_site.load(Relaxed), set)
        })
    }

    /// A store must come after this, so that it can be undone.
    #[inline(always)]
    pub fn add(self: &Arc<Self>, line: u64, record: Record, judge: &mut Judge, visits: &mut Visits) {
        let (number, index) = self.place(line);
        let mut page = lock(&self.pages[number]);
        if page.as_ref().is_none_or(|page| !page.is_visited) {
            self.visit(number, &mut page, visits);
        }
        let Some(page) = &mut *page else { return };
        if let Some(undo) = page.undo.as_mut().filter(|_| record.writes()) {
            visits.bytes += self.save(undo, line, index, record.bytes);
        }
        let history = &mut page.histories[index];
        let before = history.heap_bytes();
        history.add(line, record, judge);
        visits.bytes += history.heap_bytes() as isize - before as isize;
    }

    #[inline(never)]
    fn visit(self: &Arc<Self>, number: usize, page: &mut Option<Box<Page>>, visits: &mut Visits) {
        let histories = page.as_ref().filter(|_| visits.may_undo).map(|page| Box::new(page.histories.clone()));
        if page.is_none() {
            visits.new_pages += 1;
            visits.bytes += size_of::<Page>() as isize;
        }
        let page = page.get_or_insert_default();
        page.is_visited = true;
        page.undo = visits.may_undo.then(|| Box::new(Undo { histories, lines: Vec::new(), saved: 0 }));
        visits.pages.push((self.clone(), number));
    }

    /// Returns the bytes that this has taken.
    fn save(&self, undo: &mut Undo, line: u64, index: usize, stored: u128) -> isize {
        if undo.saved >> index & 1 != 0 {
            undo.lines
                .iter_mut()
                .rev()
                .filter(|saved| saved.line == line)
                .take(1)
                .for_each(|saved| saved.stored |= stored);
            return 0;
        }
        let mut saved = SavedLine { line, stored, written: self.allocation.written_in(line), data: [0; _] };
        let start = self.allocation.start.max(line * LINE_BYTES);
        let count = self.allocation.end().min((line + 1) * LINE_BYTES) - start;
        let target = saved.data[(start % LINE_BYTES) as usize..].as_mut_ptr();
        // SAFETY: these bytes lie in the allocation and in the line, and no store to the line has begun.
        unsafe { std::ptr::copy_nonoverlapping(self.host_of(start), target, count as usize) };
        undo.saved |= 1 << index;
        undo.lines.push(saved);
        size_of::<SavedLine>() as isize
    }

    fn host_of(&self, address: u64) -> *mut u8 {
        (address - self.allocation.start + self.allocation.host) as *mut u8
    }

    fn restore(&self, saved: &SavedLine) {
        // Only what was stored to, since the host may be using the bytes beside it.
        for byte in (0..LINE_BYTES).filter(|byte| saved.stored >> byte & 1 != 0) {
            // SAFETY: a kernel has stored to this byte, and none is running.
            unsafe { self.host_of(saved.line * LINE_BYTES + byte).write(saved.data[byte as usize]) }
        }
        self.allocation.unmark_line(saved.line, saved.stored & !saved.written);
    }
}

/// The shadows of all allocations that a launch has touched.
#[derive(Default)]
pub struct GlobalShadow {
    /// By address.
    shadows: Mutex<BTreeMap<u64, Arc<Shadow>>>,
    bytes: AtomicIsize,
    pages: AtomicUsize,
    /// Two blocks that ran side by side have met in memory, so what they did depends on the timing.
    pub must_undo: AtomicBool,
}

impl GlobalShadow {
    /// For histories, and for what lets blocks that ran side by side be undone.
    pub const MOST_BYTES: isize = 640 << 20;

    pub fn of(&self, allocation: &Arc<Allocation>, may_be_written: bool) -> Arc<Shadow> {
        let pages = if may_be_written { Shadow::page_count(allocation) } else { 0 };
        let new = || Shadow {
            allocation: allocation.clone(),
            marks: Default::default(),
            pages: (0..pages).map(|_| Mutex::default()).collect(),
        };
        lock(&self.shadows).entry(allocation.start).or_insert_with(|| Arc::new(new())).clone()
    }

    /// For memory that a kernel has freed.
    pub fn forget(&self, start: u64) {
        lock(&self.shadows).remove(&start);
    }

    pub fn all(&self) -> Vec<Arc<Shadow>> {
        lock(&self.shadows).values().cloned().collect()
    }

    /// Counts what a thread has added, and says whether there is room for more.
    #[inline(always)]
    pub fn has_room(&self, visits: &mut Visits) -> bool {
        const STEP: isize = 1 << 20;
        if visits.bytes > STEP {
            self.bytes.fetch_add(std::mem::take(&mut visits.bytes), Relaxed);
        }
        self.bytes.load(Relaxed) < Self::MOST_BYTES
    }

    /// Calls `finish` with each page of the batch and its undo, and keeps the count of bytes true.
    fn end_batch(&self, all: Vec<&mut Visits>, finish: impl Fn(&Shadow, &mut Page, Option<&mut Undo>)) {
        let size = |page: &Page| page.histories.iter().map(History::heap_bytes).sum::<usize>() as isize;
        for visits in all {
            for (shadow, number) in visits.pages.drain(..) {
                let Some(page) = &mut *lock(&shadow.pages[number]) else { continue };
                let mut undo = page.undo.take();
                visits.bytes -= size(page) + undo.as_ref().map_or(0, |undo| size_of_val(&undo.lines[..])) as isize;
                page.is_visited = false;
                finish(&shadow, page, undo.as_deref_mut());
                visits.bytes += size(page);
            }
            self.bytes.fetch_add(std::mem::take(&mut visits.bytes), Relaxed);
        }
    }

    /// For when every block so far has ended, and none has released anything.
    pub fn retire(&self, mut all: Vec<&mut Visits>) {
        for visits in &mut all {
            self.pages.fetch_add(std::mem::take(&mut visits.new_pages), Relaxed);
        }
        let most = if self.pages.load(Relaxed) > MOST_DETAILED_PAGES { 2 } else { 40 };
        self.end_batch(all, |_, page, _| {
            page.histories.iter_mut().for_each(|history| history.merge_if_longer_than(most))
        });
    }

    /// Takes memory and its histories back to the start of the batch.
    pub fn undo(&self, all: Vec<&mut Visits>) {
        self.end_batch(all, |shadow, page, undo| {
            let Some(undo) = undo else { return };
            undo.lines.iter().for_each(|saved| shadow.restore(saved));
            page.histories = undo.histories.take().map_or_else(Default::default, |histories| *histories);
        });
        self.must_undo.store(false, Relaxed);
    }
}
