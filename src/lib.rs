//! walpost is a program, and offers no library API. What is public here serves its binary and tests.

#[doc(hidden)]
pub mod commands;
mod credentials;
mod kafka;
mod model;
mod observe;
mod parking;
mod pipeline;
mod postgres;
mod registry;
mod relay;
mod resend;
mod run;
#[cfg(test)]
mod simulation;
mod source;
