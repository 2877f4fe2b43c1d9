//! Times one multi-layer perceptron.

use tch::Device;

use crate::{
    Result, bench, gpu,
    models::MlpWorkload,
    report::Record,
    runner::Observer,
    timing::{self, Runs, Sampling, WallClock},
};

pub fn time_mlp(
    width: usize,
    batch: usize,
    device: Device,
    runs: usize,
    seed: u64,
    observer: &dyn Observer,
) -> Result<Record> {
    tch::manual_seed(seed as i64);
    let mut workload = MlpWorkload::new(width as i64, batch as i64, device)?;
    let device_name = gpu::device_name(device);
    let steps = observer.begin(&format!("width {width}, batch {batch} on {device_name}"), runs);
    let sampling = Sampling::new(Runs::Exactly(runs));
    let progress = &mut |progress: timing::Progress| steps.reach(progress.runs_done, runs);
    let (mut measured, core_wait) =
        timing::measure_with_core_wait(&mut [&mut workload], &mut WallClock::new(device), &sampling, progress)?;
    let mut phases = measured.remove(0);
    for phase in &mut phases {
        phase.flops = Some(MlpWorkload::flops(&phase.name, width as f64, batch as f64));
    }
    Ok(Record {
        workload: "mlp".into(),
        name: "mlp".into(),
        shape: format!("{batch}x{width}"),
        dtype: "f32".into(),
        mode: "autograd".into(),
        phases,
        core_wait,
        ..bench::describe_device(device)
    })
}
