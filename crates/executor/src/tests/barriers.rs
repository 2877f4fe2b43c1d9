//! Random programs of shared accesses and barriers, against a plain model of their order.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::{Bench, kernel_text};
use crate::{FaultKind, Module};

const THREADS: usize = 96;
const WORDS: usize = 40;

#[derive(Debug, Clone)]
enum Step {
    /// Each thread from `first` on, `count` of them, touches the word `(start + thread * stride) % WORDS`.
    Access {
        writes: bool,
        first: usize,
        count: usize,
        start: usize,
        stride: usize,
    },
    Block,
    /// A named barrier of these two warps.
    Warps(usize, usize),
    /// `__syncwarp` of these lanes, in every warp.
    Lanes(u32),
}

impl Step {
    fn random(random: &mut Pcg64Mcg) -> Self {
        let warp = random.random_range(0..3);
        match random.random_range(0..10) {
            0 => Self::Block,
            1 | 2 => Self::Warps(warp, (warp + 1) % 3),
            3 | 4 => Self::Lanes([u32::MAX, 0x0000_ffff, 0x00ff_ff00, 0x5555_5555][random.random_range(0..4)]),
            kind => {
                let writes = kind < 7;
                let count = [1, 2, 8, 32][random.random_range(0..if writes { 3 } else { 4 })];
                let first = random.random_range(0..=THREADS - count);
                let stride = random.random_range(usize::from(writes)..4);
                Self::Access { writes, first, count, start: random.random_range(0..WORDS), stride }
            }
        }
    }

    /// Each write has a value of its own, and each read is used.
    fn ptx(&self, number: usize) -> String {
        match *self {
            Self::Access { writes, first, count, start, stride } => {
                let access = match writes {
                    true => format!("mad.lo.u32 %r3, %r0, 256, {}; @%p1 st.shared.u32 [%r2], %r3;", number + 1),
                    false => "@%p1 ld.shared.u32 %r3, [%r2]; @%p1 st.global.u32 [%out], %r3;".into(),
                };
                format!(
                    "sub.u32 %r1, %r0, {first}; setp.lt.u32 %p1, %r1, {count}; mad.lo.u32 %r2, %r0, {stride}, {start};
                    rem.u32 %r2, %r2, {WORDS}; mad.lo.u32 %r2, %r2, 4, %r8; {access}"
                )
            }
            Self::Block => "bar.sync 0;".into(),
            Self::Warps(one, other) => format!(
                "shr.u32 %r1, %r0, 5; setp.ne.u32 %p1, %r1, {}; @%p1 bar.sync {}, 64;",
                3 - one - other,
                one + 1
            ),
            Self::Lanes(mask) => format!(
                "mov.u32 %r1, %lanemask_eq; and.b32 %r1, %r1, {mask}; setp.ne.u32 %p1, %r1, 0; @%p1 bar.warp.sync {mask};"
            ),
        }
    }
}

/// With a vector clock for each thread, and every access kept.
fn has_race(steps: &[Step]) -> bool {
    // `known[a][b]` is how many of b's steps are ordered before a's next.
    let mut known = vec![[0; THREADS]; THREADS];
    let mut accesses: Vec<(usize, usize, usize, bool)> = Vec::new();
    for (number, step) in steps.iter().enumerate() {
        let groups: Vec<Vec<usize>> = match *step {
            Step::Block => vec![(0..THREADS).collect()],
            Step::Warps(one, other) => {
                vec![(0..THREADS).filter(|thread| [one, other].contains(&(thread / 32))).collect()]
            }
            Step::Lanes(mask) => (0..3)
                .map(|warp| (0..32).filter(|lane| mask >> lane & 1 != 0).map(|lane| 32 * warp + lane).collect())
                .collect(),
            Step::Access { writes, first, count, start, stride } => {
                for (thread, known) in known.iter().enumerate().skip(first).take(count) {
                    let word = (start + thread * stride) % WORDS;
                    let races = |&(when, other, touched, wrote): &(usize, usize, usize, bool)| {
                        let read_with_it =
                            !wrote && other / 32 == thread / 32 && accesses.contains(&(when, thread, word, false));
                        touched == word && (writes || wrote) && other != thread && known[other] <= when && !read_with_it
                    };
                    if accesses.iter().any(races) {
                        return true;
                    }
                    accesses.push((number, thread, word, writes));
                }
                Vec::new()
            }
        };
        for group in groups {
            let mut joined: [usize; THREADS] =
                std::array::from_fn(|other| group.iter().map(|&thread| known[thread][other]).max().unwrap());
            group.iter().for_each(|&thread| joined[thread] = number);
            group.iter().for_each(|&thread| known[thread] = joined);
        }
    }
    false
}

#[test]
fn findings_match_a_plain_model_of_barriers() {
    let mut random = Pcg64Mcg::seed_from_u64(0);
    let mut races = 0;
    for _ in 0..600 {
        let steps: Vec<Step> = (0..random.random_range(3..14)).map(|_| Step::random(&mut random)).collect();
        let body: Vec<String> = steps.iter().enumerate().map(|(number, step)| step.ptx(number)).collect();
        let text = kernel_text(&format!(
            ".shared .align 4 .b8 words[{}]; mov.u32 %r8, words; mad.lo.u64 %out, %lane, 4, %out;
            setp.lt.u32 %p1, %r0, {WORDS}; mad.lo.u32 %r2, %r0, 4, %r8; @%p1 st.shared.u32 [%r2], 0; bar.sync 0;
            {}",
            4 * WORDS,
            body.join("\n")
        ));
        let bench = Bench::new(1, THREADS as u32).with(&[0]).with(&[0; THREADS]);
        let outcome = bench.run(&Module::parse(&text).unwrap(), "test");
        assert_eq!(outcome.fault, None);
        assert!(outcome.survived.iter().all(|fault| fault.kind == FaultKind::Race), "{:?}", outcome.survived);
        assert_eq!(!outcome.survived.is_empty(), has_race(&steps), "{steps:?}\n{:?}", outcome.survived);
        races += usize::from(has_race(&steps));
    }
    assert!((120..480).contains(&races), "{races} programs have a race");
}
