//! What it costs to reach an array on a server.

/// The way to a server. The figures are nominal unless the user gives them, so plans repeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    /// From sending a request to its first byte.
    pub latency_microseconds: u64,
    /// With many requests in flight.
    pub bytes_per_second: u64,
    /// What each request costs even so, in work at both ends. It stands for the fee too.
    pub request_microseconds: u64,
}

impl Link {
    /// From a small machine in a cloud to a bucket in the same region.
    pub const TYPICAL: Self = Self {
        latency_microseconds: 50_000,
        bytes_per_second: 250_000_000,
        request_microseconds: 400,
    };

    /// Two ranges with a gap of at most this are fetched in one request. The gap costs as much as a second would.
    pub const MAX_GAP_BYTES: usize = 96 << 10;

    /// A longer range is split, since one connection has only a part of the bandwidth.
    pub const MAX_REQUEST_BYTES: usize = 4 << 20;

    /// So many tiles of an array are read at a time, so that requests stay in flight while one is used.
    pub const TILES_IN_FLIGHT: usize = 8;

    /// The most requests of one run that are in flight. Each has a socket, and macOS allows a process 256.
    pub const MAX_IN_FLIGHT: usize = 128;
}
