//! walpost beside the relays that it replaces. `./dev peers` installs them.

mod debezium;
mod poller;
mod watermill;
