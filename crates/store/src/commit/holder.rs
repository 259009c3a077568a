//! Who holds a lock, as its file or its object says in JSON.

use std::fs;
use std::path::Path;
use std::time::Duration;

use einstream_tensor::{Error, ErrorKind};
use serde::{Deserialize, Serialize};

use super::unique_token;

/// The time between two counts of a holder.
pub const BEAT: Duration = Duration::from_secs(1);

/// A holder elsewhere whose count stands still for this long is dead.
pub const LEASE: Duration = Duration::from_secs(30);

/// A process, told apart from every other that ever had its number.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Process {
    /// The running kernel, and the namespace that the number counts in.
    machine: String,
    number: u32,
    /// In ticks since the machine started.
    start: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Holder {
    /// Drawn afresh for each lease.
    token: u64,
    process: Option<Process>,
    pub count: u64,
}

impl Process {
    /// The process `number` of this machine, unless it has ended or the system does not tell.
    fn find(number: u32) -> Option<Self> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let namespace = fs::read_link("/proc/self/ns/pid").ok()?;
        let status = fs::read_to_string(format!("/proc/{number}/stat")).ok()?;
        // After the name come the state, and 19 fields later the start.
        let mut fields = status.rsplit_once(')')?.1.split_whitespace();
        fields.next().filter(|state| !matches!(*state, "Z" | "X"))?;
        let start = fields.nth(18)?.parse().ok()?;
        Some(Self { machine: format!("{} {}", boot.trim(), namespace.display()), number, start })
    }

    /// Whether it is running; `None` if it is not of this machine.
    fn is_alive(&self) -> Option<bool> {
        let this = Self::find(std::process::id())?;
        (this.machine == self.machine).then(|| Self::find(self.number).as_ref() == Some(self))
    }
}

impl Holder {
    /// This process, for a new lease.
    pub fn new() -> Self {
        Self { token: unique_token(), process: Process::find(std::process::id()), count: 0 }
    }

    pub fn read(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it has only numbers and text")
    }

    /// Whether `bytes` are this holder's, at any count. That may be rewritten under a read, but the token
    /// before it never changes.
    pub fn has_written(&self, bytes: &[u8]) -> bool {
        bytes.starts_with(format!("{{\"token\":{},", self.token).as_bytes())
    }

    /// Whether its process is running; `None` if that is not of this machine.
    pub fn is_running(&self) -> Option<bool> {
        self.process.as_ref()?.is_alive()
    }
}

/// The error for a run that has stalled for so long that another has taken its output at `place`.
pub fn taken_over_error(place: &Path) -> Error {
    let place = place.display();
    Error::new(
        ErrorKind::Busy,
        format!("another run took {place} over while this one stalled; wait for that run"),
    )
}

#[cfg(test)]
impl Holder {
    /// One of this machine that has died.
    #[cfg(target_os = "linux")]
    pub fn dead() -> Self {
        let mut holder = Self::new();
        holder.process.as_mut().unwrap().start += 1;
        holder
    }

    /// The same as if it were on another machine.
    pub fn elsewhere(self) -> Self {
        Self { process: None, ..self }
    }
}
