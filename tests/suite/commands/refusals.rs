//! Bad arguments, and what the machine lacks.

use crate::support::{bench, cuda_here, expect, has_gpu, skip};

#[test]
fn bad_values_exit_2_and_are_named() {
    for (arguments, phrases) in [
        ("py -r 0", ["'0'", "from 1"]),
        ("cpp -s 0", ["'0'", "from 1"]),
        ("cuda -b -1", ["'-1'", "whole number"]),
        ("cpp -r 1e2", ["'1e2'", "whole number"]),
        ("py --scale ns", ["'ns'", "s, ms, us"]),
        ("all -s 4,x", ["'x'", "whole number"]),
        ("cpp --threads 5000", ["5000", "1 to 1024"]),
        ("cpp --config NOPE=1", ["`NOPE`", "FORWARD_PLAN"]),
        ("cpp --config ISA=mmx", ["ISA=mmx", "scalar"]),
        ("check -b 0", ["batch", "prove nothing"]),
        ("grad-check cpp -b 0", ["batch", "prove nothing"]),
        ("cpp --json no/such/folder.json", ["no/such/folder.json", "folder does not exist"]),
    ] {
        assert_eq!(expect(&mut bench(arguments), 2, &phrases).stdout, "");
    }
}

#[test]
fn what_cannot_fit_in_memory_exits_2_with_the_need_and_the_limit() {
    let largest = i64::MAX;
    for arguments in [
        "py -s 10000000".to_owned(),
        format!("cpp -b {largest} -f {largest} -s {largest}"),
        format!("{} --steps 100000000000", cuda_here()),
        "cpp -r 1000000000000".to_owned(),
        "all -s 4,10000000".to_owned(),
        format!("check -b {largest}"),
        format!("grad-check py -s {largest}"),
    ] {
        assert_eq!(expect(&mut bench(&arguments), 2, &["needs about", "the limit here is"]).stdout, "");
    }
}

#[test]
fn a_missing_device_exits_3_and_lists_those_there_are() {
    for command in ["py", "cpp", "cuda", "all", "cuda --emulate"] {
        expect(&mut bench(&format!("{command} --device 99")), 3, &["no GPU 99", "Devices:"]);
    }
}

#[test]
fn without_a_gpu_cuda_exits_3_and_points_to_the_emulator() {
    if has_gpu() {
        return skip("there is a GPU");
    }
    assert_eq!(expect(&mut bench("cuda -b 16 -f 32 -s 128 -r 100 --scale us"), 3, &["--emulate"]).stdout, "");
    expect(bench("doctor").env("NVCC", "/nonexistent"), 0, &["no nvcc was found", "--emulate needs no GPU"]);
}
