//! Spaces, the strategy and the final's verdict, without a clock.

use lltm::unstable::{
    cell::{
        Dtype, Parameter, Settings, Shape,
        cuda::Source,
        op::{Kernels, Tunable},
    },
    gpu::Target,
    tune::{Pass, Request, Space, Strategy, judge},
};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

fn built_in() -> Kernels {
    Kernels::Cuda {
        target: Target::emulator(false),
        source: Box::new(Source::built_in()),
        clock: None,
        estimated: None,
    }
}

fn spaces(kernels: &Kernels, request: &Request) -> Vec<Space> {
    request.spaces(&Tunable { kernels: kernels.clone(), shape: Shape::new(16, 32, 128), dtype: Dtype::F32 }).unwrap()
}

fn members(spaces: &[Space]) -> Vec<String> {
    let mut all: Vec<_> = spaces.iter().flat_map(|space| &space.points).map(|point| point.settings.clone()).collect();
    all.sort();
    all
}

#[test]
fn any_number_of_shards_covers_a_space_exactly_once() {
    for subject in [Kernels::Cpu, built_in()] {
        let whole = members(&spaces(&subject, &Request::default()));
        assert!(whole.len() > 20 && whole.windows(2).all(|pair| pair[0] != pair[1]));
        for count in [1, 2, 7] {
            let request = |index| Request { shard: format!("{index}/{count}").parse().ok(), ..Request::default() };
            let parts: Vec<Space> = (1..=count).flat_map(|index| spaces(&subject, &request(index))).collect();
            assert_eq!(members(&parts), whole);
        }
    }
}

#[test]
fn passes_are_searched_apart_unless_a_parameter_belongs_to_both() {
    let mut parameters = vec![Parameter::new("FORWARD_PLAN", ["dot"]), Parameter::new("BACKWARD_PLAN", ["library"])];
    let apart = spaces(&Kernels::Cpu, &Request { parameters: parameters.clone(), ..Request::default() });
    assert_eq!(members(&apart), ["BACKWARD_PLAN=library", "FORWARD_PLAN=dot"]);
    parameters.push(Parameter::new("ISA", ["scalar"]));
    let joint = spaces(&Kernels::Cpu, &Request { parameters, ..Request::default() });
    assert_eq!(
        (joint[0].pass, members(&joint)),
        (Pass::Both, vec!["BACKWARD_PLAN=library,FORWARD_PLAN=dot,ISA=scalar".into()])
    );
}

#[test]
fn kernel_parameters_are_tried_only_with_the_plan_that_uses_them() {
    let rows = Parameter::new("FORWARD_ROWS", [3, 5, 17]);
    let mut request =
        Request { parameters: vec![rows], conditions: vec!["FORWARD_ROWS <= batch".into()], ..Request::default() };
    let fused = ["FORWARD_PLAN=fused,FORWARD_ROWS=3", "FORWARD_PLAN=fused,FORWARD_ROWS=5"];
    assert_eq!(members(&spaces(&built_in(), &request)), fused);
    request.parameters.push(Parameter::new("FORWARD_PLAN", ["fused", "library"]));
    assert_eq!(members(&spaces(&built_in(), &request)), [fused[0], fused[1], "FORWARD_PLAN=library"]);
}

#[test]
fn the_strategy_is_seeded_complete_and_climbs_quickly() {
    let names = ["BACKWARD_DEPTH_BLOCK", "BACKWARD_COLUMN_BLOCK", "BACKWARD_THREADS"];
    let request = Request { parameters: names.map(|name| Parameter::new(name, 1..=10)).into(), ..Request::default() };
    let space = &spaces(&Kernels::Cpu, &request)[0];
    let cost = |settings: &str| -> i64 {
        let settings = settings.parse::<Settings>().unwrap();
        settings.iter().zip([3, 8, 5]).map(|((_, value), best)| (value.number().unwrap() - best).abs()).sum()
    };
    let order = |seed| {
        let mut strategy = Strategy::new(space, seed, |_| false);
        let mut tried = Vec::new();
        let mut leaders = Vec::new();
        while let Some(settings) = strategy.next(&leaders) {
            tried.push(settings);
            leaders.push(settings);
            leaders.sort_by_key(|settings| cost(settings));
            leaders.truncate(2);
        }
        tried
    };
    assert_eq!(order(1), order(1));
    assert_ne!(order(1), order(2));
    for seed in 0..5 {
        let mut tried = order(seed);
        // Blind picks would need 500 on average.
        assert!(tried[..150].iter().any(|settings| cost(settings) == 0), "seed {seed}");
        tried.sort();
        assert_eq!(tried, members(std::slice::from_ref(space)));
    }
}

/// The chosen settings and those that lead, given true times under 10% of noise and a slow drift.
fn verdict(seed: u64, times: &[(&str, f64)]) -> (String, Vec<String>) {
    let mut random = Pcg64Mcg::seed_from_u64(seed);
    let mut sample = |time: f64, run: u32| time * (1.0 + f64::from(run) / 400.0) * random.random_range(0.9..1.1);
    let samples: Vec<Vec<f64>> =
        times.iter().map(|&(_, time)| (0..400).map(|run| sample(time, run)).collect()).collect();
    let finalists = judge(&times.iter().zip(&samples).map(|(found, own)| (found.0, &own[..])).collect::<Vec<_>>());
    let mut leaders: Vec<String> =
        finalists.iter().filter(|found| found.leads).map(|found| found.settings.clone()).collect();
    leaders.sort();
    (finalists.into_iter().find(|found| found.chosen).unwrap().settings, leaders)
}

#[test]
fn the_default_stays_unless_it_is_beaten_and_ties_are_ties() {
    for seed in 0..20 {
        let (chosen, leaders) = verdict(seed, &[("", 1.0), ("a", 1.0), ("b", 1.0), ("c", 1.0), ("slow", 1.2)]);
        assert_eq!((&*chosen, leaders.join(" ")), ("", " a b c".into()));
        let (chosen, leaders) = verdict(seed, &[("", 1.0), ("a", 0.9), ("b", 0.9)]);
        assert!(leaders == ["a", "b"] && leaders.contains(&chosen));
        assert_eq!(verdict(seed, &[("slow", 1.2), ("fast", 1.0)]), ("fast".into(), vec!["fast".into()]));
    }
}

#[test]
fn a_condition_short_circuits_and_names_a_division_by_zero() {
    let at_no_features = |condition: &str| {
        let request = Request { conditions: vec![condition.into()], ..Request::default() };
        request
            .spaces(&Tunable { kernels: Kernels::Cpu, shape: Shape::new(2, 0, 4), dtype: Dtype::F32 })
            .map(|spaces| members(&spaces))
    };
    assert_eq!(at_no_features("features==0 || state%features==0").unwrap(), at_no_features("1").unwrap());
    assert!(
        at_no_features("state%features==0").unwrap_err().to_string().contains("`state%features==0` divides by zero")
    );
}
