//! walpost beside other software: the relays that it replaces, and the applications of `examples/`.
//! `./dev peers` installs them.

mod debezium;
mod examples;
mod poller;
mod watermill;
