//! The one result record that every command fills and every exporter reads.

use serde::{Deserialize, Serialize};

use super::statistics::{Design, Estimate, median};

/// The label on every time from the emulator or the virtual GPU.
pub const EMULATED: &str = "emulated on CPU, not GPU time";
/// Threads that waited for a core for this share of their time were sharing the cores.
pub const SHARED_CORE_WAIT: f64 = 0.1;

/// One thing measured at one shape, or the reason why it was not.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// `cell`, `model`, `mlp`, or `op` and the name of a reference's file.
    pub workload: String,
    /// An implementation, a kernel file or a model. May be the user's text.
    pub name: String,
    /// Sizes joined by `x`: `BxFxS` for the cell, the input's shape for a model.
    #[serde(default)]
    pub shape: String,
    pub steps: Option<usize>,
    /// `f32` or `f64`.
    #[serde(default)]
    pub dtype: String,
    /// `cpu`, or the GPU's name.
    #[serde(default)]
    pub device: String,
    #[serde(default)]
    pub threads: usize,
    /// What was timed: `autograd`, `direct`, `channels-last`.
    #[serde(default)]
    pub mode: String,
    #[serde(default)]
    pub clock: ClockKind,
    /// The times are those of GPU work run on the CPU.
    #[serde(default)]
    pub emulated: bool,
    /// The GPU lowered its clock while the samples were taken.
    #[serde(default)]
    pub throttled: bool,
    /// The share of their time that its threads were ready and had no core, where the system says. Of several
    /// processes, the most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub core_wait: Option<f64>,
    /// The name of the record before it, against which `--versus` timed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versus: Option<String>,
    /// Whether f32 products were allowed to use TF32. Absent on the CPU, and in files that do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tf32: Option<bool>,
    pub instruction_set: Option<String>,
    pub kernel_hash: Option<String>,
    /// Settings that differ from the defaults, as `NAME=VALUE,...`.
    pub configuration: Option<String>,
    /// The largest error against f64 over all tensors, each relative to its largest value.
    pub numerical_error: Option<f64>,
    pub peak_memory_bytes: Option<f64>,
    /// Why it was not timed, when that is no fault.
    pub skipped: Option<String>,
    /// What went wrong.
    pub failed: Option<String>,
    #[serde(default)]
    pub phases: Vec<Phase>,
    /// Fixed work, timed in turns with the phases. Its name says which work.
    pub control: Option<Phase>,
    /// Fixed work for every thread, if the runs were spread out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub product_control: Option<Phase>,
    /// A kernel that does nothing, timed in turns with the phases by a GPU's events. No pass can read less.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty_kernel: Option<Phase>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ClockKind {
    /// The host's clock, with the device synchronised at both ends.
    #[default]
    Wall,
    /// The GPU's events, with the cache as the last run left it.
    DeviceWarm,
    /// The GPU's events, after an untimed flush of the L2 cache.
    DeviceFlushed,
    /// The GPU's events around the replay of a CUDA graph.
    GraphReplay,
}

impl ClockKind {
    pub const ALL: [Self; 4] = [Self::Wall, Self::DeviceWarm, Self::DeviceFlushed, Self::GraphReplay];

    /// The name that files and tables use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Wall => "wall",
            Self::DeviceWarm => "device-warm",
            Self::DeviceFlushed => "device-flushed",
            Self::GraphReplay => "graph-replay",
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Phase {
    pub name: String,
    /// Seconds, in the order taken.
    pub samples: Vec<f64>,
    /// How many of the samples each process took. Empty if one took them all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub processes: Vec<usize>,
    /// Each sample is the mean of this many passes. Absent for a clock that never needs more than one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passes: Option<usize>,
    /// Floating-point operations in one run.
    pub flops: Option<f64>,
    /// The fewest bytes that one run must read and write.
    pub bytes: Option<f64>,
}

impl Record {
    /// The samples of a phase; none if it was not timed.
    pub fn samples(&self, phase: &str) -> &[f64] {
        self.phase(phase).map_or(&[], |found| &found.samples)
    }

    pub fn phase(&self, name: &str) -> Option<&Phase> {
        self.timed_phases().find(|phase| phase.name == name)
    }

    /// A GPU's events do not count the host's waits.
    pub fn has_shared_cores(&self) -> bool {
        self.clock == ClockKind::Wall && self.core_wait.is_some_and(|share| share >= SHARED_CORE_WAIT)
    }

    /// Adds the same measurement from another process. If that one has no times, neither has this.
    pub fn absorb(&mut self, other: Self) {
        if !other.is_timed() {
            if self.is_timed() {
                *self = other;
            }
            return;
        }
        let most = |own: Option<f64>, other: Option<f64>| own.into_iter().chain(other).reduce(f64::max);
        self.throttled |= other.throttled;
        self.core_wait = most(self.core_wait, other.core_wait);
        self.numerical_error = most(self.numerical_error, other.numerical_error);
        self.peak_memory_bytes = most(self.peak_memory_bytes, other.peak_memory_bytes);
        let beside = [&mut self.control, &mut self.product_control, &mut self.empty_kernel].into_iter().flatten();
        for own in self.phases.iter_mut().chain(beside) {
            let Some(other) = other.all_phases().find(|phase| phase.name == own.name) else { continue };
            if own.processes.is_empty() {
                own.processes.push(own.samples.len());
            }
            own.processes.push(other.samples.len());
            own.samples.extend(&other.samples);
        }
    }

    /// Its own phases, and the fixed work that took turns with them.
    pub fn all_phases(&self) -> impl Iterator<Item = &Phase> {
        self.phases.iter().chain(&self.control).chain(&self.product_control).chain(&self.empty_kernel)
    }

    /// The phases that have samples.
    pub fn timed_phases(&self) -> impl Iterator<Item = &Phase> {
        self.phases.iter().filter(|phase| !phase.samples.is_empty())
    }

    pub fn is_timed(&self) -> bool {
        self.timed_phases().next().is_some()
    }

    /// Whether its phases are an op's forward and backward.
    pub fn has_passes(&self) -> bool {
        matches!(self.workload.split(' ').next(), Some("cell" | "op"))
    }

    /// The name, with the configuration if there is one.
    pub fn variant(&self) -> String {
        self.configuration.as_ref().map_or_else(|| self.name.clone(), |settings| format!("{} {settings}", self.name))
    }

    /// The shape, with the steps if there are any.
    pub fn size(&self) -> String {
        self.steps.map_or_else(|| self.shape.clone(), |steps| format!("{}, {steps} steps", self.shape))
    }

    /// How it was run: `f32, cpu, 2 threads, autograd, wall clock`.
    pub fn conditions(&self) -> String {
        self.condition_list().join(", ")
    }

    /// Of its dtype. A file may name one that is not known, which is taken as f32.
    pub fn epsilon(&self) -> f64 {
        let fraction_bits = match self.dtype.as_str() {
            "f64" => 52,
            "f16" => 10,
            "bf16" => 7,
            _ => 23,
        };
        0.5_f64.powi(fraction_bits)
    }

    pub fn condition_list(&self) -> Vec<String> {
        let threads = format!("{} thread{}", self.threads, if self.threads == 1 { "" } else { "s" });
        let clock = format!("{} clock", self.clock.name());
        let emulated = if self.emulated { EMULATED } else { "" };
        let tf32 = if self.tf32 == Some(true) { "TF32 allowed" } else { "" };
        let parts = [self.dtype.as_str(), tf32, &self.device, &threads, &self.mode, &clock, emulated];
        parts.into_iter().filter(|part| !part.is_empty()).map(String::from).collect()
    }

    /// What must follow a printed time: nothing, or [`EMULATED`] in brackets.
    pub fn caveat(&self) -> String {
        if self.emulated { format!(" ({EMULATED})") } else { String::new() }
    }

    /// Enough to tell it from any other record.
    pub fn label(&self) -> String {
        format!("{} {} ({})", self.variant(), self.size(), self.conditions())
    }
}

impl Phase {
    /// The samples of each process.
    pub fn by_process(&self) -> Vec<&[f64]> {
        let mut rest = &self.samples[..];
        let parts: Vec<_> = self.processes.iter().map_while(|&count| rest.split_off(..count)).collect();
        if parts.is_empty() { vec![rest] } else { parts }
    }

    /// Its time over another's. Where both have several processes, those are the observations.
    pub fn over(&self, other: &Self, design: Design) -> Estimate {
        let processes = [self, other].map(Self::by_process);
        if processes.iter().any(|processes| processes.len() == 1) {
            return Estimate::of_ratio(&self.samples, &other.samples, design);
        }
        let [own, others] = processes;
        if design == Design::Apart {
            let [own, others] = [own, others].map(|processes| processes.into_iter().map(median).collect::<Vec<_>>());
            return Estimate::of_ratio(&own, &others, design);
        }
        let within = own.into_iter().zip(others).map(|(own, other)| Estimate::of_ratio(own, other, design).value);
        let ratios: Vec<f64> = within.collect();
        Estimate::of_ratio(&ratios, &vec![1.0; ratios.len()], design)
    }

    /// At the median time.
    pub fn flops_per_second(&self) -> Option<f64> {
        self.rate(self.flops?)
    }

    /// At the median time.
    pub fn bytes_per_second(&self) -> Option<f64> {
        self.rate(self.bytes?)
    }

    fn rate(&self, amount: f64) -> Option<f64> {
        Some(amount / median(&self.samples)).filter(|rate| rate.is_finite())
    }
}
