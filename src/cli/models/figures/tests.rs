//! From a model's calls to the printed figures, on a clock that only the model moves.

use std::{cell::Cell, rc::Rc};

use tch::{Device, Kind, Tensor};

use super::*;
use crate::{
    models::{Architecture, Model, ModelWorkload, timed::Subject},
    report::Phase,
    timing::{self, Clock, Runs, Sampling},
};

/// Backward runs inside libtorch, so this clock charges for it when it finds that the last graph has been used.
struct FakeClock {
    now: Rc<Cell<f64>>,
    started: f64,
    weight: Tensor,
    graph: Rc<Cell<Option<Tensor>>>,
}

impl Clock for FakeClock {
    fn start(&mut self) -> Result<()> {
        self.started = self.now.get();
        Ok(())
    }

    fn stop(&mut self) -> Result<f64> {
        if let Some(output) = self.graph.take() {
            // A backward that has run has freed the graph, and a second one fails.
            match Tensor::f_run_backward(&[&output], &[&self.weight], true, false) {
                Ok(_) => self.graph.set(Some(output)),
                Err(_) => self.now.set(self.now.get() + 0.0234567),
            }
        }
        Ok(self.now.get() - self.started)
    }

    fn elapsed(&self) -> f64 {
        self.now.get()
    }
}

struct FakeModel {
    now: Rc<Cell<f64>>,
    weight: Tensor,
    graph: Rc<Cell<Option<Tensor>>>,
    train: bool,
    calls: Cell<usize>,
}

impl Model for FakeModel {
    fn set_train(&mut self, train: bool) -> Result<()> {
        // Long, so that it shows if it is timed.
        self.now.set(self.now.get() + 0.5);
        self.train = train;
        Ok(())
    }

    fn forward(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let input = &inputs[0];
        let output = input * &self.weight;
        let call = self.calls.replace(self.calls.get() + 1);
        // A run makes three calls: forward, the training step's forward, and inference.
        let seconds = match (call % 3, self.train, output.requires_grad()) {
            (0, true, true) => 0.0123456,
            (1, true, true) => 0.1,
            (2, false, false) => 0.0099,
            other => panic!("wrong mode: (call, train, gradients) = {other:?}"),
        };
        let cold = if call < 3 { 100.0 } else { 0.0 };
        self.now.set(self.now.get() + seconds + cold);
        self.graph.set(output.requires_grad().then(|| output.shallow_clone()));
        Ok(vec![output])
    }

    fn parameters(&self) -> Result<Vec<Tensor>> {
        Ok(vec![self.weight.shallow_clone()])
    }
}

fn measure_fake_model(runs: Runs) -> Record {
    let ones = || Tensor::ones([2], (Kind::Float, Device::Cpu));
    let now = Rc::default();
    let graph = Rc::default();
    let weight = ones().set_requires_grad(true);
    let mut clock =
        FakeClock { now: Rc::clone(&now), started: 0.0, weight: weight.shallow_clone(), graph: Rc::clone(&graph) };
    let model = FakeModel { now, weight, graph, train: false, calls: Cell::new(0) };
    let mut workload = ModelWorkload::new(Box::new(model), vec![ones()], false).unwrap();
    let phases = timing::measure(&mut [&mut workload], &mut clock, &Sampling::new(runs), &mut |_| {}).unwrap();
    Record { phases: phases.concat(), ..Default::default() }
}

fn job(subject: Subject, batch: i64) -> Job {
    Job { subject, shape: vec![batch, 3, 224, 224] }
}

fn resnet(batch: i64) -> Job {
    job(Subject::BuiltIn(Architecture::find("resnet18").unwrap()), batch)
}

fn csv_text(jobs: &[Job], records: &[Option<Record>]) -> String {
    let mut bytes = Vec::new();
    csv(&mut bytes, jobs, records).unwrap();
    String::from_utf8(bytes).unwrap()
}

#[test]
fn each_printed_figure_comes_from_its_own_phase_without_the_warm_up() {
    let record = measure_fake_model(Runs::Exactly(4));
    assert!(record.phases.iter().all(|phase| phase.samples.len() == 4));
    let expected = "********** Model ResNet18 (batch 32) **********\n\
        Forward Pass Time : 12.3456ms\n\
        Backward Pass Time : 23.4567ms\n\
        Total Time : 35.8023ms\n\
        Inference Time : 9.9ms";
    assert_eq!(block(&resnet(32), &record), expected);

    let text = csv_text(&[resnet(32)], &[Some(record)]);
    let cells: Vec<f64> = text.lines().nth(1).unwrap().split(',').skip(2).map(|cell| cell.parse().unwrap()).collect();
    approx::assert_abs_diff_eq!(cells[..], [0.0099, 0.1 + 0.0234567], epsilon = 1e-9);
}

#[test]
fn a_model_slower_than_its_budget_still_gets_the_least_runs() {
    let record = measure_fake_model(Runs::Budget { seconds: 0.001, least: 3, most: 1000 });
    assert_eq!(record.phases.iter().map(|phase| phase.samples.len()).collect::<Vec<_>>(), [3; 4]);
}

#[test]
fn the_csv_leaves_gaps_empty_and_keeps_names_as_text() {
    let phase =
        |name: &str, samples: &[f64]| Phase { name: name.into(), samples: samples.to_vec(), ..Default::default() };
    let timed = Record { phases: vec![phase(TRAIN, &[1.0, 2.0]), phase(INFERENCE, &[0.25])], ..Default::default() };
    let failed = Record { failed: Some("killed".into()), ..Default::default() };
    let script = |batch| job(Subject::Script("=\"a\".pt".into()), batch);
    let jobs = [resnet(1), resnet(32), script(1), script(32)];
    let expected = r#",model_names,"inference, batch_size: 1","train, batch_size: 1","inference, batch_size: 32","train, batch_size: 32"
0,ResNet18,0.25,1.5,,
1,"'=""a"".pt",,,0.25,1.5
"#;
    assert_eq!(csv_text(&jobs, &[Some(timed.clone()), Some(failed), None, Some(timed)]), expected);
}
