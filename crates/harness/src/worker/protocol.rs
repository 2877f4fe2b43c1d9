//! What a worker says, in lines of JSON over the socket that is its stdin. Its own prints go elsewhere.
//!
//! Each order is one line, and gets any number of [`Reply::Alive`] and [`Reply::Progress`], and then one other reply.
//! A worker that says nothing for its time limit has hung. When the socket closes, the worker ends.

use std::{
    io::{self, Write},
    os::unix::net::UnixStream,
};

use serde::{Deserialize, Serialize};

use crate::{
    Error,
    op::{Attempt, Fault, Stop},
    timing::Progress,
};

#[derive(Serialize, Deserialize)]
pub enum Reply<Answer> {
    /// Work is advancing. The time limit counts from the last of these.
    Alive,
    Progress(Progress),
    Done(Answer),
    Failed(Fault),
    /// A bad argument or file.
    Refused(String),
    Unavailable(String),
}

impl<Answer> From<Attempt<Answer>> for Reply<Answer> {
    fn from(attempt: Attempt<Answer>) -> Self {
        match attempt {
            Ok(answer) => Self::Done(answer),
            Err(Stop::Fault(fault)) => Self::Failed(fault),
            Err(Stop::Error(Error::Unavailable(cause))) => Self::Unavailable(cause),
            Err(Stop::Error(other)) => Self::Refused(other.to_string()),
        }
    }
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all((serde_json::to_string(message)? + "\n").as_bytes())
}
