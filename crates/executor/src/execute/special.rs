//! Special registers whose values are fixed for a thread's life.

use super::context::Grid;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Special {
    /// The number is the axis.
    Thread(usize),
    BlockSize(usize),
    Block(usize),
    GridSize(usize),
    Cluster(usize),
    Clusters(usize),
    BlockInCluster(usize),
    ClusterSize(usize),
    RankInCluster,
    BlocksInCluster,
    IsExplicitCluster,
    Lane,
    Warp,
    Warps,
    Multiprocessor,
    Multiprocessors,
    LanesBelow {
        or_equal: bool,
    },
    LanesAbove {
        or_equal: bool,
    },
    OwnLane,
    DynamicSharedBytes,
    TotalSharedBytes,
    /// The halves of the address at which a cooperative grid synchronises.
    WorkspaceHigh,
    WorkspaceLow,
    Zero,
}

/// The coordinates of a linear index, of which x varies fastest.
pub fn unflatten(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let x = u64::from(x);
    let y = u64::from(y);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

impl Special {
    pub fn named(name: &str) -> Option<Self> {
        if let Some((vector, axis)) = name.split_once('.') {
            let axis = ["x", "y", "z"].iter().position(|known| *known == axis)?;
            return Some(match vector {
                "%tid" => Self::Thread(axis),
                "%ntid" => Self::BlockSize(axis),
                "%ctaid" => Self::Block(axis),
                "%nctaid" => Self::GridSize(axis),
                "%clusterid" => Self::Cluster(axis),
                "%nclusterid" => Self::Clusters(axis),
                "%cluster_ctaid" => Self::BlockInCluster(axis),
                "%cluster_nctaid" => Self::ClusterSize(axis),
                _ => return None,
            });
        }
        Some(match name {
            "%cluster_ctarank" => Self::RankInCluster,
            "%cluster_nctarank" => Self::BlocksInCluster,
            "%is_explicit_cluster" => Self::IsExplicitCluster,
            "%laneid" => Self::Lane,
            "%warpid" => Self::Warp,
            "%nwarpid" => Self::Warps,
            "%smid" => Self::Multiprocessor,
            "%nsmid" => Self::Multiprocessors,
            "%lanemask_lt" => Self::LanesBelow { or_equal: false },
            "%lanemask_le" => Self::LanesBelow { or_equal: true },
            "%lanemask_gt" => Self::LanesAbove { or_equal: false },
            "%lanemask_ge" => Self::LanesAbove { or_equal: true },
            "%lanemask_eq" => Self::OwnLane,
            "%dynamic_smem_size" => Self::DynamicSharedBytes,
            "%total_smem_size" => Self::TotalSharedBytes,
            "%envreg1" => Self::WorkspaceHigh,
            "%envreg2" => Self::WorkspaceLow,
            _ if name == "%gridid" || name.starts_with("%envreg") => Self::Zero,
            _ => return None,
        })
    }

    /// Whether it is the same for all the threads of a block. The others are the same in every block.
    pub fn is_uniform(self) -> bool {
        use Special::*;
        !matches!(self, Thread(_) | Lane | Warp | LanesBelow { .. } | LanesAbove { .. } | OwnLane)
    }

    pub fn value(self, grid: &Grid, block: [u32; 3], thread: u32) -> u64 {
        let launch = grid.launch;
        let lane = thread % 32;
        let in_cluster = |axis: usize| block[axis] % launch.cluster[axis];
        let own = |or_equal: bool| u32::from(or_equal) << lane;
        u64::from(match self {
            Self::Thread(axis) => unflatten(thread.into(), launch.block)[axis],
            Self::BlockSize(axis) => launch.block[axis],
            Self::Block(axis) => block[axis],
            Self::GridSize(axis) => launch.grid[axis],
            Self::Cluster(axis) => block[axis] / launch.cluster[axis],
            Self::Clusters(axis) => launch.grid[axis] / launch.cluster[axis],
            Self::BlockInCluster(axis) => in_cluster(axis),
            Self::ClusterSize(axis) => launch.cluster[axis],
            Self::RankInCluster => (0..3).rev().fold(0, |rank, axis| rank * launch.cluster[axis] + in_cluster(axis)),
            Self::BlocksInCluster => launch.cluster.iter().product(),
            Self::IsExplicitCluster => (launch.cluster != [1; 3]).into(),
            Self::Lane => lane,
            Self::Warp => thread / 32,
            Self::Warps => launch.card.threads_per_multiprocessor / 32,
            Self::Multiprocessor => block[0] % launch.card.multiprocessors,
            Self::Multiprocessors => launch.card.multiprocessors,
            Self::LanesBelow { or_equal } => ((1 << lane) - 1) | own(or_equal),
            Self::LanesAbove { or_equal } => u32::MAX << 1 << lane | own(or_equal),
            Self::OwnLane => own(true),
            Self::DynamicSharedBytes => launch.dynamic_shared_bytes,
            Self::TotalSharedBytes => launch.dynamic_shared_bytes + grid.kernel.static_shared_bytes(),
            Self::WorkspaceHigh => (grid.space.workspace_address() >> 32) as u32,
            Self::WorkspaceLow => grid.space.workspace_address() as u32,
            Self::Zero => 0,
        })
    }
}

pub fn flatten(index: [u32; 3], sizes: [u32; 3]) -> u64 {
    index.into_iter().zip(sizes).rev().fold(0, |place, (index, size)| place * u64::from(size) + u64::from(index))
}
