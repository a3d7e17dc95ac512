//! How to read a backlog so that it costs the walsender least.
//!
//! The walsender makes a system call for each row, and a reader that wakes for each one slows it down. So
//! a reader that is behind pauses, and lets rows gather. On loopback the sender also pays for the delivery
//! of each packet. There a small window makes rows gather on its side, in few large packets.

use std::net::IpAddr;
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    Unix,
    Loopback,
    /// Here the receive buffer is left alone: a small one would cap the rate at one buffer per round trip.
    Network,
}

impl Pace {
    /// A read that is shorter than this means that the sender has nothing more queued.
    pub const SMALL_READ: usize = 16 << 10;

    pub(super) fn of(server: Option<IpAddr>) -> Self {
        match server {
            None => Self::Unix,
            Some(address) if address.is_loopback() => Self::Loopback,
            Some(_) => Self::Network,
        }
    }

    pub(super) fn receive_buffer(self) -> Option<u32> {
        (self == Self::Loopback).then_some(32 << 10)
    }

    /// How long to let rows gather. It is less than the sender's buffer takes to fill.
    pub fn pause(self) -> Duration {
        match self {
            Self::Unix => Duration::from_micros(300),
            Self::Network => Duration::from_millis(1),
            Self::Loopback => Duration::from_millis(10),
        }
    }
}
