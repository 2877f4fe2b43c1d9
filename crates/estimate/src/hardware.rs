//! The parameters of each card. Each names its source:
//!
//! - NVIDIA: its specification of the card, and the table of instruction throughputs in the CUDA C++ Programming Guide.
//! - gpu-benches: the results in RRZE-HPC/gpu-benches at 1038c5d, on an A100, an A40 (the chip of the RTX 3090 and the
//!   A6000), an L40 (that of the RTX 4090), and an H100, an H200 or a GH200.
//! - Accel-Sim: its configurations for Turing and Ampere, in accel-sim/gpgpu-sim_distribution at 667834cf.
//! - Hopper-Benchmark: the results in HPMLL/NVIDIA-Hopper-Benchmark at ded6f57.
//!
//! A constant of this crate that has no such source is marked as assumed. None was adjusted to fit a recording.

use lltm_protocol::Card;

/// Of a multiprocessor.
pub const SCHEDULERS: usize = 4;
/// Cycles for a load from L1, or a conflict-free one from shared memory (gpu-benches: 32 to 34; Accel-Sim: 29 to 39).
pub const L1_LATENCY: f64 = 32.0;
/// Cycles for a transcendental function (Accel-Sim). Other results that are awaited on a scoreboard take it too.
pub const SPECIAL_LATENCY: f64 = 21.0;
/// Cycles for a load from another block's shared memory (Hopper-Benchmark).
pub const CLUSTER_LATENCY: f64 = 181.0;
/// The share of DRAM's nominal bandwidth that a streaming kernel gets (gpu-benches: 0.88 to 0.96).
const DRAM_EFFICIENCY: f64 = 0.92;

/// What a multiprocessor does in a cycle.
#[derive(Debug, Clone, Copy)]
pub struct Multiprocessor {
    /// Lanes of f32 arithmetic (NVIDIA). Integers have 64 everywhere, and special functions 16.
    pub float_lanes: f64,
    /// Lanes of f64 arithmetic (NVIDIA).
    pub double_lanes: f64,
    /// Lanes of arithmetic on pairs of 16-bit floats (NVIDIA).
    pub half_lanes: f64,
    /// Cycles for one wavefront of L1 or shared memory (NVIDIA: Turing's moves 64 bytes a cycle).
    pub wavefront_cycles: f64,
    /// The fewest cycles for one request to them (gpu-benches, `gpu-strides`).
    pub request_cycles: f64,
    /// L1 and shared memory together (NVIDIA).
    pub l1_bytes: u64,
    /// The sizes that shared memory's part may have, in KiB (NVIDIA).
    pub carveouts: &'static [u64],
    /// The largest cache of instructions that it has to itself (Accel-Sim; Turing's is assumed).
    pub instruction_cache_bytes: u64,
}

const TURING: Multiprocessor = Multiprocessor {
    float_lanes: 64.0,
    double_lanes: 2.0,
    half_lanes: 64.0,
    wavefront_cycles: 2.0,
    request_cycles: 2.0,
    l1_bytes: 96 << 10,
    carveouts: &[32, 64],
    instruction_cache_bytes: 46 << 10,
};

const GA100: Multiprocessor = Multiprocessor {
    double_lanes: 32.0,
    half_lanes: 128.0,
    wavefront_cycles: 1.0,
    request_cycles: 1.0,
    l1_bytes: 192 << 10,
    carveouts: &[0, 8, 16, 32, 64, 100, 132, 164],
    instruction_cache_bytes: 128 << 10,
    ..TURING
};

/// Ada's is the same in all of these.
const GA102: Multiprocessor = Multiprocessor {
    float_lanes: 128.0,
    wavefront_cycles: 1.0,
    l1_bytes: 128 << 10,
    carveouts: &[0, 8, 16, 32, 64, 100],
    instruction_cache_bytes: 128 << 10,
    ..TURING
};

const HOPPER: Multiprocessor = Multiprocessor {
    float_lanes: 128.0,
    double_lanes: 64.0,
    l1_bytes: 256 << 10,
    carveouts: &[0, 8, 16, 32, 64, 100, 132, 164, 196, 228],
    ..GA100
};

/// What the time on one card depends on.
#[derive(Debug, Clone, Copy)]
pub struct Hardware {
    /// Its [`Card::name`].
    pub name: &'static str,
    /// Each of them.
    pub multiprocessor: Multiprocessor,
    /// The boost clock, in hertz (NVIDIA).
    pub clock: f64,
    /// A multiprocessor's multiply-adds a cycle on its tensor cores, of 16-bit factors into f32 sums (NVIDIA).
    pub tensor_rate: f64,
    /// The same into f16 sums (NVIDIA).
    pub tensor_rate_in_half: f64,
    /// The L2 cache that one multiprocessor has near it: all, or half where it is partitioned (NVIDIA).
    pub l2_bytes: u64,
    /// Of the whole card, in a cycle (gpu-benches; for Turing, Accel-Sim's 32 for each slice).
    pub l2_bytes_per_cycle: f64,
    /// In cycles (gpu-benches; for Turing, Accel-Sim's L1 and L2 stages added).
    pub l2_latency: f64,
    /// The same from the other partition, if it has two (gpu-benches).
    pub far_l2_latency: f64,
    /// In cycles (gpu-benches; for Turing, Accel-Sim's DRAM stage added to those).
    pub dram_latency: f64,
    /// Nominal, in bytes a second (NVIDIA).
    pub dram_bandwidth: f64,
    /// From one small kernel's start to the next's, on a stream (gpu-benches, `gpu-small-kernels`; Turing has the A40's).
    pub launch_seconds: f64,
    /// The median error of the estimates, over all the times that were recorded on this card.
    pub measured_error: Option<MeasuredError>,
}

/// From `benches/estimates.py`. No estimate depends on it.
#[derive(Debug, Clone, Copy)]
pub struct MeasuredError {
    /// Relative.
    pub median: f64,
    /// How many times were recorded.
    pub recordings: u32,
    /// Of how many different kernels.
    pub kernels: u32,
}

const T4: Hardware = Hardware {
    name: "t4",
    multiprocessor: TURING,
    clock: 1.590e9,
    tensor_rate: 512.0,
    tensor_rate_in_half: 512.0,
    l2_bytes: 4 << 20,
    l2_bytes_per_cycle: 1024.0,
    l2_latency: 226.0,
    far_l2_latency: 226.0,
    dram_latency: 322.0,
    dram_bandwidth: 320e9,
    launch_seconds: 2.0e-6,
    measured_error: None,
};

const RTX_3090: Hardware = Hardware {
    name: "rtx3090",
    multiprocessor: GA102,
    clock: 1.695e9,
    tensor_rate: 256.0,
    l2_bytes: 6 << 20,
    l2_bytes_per_cycle: 1425.0,
    l2_latency: 250.0,
    far_l2_latency: 250.0,
    dram_latency: 547.0,
    dram_bandwidth: 936e9,
    measured_error: Some(MeasuredError { median: 0.036, recordings: 120, kernels: 2 }),
    ..T4
};

impl Hardware {
    /// The RTX 2080 Ti is the Founders Edition, the A100 has 40 GB, and the H100 is the SXM one.
    pub const ALL: [Self; 7] = [
        T4,
        Self {
            name: "rtx2080ti",
            clock: 1.635e9,
            tensor_rate: 256.0,
            l2_bytes: 5632 << 10,
            l2_bytes_per_cycle: 1408.0,
            dram_bandwidth: 616e9,
            measured_error: Some(MeasuredError { median: 0.072, recordings: 120, kernels: 2 }),
            ..T4
        },
        Self {
            name: "a100",
            multiprocessor: GA100,
            clock: 1.410e9,
            tensor_rate: 1024.0,
            tensor_rate_in_half: 1024.0,
            l2_bytes: 20 << 20,
            l2_bytes_per_cycle: 3830.0,
            l2_latency: 206.0,
            far_l2_latency: 388.0,
            dram_latency: 552.0,
            dram_bandwidth: 1555e9,
            launch_seconds: 2.7e-6,
            measured_error: Some(MeasuredError { median: 0.039, recordings: 60, kernels: 1 }),
        },
        Self {
            name: "a6000",
            clock: 1.800e9,
            tensor_rate: 512.0,
            dram_bandwidth: 768e9,
            measured_error: Some(MeasuredError { median: 0.292, recordings: 60, kernels: 1 }),
            ..RTX_3090
        },
        RTX_3090,
        Self {
            name: "rtx4090",
            clock: 2.520e9,
            l2_bytes: 72 << 20,
            l2_bytes_per_cycle: 2080.0,
            l2_latency: 274.0,
            far_l2_latency: 274.0,
            dram_latency: 624.0,
            dram_bandwidth: 1008e9,
            launch_seconds: 1.6e-6,
            measured_error: None,
            ..RTX_3090
        },
        Self {
            name: "h100",
            multiprocessor: HOPPER,
            clock: 1.980e9,
            tensor_rate: 2048.0,
            tensor_rate_in_half: 2048.0,
            l2_bytes: 25 << 20,
            l2_bytes_per_cycle: 3990.0,
            l2_latency: 280.0,
            far_l2_latency: 503.0,
            dram_latency: 686.0,
            dram_bandwidth: 3350e9,
            launch_seconds: 2.5e-6,
            measured_error: None,
        },
    ];

    /// Absent for a card that can be emulated but not estimated.
    pub fn of(card: Card) -> Option<Self> {
        Self::ALL.into_iter().find(|hardware| hardware.name == card.name)
    }

    /// In bytes a second.
    pub fn attainable_bandwidth(&self) -> f64 {
        self.dram_bandwidth * DRAM_EFFICIENCY
    }

    /// Cycles to a line's home in L2 and back, where fences and atomics act. Half of all lines are at home far away.
    pub(crate) fn coherent_latency(&self) -> f64 {
        f64::midpoint(self.l2_latency, self.far_l2_latency)
    }
}
