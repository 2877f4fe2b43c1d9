//! The flags of `models`, and the jobs that they ask for.

use std::path::{Path, PathBuf};

use clap::ArgAction;

use super::job::{Job, Subject};
use crate::{
    Error, Result,
    cli::options::{MachineArgs, positive, whole},
    models::{ARCHITECTURES, Architecture},
    timing::Runs,
};

const LEAST_RUNS: usize = 3;
const MOST_RUNS: usize = 1000;

#[derive(clap::Args)]
pub struct Args {
    /// Built-in networks or TorchScript files (.pt): convnext_tiny, densenet121, efficientnet_b0,
    /// efficientnet_v2_s, mobilenet_v3_small, resnet18, wide_resnet50_2
    #[arg(long, value_name = "NAME,...", default_value = "all")]
    model: String,
    /// Batch sizes
    #[arg(short, long, value_name = "N,...", default_value = "1,32", value_parser = whole::<1>)]
    #[arg(value_delimiter = ',', action = ArgAction::Set, allow_negative_numbers = true)]
    batch_size: Vec<usize>,
    /// Height and width of the images
    #[arg(long, value_name = "N", default_value_t = 224, value_parser = whole::<1>, allow_negative_numbers = true)]
    image_size: usize,
    /// The shape of one sample, without the batch size, such as 3,224,224
    #[arg(long, value_name = "N,...", value_parser = sample_shape, conflicts_with = "image_size")]
    #[arg(allow_negative_numbers = true)]
    input_shape: Option<SampleShape>,
    /// Timed runs [default: as many as fit in the budget, at least 3]
    #[arg(short, long, value_name = "N", value_parser = whole::<1>, allow_negative_numbers = true)]
    pub(super) runs: Option<usize>,
    /// Time to spend on each model at each batch size
    #[arg(long, value_name = "SECONDS", default_value_t = 5.0, value_parser = positive, conflicts_with = "runs")]
    #[arg(allow_negative_numbers = true)]
    budget: f64,
    /// A torchvision state dict, saved as safetensors, for the one built-in model chosen
    #[arg(long, value_name = "FILE")]
    pub(super) weights: Option<PathBuf>,
    /// Store images and convolution weights with the channels innermost (NHWC)
    #[arg(long)]
    pub(super) channels_last: bool,
    #[command(flatten)]
    pub(super) machine: MachineArgs,
    /// Save the results, with every sample, as JSON
    #[arg(long, value_name = "FILE")]
    pub(super) json: Option<PathBuf>,
    /// Save mean seconds as CSV, one row a model
    #[arg(long, value_name = "FILE")]
    pub(super) csv: Option<PathBuf>,
    /// Run only the job with this index, and report to the parent process.
    #[arg(long, hide = true)]
    pub(super) job: Option<usize>,
    /// Wait for an order after each report, so that a benchmark can alternate runs with another program's.
    #[arg(long, hide = true, requires = "job")]
    pub(super) paced: bool,
}

#[derive(Clone)]
struct SampleShape(Vec<usize>);

fn sample_shape(text: &str) -> Result<SampleShape, String> {
    text.split([',', 'x']).map(whole::<1>).collect::<Result<_, _>>().map(SampleShape)
}

impl Args {
    pub(super) fn run_count(&self) -> Runs {
        self.runs.map_or(Runs::Budget { seconds: self.budget, least: LEAST_RUNS, most: MOST_RUNS }, Runs::Exactly)
    }

    /// Each model at each batch size. This reads no files, so a child process gets the same list as its parent.
    pub(super) fn jobs(&self) -> Result<Vec<Job>> {
        let image = SampleShape(vec![3, self.image_size, self.image_size]);
        let SampleShape(sample) = self.input_shape.as_ref().unwrap_or(&image);
        let batches = without_repeats(self.batch_size.iter().copied());
        let mut jobs = Vec::new();
        for subject in self.subjects()? {
            for batch in &batches {
                let shape = [batch].into_iter().chain(sample).map(|&size| size as i64).collect();
                jobs.push(Job { subject: subject.clone(), shape });
            }
        }
        Ok(jobs)
    }

    /// The built-in networks in their fixed order, then the files as given.
    pub(super) fn subjects(&self) -> Result<Vec<Subject>> {
        let (mut names, mut files) = (Vec::new(), Vec::new());
        for word in self.model.split(',').map(str::trim) {
            match Architecture::find(word) {
                Some(found) => names.push(found.name),
                None if word.eq_ignore_ascii_case("all") => names.extend(ARCHITECTURES.iter().map(|known| known.name)),
                None if word.contains('/') || Path::new(word).extension().is_some() => files.push(word),
                None => {
                    let allowed = format!("all, {} or a TorchScript FILE.pt", Architecture::names());
                    return Err(Error::Invalid(format!("unknown model `{word}`: expected {allowed}")));
                }
            }
        }
        let built_in = ARCHITECTURES.iter().filter(|known| names.contains(&known.name)).map(Subject::BuiltIn);
        Ok(built_in.chain(without_repeats(files).into_iter().map(|file| Subject::Script(file.into()))).collect())
    }
}

fn without_repeats<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
