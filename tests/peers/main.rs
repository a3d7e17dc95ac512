//! walpost beside other software: the relays that it replaces, the applications of `examples/`, a real
//! OIDC issuer, a real schema registry, and AWS's own signers of tokens.
//! `./dev peers` installs them. Patroni has a job of its own, `./dev patroni`.

mod aws_signers;
mod debezium;
mod debezium_import;
mod debezium_messages;
mod examples;
mod keycloak;
mod patroni;
mod poller;
mod registry;
mod watermill;
