//! The cards that can be emulated, and their limits.

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};

/// A model of GPU. It is stored by its name.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Card {
    /// What `--card` calls it.
    pub name: &'static str,
    /// 90 for sm_90.
    pub architecture: u32,
    /// The card whose limits these are.
    pub model: &'static str,
    /// How many it has.
    pub multiprocessors: u32,
    /// The most that can be resident on one.
    pub threads_per_multiprocessor: u32,
    /// The most that can be resident on one.
    pub blocks_per_multiprocessor: u32,
    /// What the resident blocks share.
    pub shared_bytes_per_multiprocessor: u32,
}

impl Card {
    /// Those of one multiprocessor, all of which one block may use.
    pub const REGISTERS: u32 = 64 << 10;

    /// Turing.
    pub const T4: Self = Self::new("t4", 75, "T4", 40, 1024, 16, 64);
    /// Ampere.
    pub const A100: Self = Self::new("a100", 80, "A100", 108, 2048, 32, 164);
    /// Hopper, the default.
    pub const H100: Self = Self::new("h100", 90, "H100", 132, 2048, 32, 228);
    /// Oldest first. The first of each architecture stands for it.
    pub const ALL: [Self; 8] = [
        Self::T4,
        Self::new("rtx2080ti", 75, "RTX 2080 Ti", 68, 1024, 16, 64),
        Self::A100,
        Self::new("rtx3090", 86, "RTX 3090", 82, 1536, 16, 100),
        Self::new("a6000", 86, "RTX A6000", 84, 1536, 16, 100),
        Self::new("orin", 87, "Jetson AGX Orin", 16, 1536, 16, 164),
        Self::new("rtx4090", 89, "RTX 4090", 128, 1536, 24, 100),
        Self::H100,
    ];

    const fn new(
        name: &'static str,
        architecture: u32,
        model: &'static str,
        multiprocessors: u32,
        threads_per_multiprocessor: u32,
        blocks_per_multiprocessor: u32,
        shared_kibibytes: u32,
    ) -> Self {
        Self {
            name,
            architecture,
            model,
            multiprocessors,
            threads_per_multiprocessor,
            blocks_per_multiprocessor,
            shared_bytes_per_multiprocessor: shared_kibibytes << 10,
        }
    }

    /// The card of this architecture, if it can be emulated.
    pub fn of(architecture: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|card| card.architecture == architecture)
    }

    /// The card that has this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|card| card.name == name)
    }

    /// What the driver keeps of each block's shared memory.
    pub fn reserved_shared_bytes(self) -> u32 {
        if self.architecture >= 80 { 1024 } else { 0 }
    }

    /// Static and dynamic together, for a kernel that has asked for it.
    pub fn most_shared_bytes_per_block(self) -> u32 {
        self.shared_bytes_per_multiprocessor - self.reserved_shared_bytes()
    }

    /// Warps that fit in one multiprocessor's registers. Each has whole units of one of its four register files.
    pub fn resident_warps(registers_per_thread: u32) -> u32 {
        const UNIT: u32 = 256;
        const FILES: u32 = 4;
        Self::REGISTERS / FILES / registers_per_thread.max(1).saturating_mul(32).next_multiple_of(UNIT) * FILES
    }

    /// Blocks that fit on one multiprocessor together, if their registers do.
    pub fn resident_blocks(self, threads: u32, shared_bytes: u32) -> u32 {
        let by_threads = self.threads_per_multiprocessor / threads.max(1).next_multiple_of(32);
        let unit = if self.architecture >= 80 { 128 } else { 256 };
        let footprint =
            shared_bytes.saturating_add(self.reserved_shared_bytes()).clamp(1, 1 << 30).next_multiple_of(unit);
        by_threads.min(self.shared_bytes_per_multiprocessor / footprint).min(self.blocks_per_multiprocessor)
    }
}

impl Serialize for Card {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.name.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Card {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        Self::named(&name).ok_or_else(|| D::Error::custom(format!("no card is called {name:?}")))
    }
}
