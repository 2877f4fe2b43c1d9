//! `new-kernel --from`: every rung is right on every generation of card.

use super::Kernel;
use crate::support::{bench, expect};

fn written(rung: &str) -> Kernel {
    let kernel = Kernel::named("my.cu", String::new());
    expect(bench(&format!("new-kernel --force --from {rung}")).arg(&kernel.path), 0, &["Wrote"]);
    kernel
}

macro_rules! tests {
    ($($name:ident),*) => {$(
        #[test(slow)]
        fn $name() {
            let kernel = written(&stringify!($name).replace('_', "-"));
            for architecture in [75, 86, 90] {
                kernel.passes(&format!("--arch sm_{architecture}"), &["on the emulator"]);
            }
        }
    )*};
}

tests![naive, gates, tiled, tensor_cores, persistent];

#[test(slow)]
fn the_tiled_kernels_take_every_released_value() {
    let kernel = written("tiled");
    kernel.passes("--all-values -b 5 -f 9 -s 35", &["with FORWARD_LANES=32", "with BACKWARD_SLICES=64"]);
    for config in
        ["FORWARD_ROWS=3,BACKWARD_PACKS=3,BACKWARD_SLICES=7,BACKWARD_ROWS=5", "BACKWARD_PACKS=1,BACKWARD_SLICES=2"]
    {
        kernel.passes(&format!("--config {config} -b 7 -f 8 -s 28"), &[]);
    }
    let library = "check --emulate -b 3 --plan library --config BACKWARD_GATE_THREADS=128";
    expect(&mut bench(library), 0, &["cuda: Ok"]);
}
