//! The flags of `models`, and the jobs that they ask for.

use std::path::{Path, PathBuf};

use clap::ArgAction;

use crate::{
    Error, Result,
    cli::{
        options::{MachineArgs, positive, whole},
        paths::OutputPath,
        timed::process_count,
    },
    models::{
        ARCHITECTURES, Architecture,
        timed::{Job, Plan, Subject},
    },
    timing::Runs,
};

const LEAST_RUNS: usize = 3;
pub(super) const MOST_RUNS: usize = 1000;
const USUAL_BATCHES: [usize; 2] = [1, 32];
const USUAL_IMAGE_SIZE: usize = 224;

#[derive(clap::Args)]
pub struct Args {
    /// TorchScript files (.pt), files from torch.export (.pt2), or built-in networks: convnext_tiny, densenet121, efficientnet_b0,
    /// efficientnet_v2_s, mobilenet_v3_small, resnet18, wide_resnet50_2
    #[arg(long, value_name = "NAME,...", default_value = "all")]
    model: ModelList,
    /// Batch sizes [default: 1,32, or that of the example inputs]
    #[arg(short, long, value_name = "N,...", value_parser = whole::<1>)]
    #[arg(value_delimiter = ',', action = ArgAction::Set, allow_negative_numbers = true)]
    batch_size: Vec<usize>,
    /// Height and width of the images [default: 224]
    #[arg(long, value_name = "N", value_parser = whole::<1>, allow_negative_numbers = true)]
    image_size: Option<usize>,
    /// The shape of one sample, without the batch size, such as 3,224,224
    #[arg(long, value_name = "N,...", value_parser = sample_shape, conflicts_with = "image_size")]
    #[arg(allow_negative_numbers = true)]
    input_shape: Option<SampleShape>,
    /// Example inputs (.safetensors or .npz), by the names of forward's arguments, in place of one random tensor
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image_size", "input_shape"])]
    pub(super) inputs: Option<PathBuf>,
    /// Time each model in this many fresh processes, so that `compare` knows how much they differ
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = process_count, allow_negative_numbers = true)]
    pub(super) processes: usize,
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
    pub(super) json: Option<OutputPath>,
    /// Save mean seconds as CSV, one row a model
    #[arg(long, value_name = "FILE")]
    pub(super) csv: Option<OutputPath>,
    /// Run only the job with this index, and report to the parent process.
    #[arg(long, hide = true)]
    pub(super) job: Option<usize>,
    /// Wait for an order after each report, so that a benchmark can alternate runs with another program's.
    #[arg(long, hide = true, requires = "job")]
    pub(super) paced: bool,
}

/// Names and paths, with commas between them.
#[derive(Clone)]
pub struct ModelList(String);

impl From<String> for ModelList {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl ModelList {
    fn words(&self) -> impl Iterator<Item = &str> {
        self.0.split(',').map(str::trim)
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.words().filter(|word| is_file(word))
    }
}

fn is_file(word: &str) -> bool {
    word.contains('/') || Path::new(word).extension().is_some()
}

#[derive(Clone)]
struct SampleShape(Vec<usize>);

fn sample_shape(text: &str) -> Result<SampleShape, String> {
    text.split([',', 'x']).map(whole::<1>).collect::<Result<_, _>>().map(SampleShape)
}

impl Args {
    pub(super) fn plan(&self) -> Plan {
        let within_budget = Runs::Budget { seconds: self.budget, least: LEAST_RUNS, most: MOST_RUNS };
        Plan {
            runs: self.runs.map_or(within_budget, Runs::Exactly),
            seed: self.machine.seed,
            inputs: self.inputs.clone(),
            has_shape: self.image_size.is_some() || self.input_shape.is_some(),
            weights: self.weights.clone(),
            channels_last: self.channels_last,
        }
    }

    /// Each model at each batch size. This reads no files, so a child process gets the same list as its parent.
    pub(super) fn jobs(&self) -> Result<Vec<Job>> {
        let side = self.image_size.unwrap_or(USUAL_IMAGE_SIZE);
        let sample = self.input_shape.clone().map_or(vec![3, side, side], |SampleShape(sample)| sample);
        let chosen = without_repeats(self.batch_size.iter().copied());
        let mut jobs = Vec::new();
        for subject in self.subjects()? {
            let batches = if chosen.is_empty() { &USUAL_BATCHES[..] } else { &chosen };
            let shapes = match self.plan().has_examples(&subject) {
                true if chosen.is_empty() => vec![Vec::new()],
                true => batches.iter().map(|&batch| vec![batch]).collect(),
                false => batches.iter().map(|&batch| [&[batch], &sample[..]].concat()).collect(),
            };
            let job = |shape: Vec<usize>| Job {
                subject: subject.clone(),
                shape: shape.iter().map(|&size| size as i64).collect(),
            };
            jobs.extend(shapes.into_iter().map(job));
        }
        Ok(jobs)
    }

    /// The built-in networks in their fixed order, then the files as given.
    pub(super) fn subjects(&self) -> Result<Vec<Subject>> {
        let mut names = Vec::new();
        let mut files = Vec::new();
        for word in self.model.words() {
            match Architecture::find(word) {
                Some(found) => names.push(found.name),
                None if word.eq_ignore_ascii_case("all") => names.extend(ARCHITECTURES.iter().map(|known| known.name)),
                None if is_file(word) => files.push(word),
                None => {
                    let allowed = format!("all, {} or a TorchScript FILE.pt, or FILE.pt2", Architecture::names());
                    return Err(Error::Invalid(format!("unknown model `{word}`: expected {allowed}")));
                }
            }
        }
        let built_in = ARCHITECTURES.iter().filter(|known| names.contains(&known.name)).map(Subject::BuiltIn);
        Ok(built_in.chain(without_repeats(files).into_iter().map(Subject::of_file)).collect())
    }
}

pub(super) fn without_repeats<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
