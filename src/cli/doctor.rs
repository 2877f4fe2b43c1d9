//! `lltm-bench doctor`.

use tch::Device;

use super::output;
use crate::{
    Result,
    cell::{cpu, cuda},
    files,
    gpu::{
        self, Target,
        compile::{Compiler, Toolchain},
    },
    run::try_kernels,
    torch,
};

pub fn run() -> Result<()> {
    let cuda_half = if tch::utils::has_cudart() { "its CUDA half is loaded" } else { "CPU only" };
    let gpus: Vec<_> =
        (0..gpu::device_count()).map(|index| format!("{index}: {}", gpu::device_name(Device::Cuda(index)))).collect();
    let target = if gpus.is_empty() { Target::emulator(true) } else { Target::Gpu(0) };
    let found = |present: bool, text: String, remedy: &str| if present { text } else { format!("missing: {remedy}") };
    let nvcc = match (Compiler::nvcc(), Toolchain::find()) {
        (Ok(Compiler { program, version }), _) => format!("{version} ({})", program.display()),
        (Err(cause), Ok(other)) => {
            format!("missing: {cause}. Until then, libtorch's {} compiles kernels", other.version())
        }
        (Err(cause), Err(_)) => format!("missing: {cause}. It is needed for --kernel, `inspect` and `tune cuda`"),
    };
    let place = if gpus.is_empty() { "the emulator" } else { "GPU 0" };
    let kernels = try_kernels(target).map(|()| format!("right at one shape on {place}"));
    let rows = [
        ("lltm-bench", env!("CARGO_PKG_VERSION").into()),
        ("libtorch", format!("{}, {cuda_half}", torch::libtorch_version())),
        ("CPU", format!("{} threads; {}", tch::get_num_threads(), cpu::instruction_sets().join(", "))),
        ("driver", gpu::installed_driver().map_or_else(|cause| format!("missing: {cause}"), |_| "installed".into())),
        ("GPU", found(!gpus.is_empty(), gpus.join(", "), &format!("{}. --emulate needs no GPU", gpu::why_no_gpu()))),
        (
            "GPU binary",
            found(
                !cuda::ARCHITECTURES.is_empty(),
                format!("{}, and PTX", cuda::ARCHITECTURES),
                "this build had no nvcc; rebuild with scripts/cargo, or with NVCC set",
            ),
        ),
        ("kernels", kernels.clone().unwrap_or_else(|cause| format!("broken: {cause}"))),
        ("nvcc", nvcc),
        (
            "cache",
            files::cache_directory("")
                .map_or_else(|cause| format!("missing: {cause}"), |path| path.display().to_string()),
        ),
    ];
    rows.into_iter().try_for_each(|(name, state)| output::line(format!("{name:<11} {state}")))?;
    kernels.map(drop)
}
