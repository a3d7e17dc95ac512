//! walpost beside other software: the relays that it replaces, the applications of `examples/`, a real
//! OIDC issuer, a real schema registry, and AWS's own signers of tokens.
//! `./dev peers` installs them. Patroni and the release's files have jobs of their own.

mod aws_signers;
mod debezium;
mod debezium_import;
mod debezium_messages;
mod examples;
mod keycloak;
mod patroni;
mod poller;
mod registry;
mod release;
mod watermill;
