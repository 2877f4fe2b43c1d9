//! One multiprocessor's view of memory: its L1 and shared memory, and its share of L2 and of DRAM.
//!
//! Each is a queue that serves requests in order at a fixed rate, and answers after a fixed latency.

use lltm_protocol::{
    Access,
    trace::{Line, SECTOR_BYTES},
};

use crate::{
    cache::Cache,
    footprint::{Footprint, Sharing},
    hardware::{CLUSTER_LATENCY, Hardware, L1_LATENCY},
    sample::Sample,
};

/// Assumed: bytes a cycle between a multiprocessor and L2.
const PORT_BYTES: f64 = 64.0;
/// Assumed: cycles for a sector to another multiprocessor of the cluster.
const REMOTE_SECTOR_CYCLES: f64 = 2.0;

/// The cycles of each queue that an instruction has used.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub shared: f64,
    pub l1: f64,
    pub l2: f64,
    pub dram: f64,
}

/// A request to global or local memory.
pub struct Request<'a> {
    pub lines: &'a [Line],
    /// Added to each line's number, so that blocks that repeat one trace share no data.
    pub shift: u64,
    pub wavefronts: u16,
    pub access: Access,
    pub skips_l1: bool,
    pub is_strong: bool,
    pub is_local: bool,
}

/// When a request's stages end.
#[derive(Clone, Copy)]
pub struct Served {
    /// L1 has taken it from the scheduler's queue.
    pub started: f64,
    pub ended: f64,
}

/// Where a request finds the sectors that this multiprocessor has not touched lately.
#[derive(Clone, Copy)]
struct Origin {
    dram_share: f64,
    is_dram: bool,
}

pub struct Memory<'a> {
    hardware: &'a Hardware,
    footprint: &'a Footprint<'a>,
    l1: Cache,
    l2: Cache,
    /// Its part of L2 for local memory, which no other multiprocessor shares.
    local_l2: Cache,
    l2_sector_cycles: f64,
    dram_sector_cycles: f64,
    busy_multiprocessors: f64,
    l1_free_at: f64,
    l2_free_at: f64,
    dram_free_at: f64,
    /// Sectors that are owed to DRAM. Whole requests go there while any are.
    dram_debt: f64,
    /// When this multiprocessor's last flag or count has reached L2.
    signalled_at: f64,
}

/// L1 looks up four lines a cycle, in banks that a hash chooses (gpu-benches, `gpu-strides`).
fn tag_cycles(lines: usize) -> f64 {
    if lines <= 1 { 1.0 } else { lines as f64 / 4.0 + 0.8 }
}

impl<'a> Memory<'a> {
    /// `shared_bytes` are those of all resident blocks.
    pub fn new(hardware: &'a Hardware, footprint: &'a Footprint, sample: &Sample, shared_bytes: u64) -> Self {
        let carveouts = hardware.multiprocessor.carveouts.iter().map(|kibibytes| kibibytes << 10);
        let carveout = carveouts.filter(|&bytes| bytes >= shared_bytes).min().unwrap_or(shared_bytes);
        let busy_multiprocessors = sample.busy_multiprocessors as f64;
        let sector_cycles = |bytes: f64| SECTOR_BYTES as f64 / (bytes / busy_multiprocessors).min(PORT_BYTES);
        Self {
            hardware,
            footprint,
            l1: Cache::new(hardware.multiprocessor.l1_bytes.saturating_sub(carveout)),
            l2: Cache::new(footprint.own_l2_bytes as u64),
            local_l2: Cache::new(hardware.l2_bytes / sample.busy_multiprocessors),
            l2_sector_cycles: sector_cycles(hardware.l2_bytes_per_cycle),
            dram_sector_cycles: sector_cycles(hardware.attainable_bandwidth() / hardware.clock),
            busy_multiprocessors,
            l1_free_at: 0.0,
            l2_free_at: 0.0,
            dram_free_at: 0.0,
            dram_debt: 0.0,
            signalled_at: 0.0,
        }
    }

    pub fn idle_at(&self) -> f64 {
        self.l1_free_at.max(self.l2_free_at).max(self.dram_free_at)
    }

    pub fn invalidate_l1(&mut self) {
        self.l1.clear();
    }

    fn data_cycles(&self, wavefronts: f64) -> f64 {
        let multiprocessor = &self.hardware.multiprocessor;
        (wavefronts * multiprocessor.wavefront_cycles).max(multiprocessor.request_cycles)
    }

    pub fn shared(&mut self, now: f64, wavefronts: f64, remote_sectors: u16, usage: &mut Usage) -> Served {
        let cycles = self.data_cycles(wavefronts).max(f64::from(remote_sectors) * REMOTE_SECTOR_CYCLES);
        let started = now.max(self.l1_free_at);
        self.l1_free_at = started + cycles;
        usage.shared += cycles;
        let latency = if remote_sectors > 0 { CLUSTER_LATENCY } else { L1_LATENCY };
        Served { started, ended: self.l1_free_at - self.data_cycles(1.0) + latency }
    }

    pub fn global(&mut self, now: f64, request: &Request, usage: &mut Usage) -> Served {
        let Hardware { l2_latency, dram_latency, .. } = *self.hardware;
        let cycles = self.data_cycles(request.wavefronts.into()).max(tag_cycles(request.lines.len()));
        // The queues behind L1 hold only what is in flight.
        let has_room = (self.l2_free_at - l2_latency).max(self.dram_free_at - dram_latency);
        let started = now.max(self.l1_free_at).max(has_room);
        self.l1_free_at = started + cycles;
        usage.l1 += cycles;
        let sharing = match request.lines.first() {
            Some(line) if !request.is_local => self.footprint.sharing(line.number(), request.access),
            _ => Sharing { dram_share: 1.0, wave_sectors: f64::INFINITY },
        };
        let mut ended = self.l1_free_at - self.data_cycles(1.0) + L1_LATENCY;
        let origin =
            Origin { dram_share: sharing.dram_share, is_dram: self.dram_debt > 0.0 || sharing.dram_share >= 1.0 };
        for line in request.lines {
            ended = ended.max(self.line(started, line, request, origin, usage));
        }
        if request.access == Access::Atomic {
            ended = ended.max(self.take_turns(started, request, sharing, usage));
        }
        if request.is_strong {
            // Other blocks signal when this one does, so a poll succeeds one round trip after that.
            if request.access == Access::Read {
                ended = ended.max(self.signalled_at + self.hardware.coherent_latency());
            } else {
                self.signalled_at = self.signalled_at.max(ended);
            }
        }
        Served { started, ended }
    }

    /// L2 updates a sector once a cycle, for all the multiprocessors that want it.
    fn take_turns(&mut self, now: f64, request: &Request, sharing: Sharing, usage: &mut Usage) -> f64 {
        let slices = self.hardware.l2_bytes_per_cycle / SECTOR_BYTES as f64;
        let rivals = self.busy_multiprocessors / sharing.wave_sectors.clamp(1.0, slices);
        let cycles = f64::from(request.wavefronts) * rivals;
        self.l2_free_at = now.max(self.l2_free_at) + cycles;
        usage.l2 += cycles;
        self.l2_free_at + self.hardware.coherent_latency()
    }

    /// When the line's sectors have come, or have been written.
    fn line(&mut self, now: f64, line: &Line, request: &Request, origin: Origin, usage: &mut Usage) -> f64 {
        let number = line.number() + request.shift;
        let is_cached_read = request.access == Access::Read && !request.skips_l1;
        let mut missing = line.sectors();
        if is_cached_read {
            let way = self.l1.touch(number);
            missing &= !way.sectors;
            if missing == 0 {
                return way.filled_at;
            }
        }
        let cycles = f64::from(missing.count_ones()) * self.l2_sector_cycles;
        self.l2_free_at = now.max(self.l2_free_at) + cycles;
        usage.l2 += cycles;
        let is_coherent = request.is_strong || request.skips_l1 || request.access != Access::Read;
        let mut ended =
            self.l2_free_at + if is_coherent { self.hardware.coherent_latency() } else { self.hardware.l2_latency };
        if origin.dram_share > 0.0 {
            let way = if request.is_local { &mut self.local_l2 } else { &mut self.l2 }.touch(number);
            let sectors = f64::from((missing & !way.sectors).count_ones());
            way.sectors |= missing;
            self.dram_debt += sectors * origin.dram_share;
            if sectors > 0.0 && origin.is_dram {
                self.dram_debt -= sectors;
                self.dram_free_at = now.max(self.dram_free_at) + sectors * self.dram_sector_cycles;
                usage.dram += sectors * self.dram_sector_cycles;
                if request.access != Access::Write {
                    ended = ended.max(self.dram_free_at + self.hardware.dram_latency);
                }
            }
        }
        if is_cached_read || request.is_local {
            let way = self.l1.touch(number);
            way.sectors |= missing;
            way.filled_at = if is_cached_read { ended } else { now };
        }
        ended
    }
}
