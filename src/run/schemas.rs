//! Encodes the leader's events against registered schemas, and decides what becomes of an event that has to wait for one.
//!
//! A missing subject is handled as a missing topic is. The stream waits, and under `--on-poison park` the topic is
//! parked after `--topic-wait`. An unavailable registry is waited for under every policy.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::model::error::Error;
use crate::model::event::Event;
use crate::model::health::{Awaited, Trouble};
use crate::model::poison::{Defect, PoisonRules, Policy};
use crate::parking::TopicWaits;
use crate::registry::{AwaitedSchema, Encoder, NoSchema};
use crate::relay::Relay;

/// How long a look-up may keep an event waiting before that counts as trouble.
const SLOW: Duration = Duration::from_secs(5);

/// It lasts from one attempt to the next, and so does its cache.
pub(super) struct StreamEncoder {
    encoder: Encoder,
    /// After this long, the events of a topic whose subject is absent are parked.
    park_after: Option<Duration>,
    absences: TopicWaits,
    absent_subject: Option<String>,
    /// The event for which a Kafka transaction was aborted, and when it was read. No event of its Postgres transaction
    /// is sent until this one can be dealt with, or the next Kafka transaction would have to be aborted too.
    required: Option<(Event, Instant)>,
    wait: Option<Trouble>,
    wake_at: Option<Instant>,
}

impl StreamEncoder {
    pub fn new(encoder: Encoder, rules: &PoisonRules) -> Self {
        Self {
            encoder,
            park_after: (rules.policy == Policy::Park).then_some(rules.topic_wait),
            absences: TopicWaits::default(),
            absent_subject: None,
            required: None,
            wait: None,
            wake_at: None,
        }
    }

    /// An attempt begins with these redirects. A redirected event has another subject.
    pub fn handle_start(&mut self, redirects: &BTreeMap<String, String>) {
        self.required.take_if(|(event, _)| redirects.contains_key(&event.topic));
    }

    /// Call it on each turn of the loop, before any event is offered. A relay that is ending takes no event, which does
    /// not mean that the wait is over.
    pub fn handle_turn(&mut self, relay: &Relay) {
        self.wait.take_if(|_| !relay.is_ending());
        self.wake_at = None;
    }

    /// Whether the stream's next event must wait for a later event of its Postgres transaction.
    pub fn holds_up(&mut self, next: &Event, relay: &Relay, now: Instant) -> bool {
        let is_reached =
            |(event, _): &mut (Event, _)| event.position.commit <= next.position.commit;
        let Some((mut event, read_at)) = self.required.take_if(is_reached) else { return false };
        if event.position.commit == next.position.commit
            && self.try_encode(&mut event, read_at, relay, now).is_err()
        {
            self.required = Some((event, read_at));
        }
        self.required.is_some()
    }

    /// Says whether the stream's event is encoded or has a defect now, so that it can be offered again.
    pub fn encode_streamed(
        &mut self,
        event: &mut Event,
        read_at: Instant,
        relay: &mut Relay,
        now: Instant,
    ) -> bool {
        let is_done = self.try_encode(event, read_at, relay, now).is_ok();
        if !is_done && self.wait.is_some() && relay.abort_to_wait() {
            self.required = Some((event.clone(), read_at));
        }
        is_done
    }

    /// The same for a released event. An operator waits for the result, so a failed look-up leaves it parked.
    pub fn encode_released(&mut self, event: &mut Event, read_at: Instant, now: Instant) -> bool {
        let Err(awaited) = self.encoder.encode(event, read_at, now) else { return true };
        event.defect = awaited.failure.map(|why| Defect::NoSchema(why.error().cause.clone()));
        event.defect.is_some()
    }

    fn try_encode(
        &mut self,
        event: &mut Event,
        read_at: Instant,
        relay: &Relay,
        now: Instant,
    ) -> Result<(), ()> {
        let Err(awaited) = self.encoder.encode(event, read_at, now) else {
            self.end_absence();
            return Ok(());
        };
        if let (Some(NoSchema::Absent(error)), Some(limit)) = (&awaited.failure, self.park_after) {
            if self.absent_subject.as_ref() != Some(&awaited.subject) {
                self.end_absence();
            }
            let subject = self.absent_subject.insert(awaited.subject.clone());
            if now >= self.absences.begin(subject, relay.cursor().committed_at(), now) + limit {
                event.defect = Some(Defect::NoSchema(error.cause.clone()));
                self.end_absence();
                return Ok(());
            }
        }
        self.wake_at = awaited.retry_at;
        self.wait = self.describe(*awaited, event, now);
        Err(())
    }

    fn end_absence(&mut self) {
        if let Some(subject) = self.absent_subject.take() {
            self.absences.end(&subject);
        }
    }

    /// Gives `None` while a first look-up is running and not yet slow.
    fn describe(&self, awaited: AwaitedSchema, event: &Event, now: Instant) -> Option<Trouble> {
        let (error, until) = match awaited.failure {
            Some(NoSchema::Absent(error)) => {
                let error =
                    error.or("if the topic is misspelt, send its events on with walpost redirect");
                (error, self.park_after.map(|_| ", at most for --topic-wait"))
            }
            Some(NoSchema::Unavailable(error)) => (error, None),
            None if awaited.asking_since.is_some_and(|since| now > since + SLOW) => {
                let error = Error::transient("the schema registry does not answer");
                (error.next("check the registry, and --schema-registry"), None)
            }
            None => return None,
        };
        let (until, first) = (until.unwrap_or_default(), event.label());
        let cause = format!("{}; all events wait{until}; the first is {first}", error.cause);
        Some(Trouble::waiting(Awaited::Registry, Error { cause, ..error }).at(Some(event.position)))
    }

    /// Why the stream is held up by the registry, if it is.
    pub fn wait(&self) -> Option<&Trouble> {
        self.wait.as_ref()
    }

    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    /// Waits until a look-up has ended. Cancelling it loses nothing.
    pub async fn answered(&self) {
        self.encoder.answered().await
    }
}
