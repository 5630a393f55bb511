//! The publish port. Subscribers prove nothing: all that they get is sealed.

use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::time::{Instant, MissedTickBehavior, interval_at, timeout};

use super::Zmtp;
use super::link::Link;
use crate::jobs::Publication;
use crate::net::admission::ConnectionPermit;
use crate::net::error::ConnectionError;
use crate::wire::zmtp::{self, Command, Kind, Role};

/// What a minion with `zmq_filtering` subscribes to, beside a topic of its own.
const BROADCAST: &[u8] = b"broadcast";
const PINGS_TO_MISS: u32 = 4;

#[derive(Default)]
struct Subscriptions {
    everything: bool,
    broadcast: bool,
    /// The SHA-1 digest of a filtering minion's id.
    own: Option<[u8; 20]>,
}

impl Zmtp {
    pub async fn serve_subscriber(
        self: Arc<Self>,
        stream: TcpStream,
        _permit: ConnectionPermit,
    ) -> Result<(), ConnectionError> {
        let address = stream.peer_addr()?.ip();
        let (mut link, peer) = Box::pin(Link::open(stream, Role::Publisher, self.frame_timeout)).await?;
        let not_before = self.dispatcher.master().stores.replication.subscriber_cutoff().await;
        let presence = self.dispatcher.master().presence.clone();
        let _subscriber = presence.subscriber(address);
        let mut publications = self.dispatcher.master().jobs.subscribe();
        let period = self.dispatcher.master().config.limits.subscriber_ping_seconds;
        let mut pings = interval_at(Instant::now() + period, period);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut subscriptions = Subscriptions::default();
        let mut unanswered = 0;
        let behind = ConnectionError::SubscriberBehind;
        loop {
            let (head, body) = tokio::select! {
                // A subscription that has arrived counts for the publications that wait.
                biased;
                frame = link.small_frame() => {
                    unanswered = 0;
                    (subscriptions.take(frame?)?, None)
                }
                publication = publications.next() => {
                    let Some(publication) = publication else { return Err(behind) };
                    let is_for_it = not_before.is_none_or(|came| publication.shared.is_none_or(|time| time > came));
                    (subscriptions.head(&publication).filter(|_| is_for_it), Some(publication))
                }
                _ = pings.tick(), if peer.answers_ping => {
                    unanswered += 1;
                    if unanswered > PINGS_TO_MISS {
                        return Err(ConnectionError::Silent);
                    }
                    (Some(zmtp::ping()), None)
                }
            };
            let Some(head) = head else { continue };
            let body = body.as_ref().map_or(&[][..], |publication| &publication.message);
            let time_limit = self.frame_timeout.saturating_mul(PINGS_TO_MISS + (body.len() >> 16) as u32);
            tokio::select! {
                biased;
                written = timeout(time_limit, link.write(&head, body)) => written.map_err(|_| ConnectionError::Stalled)??,
                () = publications.cut_off() => return Err(behind),
            }
        }
    }
}

impl Subscriptions {
    /// Gives the answer, if the frame calls for one.
    fn take(&mut self, (kind, body): (Kind, Vec<u8>)) -> Result<Option<Vec<u8>>, ConnectionError> {
        let command =
            if kind == Kind::Command { Command::parse(&body)? } else { Command::from_subscriber_message(&body) };
        let (topic, is_wanted) = match command {
            Command::Subscribe(topic) => (topic, true),
            Command::Cancel(topic) => (topic, false),
            Command::Ping { context } => return Ok(Some(zmtp::pong(context))),
            Command::Ready { .. } | Command::Other => return Ok(None),
        };
        match topic {
            b"" => self.everything = is_wanted,
            BROADCAST => self.broadcast = is_wanted,
            own => self.own = digest_in(own).filter(|_| is_wanted),
        }
        Ok(None)
    }

    /// What goes before a publication, or `None` if it is not wanted. A filtering minion needs a topic.
    fn head(&self, publication: &Publication) -> Option<Vec<u8>> {
        if let (Some(audience), Some(own), false) = (&publication.audience, &self.own, self.everything) {
            audience.binary_search(own).ok()?;
        }
        let mut head = Vec::new();
        if self.broadcast {
            zmtp::write_frame(&mut head, Kind::Leading, BROADCAST);
        }
        zmtp::write_header(&mut head, Kind::Last, publication.message.len());
        (self.broadcast || self.everything).then_some(head)
    }
}

fn digest_in(topic: &[u8]) -> Option<[u8; 20]> {
    let byte = |digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    topic.chunks(2).map(byte).collect::<Option<Vec<_>>>()?.try_into().ok()
}
