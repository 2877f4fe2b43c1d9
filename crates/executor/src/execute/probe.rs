//! Finds the blocks that return at once, as those past the edge of the data do. Nothing is written.

use super::{
    context::{Cluster, Common, Context, Grid},
    program::Action,
    special::unflatten,
    warp::Warp,
};
use crate::{Kernel, Launch, Memory, Options, Profiling};

/// A warp that runs more instructions than this has work.
const MOST_IDLE_INSTRUCTIONS: u32 = 512;

/// Those of these places in the grid whose blocks have work.
pub fn busy_blocks(kernel: &Kernel, launch: &Launch, memory: &Memory, mut places: Vec<u64>) -> Vec<u64> {
    let options = Options { checked: false, keeps_going: false, profiling: Profiling::Off, ..launch.options };
    let launch = &Launch { options, tracing: Default::default(), ..launch.clone() };
    let common = Common::new(kernel, launch, memory, 1);
    let mut grid = Grid::new(&common);
    let mut cluster = Cluster::new(&grid);
    let count = launch.block.iter().product::<u32>().div_ceil(32);
    let mut warps: Vec<Warp> = (0..count).map(|index| Warp::new(&grid, 0, index)).collect();
    places.retain(|&place| {
        warps.iter_mut().any(|warp| {
            warp.restart(&grid, 1, unflatten(place, launch.grid));
            Context { grid: &mut grid, cluster: &mut cluster, warp, pc: 0 }.has_work()
        })
    });
    places
}

impl Context<'_, '_> {
    /// Whether any lane does more than read and compute a little.
    fn has_work(&mut self) -> bool {
        let program = &self.grid.kernel.program;
        let mut groups = vec![(program.routines.last().map_or(0, |kernel| kernel.entry), self.warp.alive)];
        for _ in 0..MOST_IDLE_INSTRUCTIONS {
            let Some((pc, group)) = groups.pop() else { return false };
            let operation = &program.operations[pc];
            let lanes = operation.guard.map_or(group, |guard| group & self.warp.registers.mask(guard));
            self.pc = pc;
            let gone = match &operation.action {
                _ if lanes == 0 => 0,
                Action::Compute(run) => {
                    run(&mut self.warp.registers, lanes);
                    0
                }
                Action::Effect(run) if program.origins[pc].only_reads && run(self, lanes).is_ok() => 0,
                &Action::Branch(target) | &Action::Jump(target) => {
                    groups.push((target, lanes));
                    lanes
                }
                Action::Exit => lanes,
                _ => return true,
            };
            groups.extend((group & !gone != 0).then_some((pc + 1, group & !gone)));
        }
        true
    }
}
