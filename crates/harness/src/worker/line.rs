//! The worker's side of the protocol, for workers that are this program.

use std::{
    io::{self, BufRead},
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, Receiver},
    },
    thread,
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use signal_hook::low_level;

use super::protocol::{Reply, send};
use crate::{Error, Result, interrupt, op::Attempt, timing::Progress};

const HEARTBEAT: Duration = Duration::from_millis(100);

/// The connection to the process that started this one.
pub struct Line<Order> {
    orders: Receiver<Order>,
    socket: Arc<Mutex<UnixStream>>,
    /// Set-up is over, and the work is under its time limit.
    is_running: Arc<AtomicBool>,
}

impl<Order: DeserializeOwned + Send + 'static> Line<Order> {
    pub fn connect() -> Result<Self> {
        let connect = || {
            let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
            socket.local_addr().map(|_| socket)
        };
        let socket = connect().map_err(|cause| Error::Invalid(format!("a worker needs a socket: {cause}")))?;
        let (sender, orders) = mpsc::channel();
        thread::spawn(move || {
            let received = io::stdin().lock().lines().map_while(|line| serde_json::from_str(&line.ok()?).ok());
            received.for_each(|order| drop(sender.send(order)));
            // However the parent ends, its socket closes. The usual exit would wait for a hung kernel.
            low_level::exit(0);
        });
        let line = Self { orders, socket: Arc::new(Mutex::new(socket)), is_running: Arc::default() };
        let socket = line.socket.clone();
        let is_running = line.is_running.clone();
        thread::spawn(move || {
            loop {
                let before = interrupt::checks();
                thread::sleep(HEARTBEAT);
                let Ok(socket) = socket.lock() else { return };
                if is_running.load(Ordering::Relaxed) && interrupt::checks() != before {
                    let _ = send(&socket, &Reply::<()>::Alive);
                }
            }
        });
        Ok(line)
    }

    pub fn next_order(&self) -> Option<Order> {
        self.orders.recv().ok()
    }

    /// From now until the answer, the parent hears whenever work has passed an [`interrupt::check`].
    pub fn start_running(&self) {
        self.is_running.store(true, Ordering::Relaxed);
        self.send(&Reply::<()>::Alive);
    }

    pub fn is_running(&self) -> bool {
        self.is_running.load(Ordering::Relaxed)
    }

    pub fn report(&self, progress: Progress) {
        self.send(&Reply::<()>::Progress(progress));
    }

    pub fn answer(&self, outcome: Attempt<impl Serialize>) {
        self.is_running.store(false, Ordering::Relaxed);
        self.send(&Reply::from(outcome));
    }

    fn send(&self, reply: &impl Serialize) {
        // If the parent is gone, the reading thread ends this process.
        let _ = self.socket.lock().map(|socket| send(&socket, reply));
    }
}
