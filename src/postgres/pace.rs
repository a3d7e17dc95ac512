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
    /// A small window would cap the rate at one window a round trip.
    Network,
}

impl Pace {
    /// A shorter read has emptied the sender's queue.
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

    /// Less than it takes the sender's buffer to fill.
    pub fn pause(self) -> Duration {
        match self {
            Self::Unix => Duration::from_micros(300),
            Self::Network => Duration::from_millis(1),
            Self::Loopback => Duration::from_millis(10),
        }
    }
}
