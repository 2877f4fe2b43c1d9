//! `#[test]` and `#[test(slow)]` for the suite's own harness, `tests/suite/harness.rs`.

use proc_macro::TokenStream;

#[proc_macro_attribute]
pub fn test(tier: TokenStream, mut function: TokenStream) -> TokenStream {
    let is_slow = match tier.to_string().as_str() {
        "" => false,
        "slow" => true,
        other => panic!("there is no tier `{other}`"),
    };
    let mut after_fn = function.clone().into_iter().skip_while(|token| token.to_string() != "fn").skip(1);
    let name = after_fn.next().expect("a test is a function");
    let path = format!("concat!(module_path!(), \"::{name}\")");
    let test = format!("crate::harness::Test {{ path: {path}, run: {name}, is_slow: {is_slow} }}");
    function.extend(format!("inventory::submit! {{ {test} }}").parse::<TokenStream>());
    function
}
