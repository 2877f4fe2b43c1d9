//! The kernel files that the program carries, from the simplest to the fastest.

use super::{Source, declarations::Declarations, source::HEADER};

macro_rules! texts {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../../kernels/", $name)))),*] };
}

const HEADERS: [(&str, &str); 10] = texts![
    "gates.cuh",
    "gates-only.cuh",
    "pack.cuh",
    "mma.cuh",
    "recurrent.cuh",
    "in-block.cuh",
    "warp-tiles.cuh",
    "block-share.cuh",
    "row-groups.cuh",
    "across-blocks.cuh"
];

/// The text of one of the files that the build has compiled.
pub fn built_in_text(name: &str) -> Option<&'static str> {
    let files = texts!["lltm.h", "gates.cu", "tiled.cu", "tensor-cores.cu", "persistent.cu"];
    files.into_iter().chain(HEADERS).find(|(own, _)| *own == name).map(|(_, text)| text)
}

#[derive(Debug, Clone, Copy, PartialEq)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
pub enum Rung {
    /// One thread for each element: the shortest, and the slowest
    Naive,
    /// The gates alone, as in the tutorial. It gains cuBLAS's products
    Gates,
    /// f32 and f64. It gains one launch for each pass, and coalesced loads that rows share
    Tiled,
    /// f16 and bf16. It gains half the bytes, and mma.sync
    TensorCores,
    /// It gains one launch for a whole sequence, with the weights on chip
    Persistent,
}

impl Rung {
    /// Those that `cuda` runs. Of two with kernels for the same job, the earlier is taken.
    pub const BUILT_IN: [Self; 4] = [Self::Tiled, Self::TensorCores, Self::Gates, Self::Persistent];

    /// Its text, and what build.rs has compiled it to, which is nothing if the build had no nvcc.
    fn files(self) -> (&'static str, &'static [u8]) {
        macro_rules! compiled {
            ($name:literal) => {{
                static FATBIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".fatbin"));
                (include_str!(concat!("../../../kernels/", $name, ".cu")), FATBIN)
            }};
        }
        match self {
            Self::Naive => (include_str!("../../../kernels/naive.cu"), &[]),
            Self::Gates => compiled!("gates"),
            Self::Tiled => compiled!("tiled"),
            Self::TensorCores => compiled!("tensor-cores"),
            Self::Persistent => compiled!("persistent"),
        }
    }

    /// With every header but the contract in place.
    pub(super) fn text(self) -> String {
        let paste =
            |text: String, (name, header)| text.replace(&format!("#include \"{name}\"\n"), &format!("{header}\n"));
        HEADERS.into_iter().fold(self.files().0.into(), paste)
    }

    pub fn source(self) -> Source {
        let text = self.text();
        let (_, fatbin) = self.files();
        let declarations = Declarations::parse(&text).expect("the built-in kernels are declared rightly");
        Source { path: None, text, declarations, fatbin: (!fatbin.is_empty()).then_some(fatbin) }
    }

    /// As one file that needs no other.
    pub fn starter(self) -> String {
        let header = format!("\n{HEADER}\n// The contract ends here. The rest is yours to change.\n");
        self.text().replacen("#include \"lltm.h\"\n", &header, 1)
    }
}
