use std::path::Path;

pub fn run(model: &str, _weights: Option<&Path>, _inputs: &Path, _output: &Path, _: tch::Device) -> crate::Result<()> {
    Err(crate::Error::Unavailable(format!("`eval {model}` is not built yet")))
}
