//! The part of a grid whose blocks have work. Programs often launch more blocks than their data needs.

use std::array::from_fn;

/// The blocks that are asked whether they have work.
const MOST_PROBED: u64 = 2048;

/// Gives those of some places in the grid whose blocks have work.
pub type Probe<'a> = &'a dyn Fn(Vec<u64>) -> Vec<u64>;

/// One number from each of `count` equal parts of `0..end`. Steps of the golden ratio keep them out of line with a
/// grid's rows.
pub fn stratified(count: u64, end: u64) -> impl Iterator<Item = u64> {
    const GOLDEN: f64 = 0.618_033_988_749_895;
    let count = count.min(end);
    let start = move |part: u64| (u128::from(part) * u128::from(end) / u128::from(count)) as u64;
    let within = move |part: u64| (0.5 + part as f64 * GOLDEN).fract() * (start(part + 1) - start(part)) as f64;
    (0..count).map(move |part| start(part) + within(part) as u64)
}

pub struct Region {
    grid: [u64; 3],
    /// Along each axis, the first and the last coordinate that has work.
    pub bounds: [[u64; 2]; 3],
    /// Whether all blocks within the bounds have work.
    pub is_solid: bool,
    pub blocks: u64,
    /// Places that are known to have work, spread evenly and in order.
    pub busy: Vec<u64>,
    /// The place that is known to have work and is nearest to the middle.
    pub centre: u64,
}

impl Region {
    pub fn find(grid: [u64; 3], probe: Probe) -> Self {
        let all: u64 = grid.iter().product();
        let probed: Vec<u64> = stratified(MOST_PROBED, all).collect();
        let busy = Some(probe(probed.clone())).filter(|busy| !busy.is_empty()).unwrap_or_else(|| probed.clone());
        let blocks = (u128::from(all) * busy.len() as u128 / probed.len() as u128) as u64;
        let mut region = Self { grid, bounds: grid.map(|size| [0, size - 1]), is_solid: true, blocks, busy, centre: 0 };
        if blocks < all {
            region.bounds = from_fn(|axis| {
                let coordinates = region.busy.iter().map(|&place| region.coordinate(place, axis));
                coordinates.fold([u64::MAX, 0], |[first, last], own| [first.min(own), last.max(own)])
            });
        }
        let distance = |place: &u64| -> u64 {
            (0..3).map(|axis| region.coordinate(*place, axis).abs_diff(region.middle(axis))).sum()
        };
        region.centre = region.busy.iter().copied().min_by_key(distance).unwrap_or(0);
        let is_within = |&&place: &&u64| {
            (0..3)
                .all(|axis| (region.bounds[axis][0]..=region.bounds[axis][1]).contains(&region.coordinate(place, axis)))
        };
        region.is_solid = probed.iter().filter(is_within).count() == region.busy.len();
        if region.is_solid && blocks < all {
            region.bounds = from_fn(|axis| {
                let [first, last] = region.bounds[axis];
                [region.furthest(axis, first, 0, probe), region.furthest(axis, last, grid[axis] - 1, probe)]
            });
            region.blocks = region.extent().iter().product();
        }
        if region.is_solid {
            region.centre = (0..3).map(|axis| region.middle(axis) * region.stride(axis)).sum();
        }
        region
    }

    fn middle(&self, axis: usize) -> u64 {
        u64::midpoint(self.bounds[axis][0], self.bounds[axis][1])
    }

    /// The coordinate with work that is nearest to `limit`, by halving from one that is known to have work.
    fn furthest(&self, axis: usize, mut known: u64, mut limit: u64, probe: Probe) -> u64 {
        while known != limit {
            let step = known.abs_diff(limit).div_ceil(2);
            let (middle, before) =
                if limit > known { (known + step, known + step - 1) } else { (known - step, known - step + 1) };
            if probe(vec![self.moved(self.centre, axis, middle)]).is_empty() { limit = before } else { known = middle }
        }
        known
    }

    pub fn extent(&self) -> [u64; 3] {
        self.bounds.map(|[first, last]| last - first + 1)
    }

    fn stride(&self, axis: usize) -> u64 {
        self.grid[..axis].iter().product()
    }

    pub fn coordinate(&self, place: u64, axis: usize) -> u64 {
        place / self.stride(axis) % self.grid[axis]
    }

    /// The place that differs from this one in one coordinate.
    pub fn moved(&self, place: u64, axis: usize, coordinate: u64) -> u64 {
        place - self.coordinate(place, axis) * self.stride(axis) + coordinate * self.stride(axis)
    }
}

#[cfg(test)]
mod tests {
    use super::Region;

    #[test]
    fn a_box_is_found_exactly_and_a_triangle_nearly() {
        let find = |has_work: fn(u64, u64) -> bool| {
            let probe =
                |places: Vec<u64>| places.into_iter().filter(|place| has_work(place % 3000, place / 3000)).collect();
            Region::find([3000, 700, 1], &probe)
        };
        let solid = find(|x, y| (5..1001).contains(&x) && y < 33);
        assert_eq!((solid.bounds, solid.blocks, solid.is_solid), ([[5, 1000], [0, 32], [0, 0]], 996 * 33, true));
        assert_eq!(solid.centre, 16 * 3000 + 502);
        let triangle = find(|x, y| x * 700 < y * 3000);
        assert!(!triangle.is_solid && (triangle.blocks as f64 / (1500.0 * 700.0) - 1.0).abs() < 0.03);
        assert_eq!(find(|_, _| false).blocks, 3000 * 700);
    }
}
