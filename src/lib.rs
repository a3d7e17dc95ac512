//! walpost is a program, and offers no library API. What is public here serves its binary and tests.

mod batcher;
mod checkpoint;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod demo;
mod doctor;
#[doc(hidden)]
pub mod error;
#[doc(hidden)]
pub mod event;
mod history;
mod kafka;
mod meters;
mod monitor;
mod name;
mod outbox;
mod parking;
mod pgoutput;
mod poison;
mod postgres;
mod relay;
mod router;
mod service;
mod setup;
mod text_file;
mod web;
