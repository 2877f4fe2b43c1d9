//! `#[test]` for the suite's own harness, `tests/suite/harness.rs`.

use proc_macro::TokenStream;

#[proc_macro_attribute]
pub fn test(_: TokenStream, mut function: TokenStream) -> TokenStream {
    let mut after_fn = function.clone().into_iter().skip_while(|token| token.to_string() != "fn").skip(1);
    let name = after_fn.next().expect("a test is a function");
    let test = format!("crate::harness::Test {{ path: concat!(module_path!(), \"::{name}\"), run: {name} }}");
    function.extend(format!("inventory::submit! {{ {test} }}").parse::<TokenStream>());
    function
}
