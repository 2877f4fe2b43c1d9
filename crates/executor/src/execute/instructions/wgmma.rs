//! `wgmma`: a warpgroup's asynchronous product, whose factors lie in shared memory.
//!
//! Each warp computes its 16 rows at once. Its registers and its reads count as in flight until their wait.
//!
//! A card starts a product only when all four warps have passed their `wgmma.fence`, and CUTLASS's tutorial has no other
//! barrier after its copies. So what any of them did before that fence comes before the product, and before its wait.

use super::{
    bulk_copy::swizzled,
    collective::{order_memory, whole_warp},
    fragment::{Fragment, Role, taint_product, tiled},
    mma::are_compatible,
};
use crate::{
    FaultKind,
    checks::{Access, Clock, Engine, Queue, Site, Taint},
    execute::{
        barriers::{Awaited, Wait},
        context::{Context, Step},
        decoder::{Decoded, Decoder},
        findings::Key,
        poisoning::Rule,
        program::Action,
        registers::{ALL_LANES, Slot, Width},
        tensor_core::{Element, Product, Shape},
    },
    ptx::{Operand, Space, Type},
};

const WARPS: usize = 4;
const WARP_ROWS: usize = 16;
const CHUNK_BYTES: u32 = 16;

/// A warp's products.
#[derive(Default)]
pub struct Products {
    pub is_in_flight: bool,
    has_uncommitted: bool,
    /// How many groups have been waited for.
    ended: usize,
    /// By row of registers.
    holds: Vec<Hold>,
    is_fenced: bool,
    /// All that the warpgroup did before its last fence.
    before_fence: Clock,
    /// A digest of the last result, once there is one.
    last_result: Option<u32>,
}

/// Where the warps of a warpgroup meet.
#[derive(Default)]
pub struct WarpgroupFence {
    arrivals: usize,
    gathered: Clock,
    released: Clock,
}

/// The last product that used a register.
#[derive(Clone, Copy, Default)]
struct Hold {
    /// From 1.
    group: usize,
    pc: usize,
    is_result: bool,
}

impl Products {
    fn hold_on(&self, slot: Slot) -> Option<Hold> {
        self.holds
            .get(slot.index as usize)
            .copied()
            .filter(|hold| slot.width == Width::Narrow && hold.group > self.ended)
    }

    fn hold(&mut self, slots: &[Slot], hold: Hold) {
        for slot in slots {
            self.holds.resize(self.holds.len().max(slot.index as usize + 1), Hold::default());
            self.holds[slot.index as usize] = hold;
        }
    }
}

impl Context<'_, '_> {
    /// Comes before each operation of a warp that has products in flight.
    #[inline(never)]
    pub fn follow_products(&mut self, lanes: u32) {
        let flow = &self.grid.kernel.program.flows[self.pc];
        let products = &mut self.warp.products;
        let read = flow.sources.iter().filter_map(|&slot| products.hold_on(slot)).find(|hold| hold.is_result);
        let (what, hold) = match (flow.rule, read) {
            (Rule::Product, _) => return,
            // The compiler copies registers around each `asm`, and ptxas takes those copies out.
            (Rule::Copies, Some(hold)) => return products.hold(&flow.targets, hold),
            (_, Some(hold)) => ("read", hold),
            _ if let Some(hold) = flow.targets.iter().find_map(|&slot| products.hold_on(slot)) => ("written", hold),
            _ => return,
        };
        self.note_register_in_flight(lanes.trailing_zeros() as usize, what, hold);
    }

    fn note_register_in_flight(&mut self, lane: usize, what: &str, hold: Hold) {
        self.note(Key::new(FaultKind::Race, self.pc), |context| {
            let register = if hold.is_result { "accumulator" } else { "operand" };
            let place = context.grid.kernel.place(hold.pc, 2);
            let cause = format!(
                "race on a register: the {register} of the wgmma at {place} is {what} before its wgmma.wait_group"
            );
            context.finding(lane, FaultKind::Race, &cause)
        });
    }

    /// Ends the wait for so many groups, if all the warps of the warpgroup have committed them.
    pub fn try_to_end_products(&mut self, groups: usize) -> bool {
        let warp = &mut *self.warp;
        let commits = &self.cluster.blocks[warp.rank].barriers.product_commits;
        let first = usize::from(warp.order.warp) / WARPS * WARPS;
        if commits[first..first + WARPS].iter().any(|times| times.len() < groups) {
            return false;
        }
        if self.grid.is_checked && groups > warp.products.ended {
            let mut ended = warp.products.before_fence.clone();
            for (other, times) in commits.iter().enumerate().skip(first).take(WARPS) {
                ended.join(&Clock::of_queue(warp.order.block, Queue::products(other as u16), times[groups - 1]));
            }
            warp.order.knowledge.acquired.add(ALL_LANES, ALL_LANES, &ended);
        }
        let products = &mut warp.products;
        products.ended = products.ended.max(groups);
        products.is_in_flight &=
            products.has_uncommitted || products.ended < commits[usize::from(warp.order.warp)].len();
        products.is_fenced &= products.is_in_flight;
        warp.wait = None;
        true
    }

    fn warpgroup_fence(&mut self) -> &mut WarpgroupFence {
        &mut self.cluster.blocks[self.warp.rank].barriers.warpgroup_fences[usize::from(self.warp.order.warp) / WARPS]
    }

    fn arrive_at_warpgroup_fence(&mut self) {
        let done = self.tick().map(|now| self.warp.order.snapshot(ALL_LANES, ALL_LANES, now)).unwrap_or_default();
        let fence = self.warpgroup_fence();
        fence.gathered.join(&done);
        fence.arrivals += 1;
        if fence.arrivals.is_multiple_of(WARPS) {
            fence.released = std::mem::take(&mut fence.gathered);
        }
        let arrivals = fence.arrivals.next_multiple_of(WARPS);
        self.warp.wait = Some(Wait::new(self.pc, Awaited::Warpgroup(arrivals)));
    }

    pub fn try_to_pass_warpgroup_fence(&mut self, arrivals: usize) -> bool {
        let fence = self.warpgroup_fence();
        if fence.arrivals < arrivals {
            return false;
        }
        self.warp.products.before_fence = fence.released.clone();
        self.warp.products.is_fenced = true;
        self.warp.wait = None;
        true
    }

    fn product_commits(&mut self) -> &mut Vec<u32> {
        &mut self.cluster.blocks[self.warp.rank].barriers.product_commits[usize::from(self.warp.order.warp)]
    }
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    Ok(match decoder.one_of(&["fence", "commit_group", "wait_group", "mma_async"]) {
        Some("fence") => whole_warp(decoder, |context| {
            context.arrive_at_warpgroup_fence();
            Ok(())
        }),
        Some("commit_group") => whole_warp(decoder, |context| {
            let now = context.tick().unwrap_or(0);
            context.product_commits().push(now);
            context.warp.products.has_uncommitted = false;
            Ok(())
        }),
        Some("wait_group") => {
            let newest = decoder.literal(0)? as usize;
            whole_warp(decoder, move |context| {
                let groups = context.product_commits().len().saturating_sub(newest);
                context.warp.wait = Some(Wait::new(context.pc, Awaited::Products(groups)));
                Ok(())
            })
        }
        Some(_) => {
            let instruction = Multiply::decode(decoder)?;
            whole_warp(decoder, move |context| instruction.run(context))
        }
        None => return Err(decoder.unsupported()),
    })
}

/// A factor in shared memory.
struct Described {
    descriptor: Slot,
    /// Its elements run along M or N in memory, and not along K.
    is_transposed: bool,
    element: Element,
}

enum Factor {
    Registers(Fragment),
    Shared(Described),
}

struct Multiply {
    product: Product,
    d: Fragment,
    a: Factor,
    b: Described,
    /// Whether the accumulators are added.
    accumulates: Slot,
    negates: bool,
    site: usize,
}

/// Which part of a factor is read, and how it is laid out in its matrix.
#[derive(Clone, Copy)]
struct Part {
    /// Along M or N.
    first_line: usize,
    lines: usize,
    line_step: usize,
    term_step: usize,
}

impl Described {
    /// Returns the taints by place, or none.
    fn read(
        &self,
        context: &mut Context,
        site: usize,
        part: Part,
        terms: usize,
        matrix: &mut [u32],
    ) -> Step<Vec<Taint>> {
        let descriptor = context.warp.registers.get(self.descriptor, 0);
        let field = |first: u32| ((descriptor >> first & 0x3fff) << 4) as u32;
        let [start, leading, stride] = [0, 16, 32].map(field);
        let span = [CHUNK_BYTES, 128, 64, 32][(descriptor >> 62) as usize];
        let pattern_start = ((descriptor >> 49 & 7) << 7) as u32;
        let bytes = self.element.bits() as usize / 8;
        let in_chunk = CHUNK_BYTES as usize / bytes;
        // These are the canonical layouts of the PTX manual. Each chunk is its offset, and its first element's place.
        let mut chunks = Vec::with_capacity(part.lines * terms / in_chunk);
        let mut add = |offset: u32, line: usize, term: usize| {
            let offset = swizzled((start + offset).wrapping_sub(pattern_start), span / CHUNK_BYTES - 1)
                .wrapping_add(pattern_start);
            chunks.push((offset, (line - part.first_line) * part.line_step + term * part.term_step));
        };
        let lines = part.first_line..part.first_line + part.lines;
        let is_swizzled = span > CHUNK_BYTES;
        if self.is_transposed {
            let (across, down) = if is_swizzled { (leading, stride) } else { (stride, leading) };
            for (term, line) in
                (0..terms).flat_map(|term| lines.clone().step_by(in_chunk).map(move |line| (term, line)))
            {
                let byte = (line * bytes) as u32;
                add(byte / span * across + byte % span + term as u32 % 8 * span + term as u32 / 8 * down, line, term);
            }
        } else {
            let across = if is_swizzled { CHUNK_BYTES } else { leading };
            for (line, chunk) in lines.flat_map(|line| (0..terms / in_chunk).map(move |chunk| (line, chunk))) {
                add(line as u32 % 8 * span + line as u32 / 8 * stride + chunk as u32 * across, line, chunk * in_chunk);
            }
        }
        let lowest = chunks.iter().map(|chunk| chunk.0).min().unwrap_or(0);
        let end = chunks.iter().map(|chunk| chunk.0).max().unwrap_or(0).saturating_add(CHUNK_BYTES);
        let address = context.grid.space.shared_address_at(lowest);
        let Some((region, first, host)) = context.reach(site, 0, address, end - lowest)? else { return Ok(Vec::new()) };
        let step = if self.is_transposed { part.line_step } else { part.term_step };
        for &(offset, place) in &chunks {
            // SAFETY: the region holds everything from the lowest chunk to the highest.
            let chunk = unsafe { host.add((offset - lowest) as usize).cast::<u128>().read_unaligned() };
            (0..in_chunk).for_each(|index| matrix[place + index * step] = (chunk >> (8 * bytes * index)) as u32);
        }
        if !context.grid.is_checked {
            return Ok(Vec::new());
        }
        let start_of = |offset: u32| first + u64::from(offset - lowest);
        let ranges: Vec<_> =
            chunks.iter().map(|&(offset, _)| start_of(offset)..start_of(offset + CHUNK_BYTES)).collect();
        let queue = (context.warp.order.block, Queue::products(context.warp.order.warp));
        let warp = &mut *context.warp;
        let own_knowledge = warp.order.knowledge.acquired.clone();
        warp.order.knowledge.acquired.add(ALL_LANES, ALL_LANES, &warp.products.before_fence);
        let undefined = context.judge_ranges(site, region, 0, queue, &ranges);
        context.warp.order.knowledge.acquired = own_knowledge;
        let undefined = undefined?;
        let mut taints = vec![Taint::default(); if undefined.is_empty() { 0 } else { matrix.len() }];
        for undefined in undefined {
            for (range, &(_, place)) in ranges.iter().zip(&chunks) {
                for byte in range.start.max(undefined.offsets.start)..range.end.min(undefined.offsets.end) {
                    taints[place + (byte - range.start) as usize / bytes * step] = undefined.taint;
                }
            }
        }
        Ok(taints)
    }
}

impl Multiply {
    fn decode(decoder: &mut Decoder) -> Decoded<Self> {
        let Shape { m, n, k } = decoder.required(Shape::named)?;
        let sum = decoder.required(Element::named)?;
        let a = decoder.required(Element::named)?;
        let b = decoder.required(Element::named)?;
        let is_shaped = m == WARPS * WARP_ROWS && (8..=256).contains(&n) && n % 8 == 0 && k * a.bits() as usize == 256;
        if !is_shaped || !are_compatible(a, b, sum) || !(8..=32).contains(&a.bits()) {
            return Err(decoder.unsupported());
        }
        let by_rows = |columns: usize, run: usize| {
            move |lane, element| {
                let (row, column) = tiled(WARP_ROWS, run, lane, element);
                row * columns + column
            }
        };
        let d = Fragment::decode(decoder, Role::Result, sum, n / 2, by_rows(n, 2))?;
        let is_in_registers = matches!(decoder.operand(1)?, Operand::Vector(parts) if parts.len() > 1);
        let immediates =
            (4..decoder.operand_count()).map(|index| decoder.literal(index)).collect::<Decoded<Vec<u64>>>()?;
        let (signs, transposes) = immediates.split_at(immediates.len().min(2));
        let mut described = |index, element, transposes: Option<&u64>| {
            Ok(Described {
                descriptor: decoder.source(index, Type::U64)?,
                is_transposed: transposes == Some(&1),
                element,
            })
        };
        let second = described(2, b, transposes.last())?;
        let first = match is_in_registers {
            true => Factor::Registers(Fragment::decode(
                decoder,
                Role::Source(1),
                a,
                k / 2,
                by_rows(k, 32 / a.bits() as usize),
            )?),
            false => Factor::Shared(described(1, a, transposes.first())?),
        };
        let site = Site { engine: Engine::Product, ..decoder.plain_site(Space::Shared, Access::Read, CHUNK_BYTES) };
        let shape = Shape { m: WARP_ROWS, n, k };
        Ok(Self {
            product: Product {
                shape,
                a,
                b,
                c: sum,
                d: sum,
                saturates: decoder.flag("satfinite"),
                is_of_warpgroup: true,
            },
            d,
            a: first,
            b: second,
            accumulates: decoder.source(3, Type::Pred)?,
            negates: signs.first() != signs.last(),
            site: decoder.add_site(site),
        })
    }

    fn run(&self, context: &mut Context) -> Step {
        order_memory(context, ALL_LANES);
        let accumulates = context.warp.registers.get(self.accumulates, 0) != 0;
        if context.grid.is_checked {
            self.check_registers(context, accumulates);
        }
        let shape @ Shape { n, k, .. } = self.product.shape;
        let mut matrices = std::mem::take(&mut context.grid.matrices);
        matrices.resize(shape);
        let a_taints = match &self.a {
            Factor::Registers(fragment) => {
                fragment.read(&context.warp.registers, &mut matrices.a);
                fragment.taints(context)
            }
            Factor::Shared(described) => {
                let first_line = usize::from(context.warp.order.warp) % WARPS * WARP_ROWS;
                let part = Part { first_line, lines: WARP_ROWS, line_step: k, term_step: 1 };
                described.read(context, self.site, part, k, &mut matrices.a)?
            }
        };
        let part = Part { first_line: 0, lines: n, line_step: 1, term_step: n };
        let b_taints = self.b.read(context, self.site, part, k, &mut matrices.b)?;
        if self.negates {
            matrices.a.iter_mut().for_each(|bits| *bits ^= 1 << (self.product.a.bits() - 1));
        }
        let c_taints = if accumulates { self.d.taints(context) } else { Vec::new() };
        if accumulates {
            self.d.read(&context.warp.registers, &mut matrices.c)
        } else {
            matrices.c.fill(0)
        }
        self.product.run(context.grid.launch.card.architecture, &mut matrices);
        self.d.write(&mut context.warp.registers, &matrices.c);
        context.grid.matrices = matrices;
        taint_product(context, shape, [a_taints, b_taints, c_taints], &self.d);
        if context.grid.is_checked {
            self.hold_registers(context);
        }
        Ok(())
    }

    fn digest(&self, context: &Context) -> u32 {
        let rows = self.d.slots.iter().map(|&slot| {
            context.warp.registers.row::<u32>(slot).iter().fold(0, |sum: u32, &bits| sum.wrapping_add(bits))
        });
        rows.fold(0, |digest: u32, row| digest.rotate_left(5) ^ row)
    }

    fn check_registers(&self, context: &mut Context, accumulates: bool) {
        let products = &context.warp.products;
        let operands = if let Factor::Registers(fragment) = &self.a { &fragment.slots[..] } else { &[] };
        let unfinished = operands.iter().filter_map(|&slot| products.hold_on(slot)).find(|hold| hold.is_result);
        // Only an accumulator that comes straight from another product needs no fence.
        let needs_fence = !products.is_fenced
            && (!operands.is_empty()
                || products.last_result.is_none_or(|last| accumulates && last != self.digest(context)));
        unfinished.inspect(|&hold| context.note_register_in_flight(0, "read", hold));
        if needs_fence {
            let cause = "race on a register: no wgmma.fence separates this wgmma from the writes of its registers";
            context.note(Key::new(FaultKind::Race, context.pc), |context| context.finding(0, FaultKind::Race, cause));
        }
    }

    fn hold_registers(&self, context: &mut Context) {
        let hold = Hold { group: context.product_commits().len() + 1, pc: context.pc, is_result: true };
        let digest = self.digest(context);
        let products = &mut context.warp.products;
        products.hold(&self.d.slots, hold);
        if let Factor::Registers(fragment) = &self.a {
            products.hold(&fragment.slots, Hold { is_result: false, ..hold });
        }
        products.last_result = Some(digest);
        products.is_in_flight = true;
        products.has_uncommitted = true;
    }
}
