//! The shapes and flags that the benchmarks share.

use lltm::unstable::{
    cell::{Dtype, Shape},
    gpu, torch,
};
use tch::Device;

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const USUAL_SHAPES: [Shape; 5] = [
    Shape::new(16, 32, 128),
    Shape::new(1, 32, 128),
    Shape::new(64, 256, 512),
    Shape::new(256, 1024, 1024),
    Shape::new(16, 32, 128).over(Some(128)),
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
    /// BxFxS, or BxFxSxT for a sequence [default: five, and on a GPU also a large sequence]
    #[arg(long, value_delimiter = ',', value_parser = parse_shape)]
    shapes: Vec<Shape>,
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
        let usual = USUAL_SHAPES.into_iter().chain(self.cuda.then_some(LARGE_SEQUENCE));
        if self.shapes.is_empty() { usual.collect() } else { self.shapes.clone() }
    }
}

fn parse_shape(text: &str) -> Result<Shape, &'static str> {
    match text.split('x').map(str::parse).collect::<Result<Vec<usize>, _>>().as_deref() {
        Ok(&[batch, features, state]) => Ok(Shape::new(batch, features, state)),
        Ok(&[batch, features, state, steps]) => Ok(Shape::new(batch, features, state).over(Some(steps))),
        _ => Err("expected BxFxS or BxFxSxT"),
    }
}
