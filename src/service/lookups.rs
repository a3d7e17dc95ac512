//! Looks topics up in the background, and keeps asking for the one that the stream waits for.

use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tracing::info;

use super::health::Nag;
use crate::event::TopicInfo;
use crate::kafka::{NoTopic, Producer};

/// A topic that is being created on demand shows up within this, and needs no warning.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Lookups {
    running: JoinSet<(String, Result<TopicInfo, NoTopic>)>,
    /// The topic that the stream waits for, and since when.
    awaited: Option<(String, Instant)>,
    trouble: Nag,
}

impl Lookups {
    pub fn is_awaiting(&self) -> bool {
        self.awaited.is_some()
    }

    /// Whether the stream has waited so long for this topic that it is not just being created.
    pub fn is_overdue(&self, topic: &str) -> bool {
        self.awaited
            .as_ref()
            .is_some_and(|(awaited, since)| awaited == topic && since.elapsed() > GRACE)
    }

    pub fn wait_for(&mut self, producer: &Producer, topic: &str) {
        if self.awaited.is_none() {
            self.awaited = Some((topic.into(), Instant::now()));
            self.start(producer, topic.into(), Duration::ZERO);
        }
    }

    pub fn start(&mut self, producer: &Producer, topic: String, delay: Duration) {
        let look_up = producer.topic_lookup(topic.clone());
        self.running.spawn(async move {
            tokio::time::sleep(delay).await;
            let answer = tokio::task::spawn_blocking(look_up).await;
            (topic, answer.unwrap_or_else(|error| Err(NoTopic::NoAnswer(error.to_string()))))
        });
    }

    /// Cancelling it loses nothing.
    pub async fn next(&mut self, producer: &Producer) -> (String, Result<TopicInfo, NoTopic>) {
        let Some(Ok((topic, answer))) = self.running.join_next().await else {
            return std::future::pending().await;
        };
        let Some((_, since)) = self.awaited.as_ref().filter(|(awaited, _)| *awaited == topic)
        else {
            return (topic, answer);
        };
        let (waited, is_overdue) = (since.elapsed(), self.is_overdue(&topic));
        let problem = match answer {
            Ok(_) | Err(NoTopic::Illegal) => {
                self.awaited = None;
                if self.trouble.clear() && answer.is_ok() {
                    info!("topic {topic:?} is there; going on");
                }
                return (topic, answer);
            }
            Err(NoTopic::Missing) => Some("does not exist: create it"),
            Err(NoTopic::Forbidden) => Some("is forbidden: allow Describe and Write on it"),
            Err(NoTopic::NoAnswer(_)) => None,
        };
        if let Some(problem) = problem.filter(|_| is_overdue) {
            self.trouble.warn(format!("topic {topic:?} {problem}; all events wait until then"));
        }
        self.start(producer, topic.clone(), (waited / 2).clamp(GRACE / 50, GRACE));
        (topic, answer)
    }
}
