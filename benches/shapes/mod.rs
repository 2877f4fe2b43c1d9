//! The shapes and flags that the benchmarks share.

use lltm::unstable::{
    cell::{Dtype, Shape},
    gpu, torch,
};
use tch::Device;

pub type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

#[derive(clap::Args)]
#[group(id = "common")]
pub struct Args {
    /// Run on the GPU
    #[arg(short, long)]
    cuda: bool,
    /// Use f64
    #[arg(short, long)]
    double: bool,
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(i32).range(1..=1024))]
    threads: i32,
    /// BxFxS, or BxFxSxT for a sequence
    #[arg(long, value_delimiter = ',', value_parser = parse_shape)]
    #[arg(default_value = "16x32x128,1x32x128,64x256x512,256x1024x1024,16x32x128x128")]
    shapes: Vec<Shape>,
    /// cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Args {
    pub fn apply(&self) -> Outcome<(Device, Dtype)> {
        tch::set_num_threads(self.threads);
        torch::forbid_tf32()?;
        Ok((if self.cuda { gpu::device(0)? } else { Device::Cpu }, if self.double { Dtype::F64 } else { Dtype::F32 }))
    }

    pub fn shapes(&self) -> Vec<Shape> {
        self.shapes.clone()
    }
}

fn parse_shape(text: &str) -> Result<Shape, &'static str> {
    match text.split('x').map(str::parse).collect::<Result<Vec<usize>, _>>().as_deref() {
        Ok(&[batch, features, state]) => Ok(Shape::new(batch, features, state)),
        Ok(&[batch, features, state, steps]) => Ok(Shape::new(batch, features, state).over(Some(steps))),
        _ => Err("expected BxFxS or BxFxSxT"),
    }
}
