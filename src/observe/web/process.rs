//! What the pages and probes know of the running process.

use std::sync::Arc;

use crate::kafka::KafkaConfig;
use crate::model::event::Delivery;
use crate::observe::meters::Meters;

pub struct Process {
    pub meters: Arc<Meters>,
    pub kafka: KafkaConfig,
    pub slot: String,
    pub delivery: Delivery,
    pub max_buffer: usize,
}
