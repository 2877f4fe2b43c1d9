//! A kernel that does nothing, to show the least that a GPU's clock can read.

use super::{Stopwatch, Workload};
use crate::{
    Result,
    gpu::{EmptyKernel, Target},
};

pub struct EmptyLaunch(EmptyKernel);

impl EmptyLaunch {
    pub fn new(target: Target) -> Result<Self> {
        EmptyKernel::load(target).map(Self)
    }
}

impl Workload for EmptyLaunch {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        watch.time_passes("empty-kernel", |_| self.0.launch()).map(drop)
    }
}
