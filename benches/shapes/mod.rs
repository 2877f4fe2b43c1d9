//! The shapes and flags that the benchmarks share.

use lltm::unstable::{
    cell::{Dtype, Shape},
    gpu, torch,
};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use tch::Device;

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const USUAL_SHAPES: [Shape; 5] = [
    Shape::new(16, 32, 128),
    Shape::new(1, 32, 128),
    Shape::new(64, 256, 512),
    Shape::new(256, 1024, 1024),
    Shape::new(16, 32, 128).over(Some(128)),
];
const CPU_SHAPES: [Shape; 4] = [
    Shape::new(200, 700, 900),
    Shape::new(4096, 64, 64),
    Shape::new(24, 100, 200).over(Some(50)),
    Shape::new(64, 256, 512).over(Some(32)),
];
const LARGE_SEQUENCE: Shape = Shape::new(256, 1024, 1024).over(Some(16));

#[derive(clap::Args)]
#[group(id = "common")]
pub struct Args {
    /// Run on the GPU
    #[arg(short, long)]
    cuda: bool,
    /// Use f64
    #[arg(short, long)]
    double: bool,
    /// f32, f64, bf16 or f16
    #[arg(long, default_value = "f32", value_parser = |name: &str| Dtype::named(name).ok_or("not a dtype"))]
    dtype: Dtype,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(i32).range(1..=1024))]
    threads: i32,
    /// BxFxS, or BxFxSxT for a sequence [default: those of docs/methods/performance.md]
    #[arg(long, value_delimiter = ',', value_parser = parse_shape)]
    shapes: Vec<Shape>,
    /// This many seeded random shapes instead, of which every second is a sequence
    #[arg(long, conflicts_with = "shapes", value_name = "COUNT")]
    random: Option<usize>,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    pub fn apply(&self) -> Outcome<(Device, Dtype)> {
        tch::set_num_threads(self.threads);
        torch::set_tf32(false)?;
        Ok((if self.cuda { gpu::device(0)? } else { Device::Cpu }, if self.double { Dtype::F64 } else { self.dtype }))
    }

    pub fn shapes(&self) -> Vec<Shape> {
        match self.random {
            Some(count) => random_shapes(count),
            None if !self.shapes.is_empty() => self.shapes.clone(),
            None if self.cuda => {
                let mut shapes = [&USUAL_SHAPES[..], &[LARGE_SEQUENCE]].concat();
                // Time on a card is short, and sequences matter most there.
                shapes.sort_by_key(|shape| shape.steps.is_none());
                shapes
            }
            None => [&USUAL_SHAPES[..], &CPU_SHAPES].concat(),
        }
    }
}

/// Each size is uniform in its logarithm. A shape with more work than 256x1024x1024 is drawn again.
fn random_shapes(count: usize) -> Vec<Shape> {
    const MOST_MULTIPLY_ADDS: usize = 1 << 31;
    let mut generator = Pcg64::seed_from_u64(1);
    let mut size = |least: f64, most: f64| generator.random_range(least.ln()..most.ln()).exp().round() as usize;
    let mut shapes = Vec::new();
    while shapes.len() < count {
        let step = Shape::new(size(1.0, 4096.0), size(8.0, 2048.0), size(8.0, 2048.0));
        let shape = step.over((shapes.len() % 2 == 1).then(|| size(2.0, 128.0)));
        if shape.rows() * 3 * shape.state * shape.depth() <= MOST_MULTIPLY_ADDS {
            shapes.push(shape);
        }
    }
    shapes
}

fn parse_shape(text: &str) -> Result<Shape, &'static str> {
    match text.split('x').map(str::parse).collect::<Result<Vec<usize>, _>>().as_deref() {
        Ok(&[batch, features, state]) => Ok(Shape::new(batch, features, state)),
        Ok(&[batch, features, state, steps]) => Ok(Shape::new(batch, features, state).over(Some(steps))),
        _ => Err("expected BxFxS or BxFxSxT"),
    }
}
