//! What fits on a device.

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
};

use super::{Target, virtual_gpu::Card};
use crate::Result;

#[derive(Debug, Clone, Copy)]
pub struct Limits {
    /// 90 for sm_90.
    pub architecture: u32,
    pub multiprocessors: u32,
    /// For a block that asks for it.
    pub shared_bytes: u32,
}

impl Limits {
    /// Of the card that the emulator has for this architecture, or else of an H100.
    pub fn typical(architecture: u32) -> Self {
        Self { architecture, ..Self::of_card(Card::of(architecture).unwrap_or(Card::H100)) }
    }

    pub fn of_card(card: Card) -> Self {
        Self {
            architecture: card.architecture,
            multiprocessors: card.multiprocessors,
            shared_bytes: card.most_shared_bytes_per_block(),
        }
    }

    pub fn of(target: Target) -> Result<Self> {
        if let Target::Emulator { card, .. } = target {
            return Ok(Self::of_card(card));
        }
        let context = target.context()?;
        Ok(Self {
            architecture: target.architecture()?,
            multiprocessors: context.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
            shared_bytes: context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as u32,
        })
    }
}
