#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> crate::Result<()> {
    Err(crate::Error::Unavailable("`tune` is not built yet".into()))
}
