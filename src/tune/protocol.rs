//! What a search and its worker say to each other, in lines of JSON over a socket. Kernels may print what they like.

use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
};

use serde::{Deserialize, Serialize};

use super::{Fault, Key, Pass};
use crate::{gpu::virtual_gpu::Counters, report::ClockKind};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Prepare the reference for the shape at this place in the command's list.
    Open(usize),
    Run(Job),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    /// Each is checked, and then all are timed in turns. The default is the empty string.
    pub settings: Vec<String>,
    pub pass: Pass,
    pub effort: Effort,
    pub clock: ClockKind,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Effort {
    CheckOnly,
    /// The emulator's counters.
    Count,
    /// A short look, cut shorter if the last is not `cutoff` times as fast as the first.
    Screen {
        cutoff: Option<f64>,
    },
    Final {
        seconds: f64,
    },
}

#[derive(Default, Serialize, Deserialize)]
pub struct Measured {
    /// For each of the job's settings, the pass's seconds in the order taken.
    pub samples: Vec<Vec<f64>>,
    pub stopped_early: bool,
    pub counters: Option<Counters>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Opened {
        key: Box<Key>,
        architecture: Option<u32>,
    },
    /// Kernels are running and finishing. The time limit counts from the last of these.
    Alive,
    Done(Measured),
    Failed(Fault, String),
    /// No candidate is to blame.
    Unavailable(String),
    Refused(String),
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}
