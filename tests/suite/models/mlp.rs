//! `lltm-bench mlp`.

use lltm::unstable::models::MlpWorkload;
use tch::{Device, Tensor};

use super::{relative_error, saved_records};
use crate::support::{bench, expect};

#[test]
fn every_backward_gives_the_gradients_of_the_stated_network_and_loss() {
    let workload = MlpWorkload::new(7, 3, Device::Cpu).unwrap();
    let state = workload.network.state();
    let shapes = ["0", "2", "4", "6"].map(|layer| state[&format!("{layer}.weight")].size());
    assert_eq!(shapes, [[7, 7], [7, 7], [128, 7], [128, 128]]);
    let linear = |x: &Tensor, layer| x.mm(&state[&format!("{layer}.weight")].tr()) + &state[&format!("{layer}.bias")];
    let output = linear(&linear(&linear(&linear(&workload.input, 0).relu(), 2).relu(), 4).tanh(), 6);
    let loss = (output - &workload.target).square().mean(None);
    let expected = Tensor::run_backward(&[loss], &state.values().collect::<Vec<_>>(), false, false);
    let joined =
        |gradients: &[Tensor]| Tensor::cat(&gradients.iter().map(|it| it.flatten(0, -1)).collect::<Vec<_>>(), 0);
    for _ in 0..2 {
        assert!(relative_error(&joined(&workload.backward().unwrap()), &joined(&expected)) < 1e-5);
    }
}

#[test]
fn each_figure_is_the_total_of_its_phase_and_a_table_follows() {
    let folder = tempfile::tempdir().unwrap();
    let printed = expect(bench("mlp -n 64,256 -b 2,128 -r 7 --threads 1 --json o.json").current_dir(&folder), 0, &[]);
    let lines: Vec<&str> = printed.stdout.lines().collect();
    let records = &saved_records(&folder.path().join("o.json"))[..4];
    for (block, (title, phase)) in lines.chunks(3).zip([("FORWARD", "forward"), ("BACKWARD", "backward")]) {
        let samples: Vec<f64> = records.iter().flat_map(|record| record.samples(phase)).copied().collect();
        assert_eq!(samples.len(), 4 * 7);
        assert_eq!(block[0], format!("---------- {title} ----------"));
        assert_eq!(block[1], format!("{title} @ CPU ===> {:.4} s.", samples.iter().sum::<f64>()));
        assert_eq!(block[2] == format!("{title} @ GPU ===> skipped (no GPU)"), !tch::Cuda::is_available());
    }
    let rows = lines[8..12].iter().map(|line| line.split_whitespace().take(3).collect::<Vec<_>>().join(" "));
    assert_eq!(rows.collect::<Vec<_>>(), ["cpu 64 2", "cpu 64 128", "cpu 256 2", "cpu 256 128"]);
}

#[test]
fn impossible_grids_are_refused() {
    expect(&mut bench("mlp -n 0"), 2, &["whole number from 1"]);
    expect(&mut bench("mlp -n 8,9000000000"), 2, &["width 9000000000 at batch size 32 needs about"]);
    expect(&mut bench("mlp -r 9000000000000000"), 2, &["the limit here is"]);
    expect(&mut bench("mlp --device 99"), 3, &["99"]);
}
